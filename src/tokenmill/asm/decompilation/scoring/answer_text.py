"""Take the C out of a model's answer, and inspect or edit it without parsing it.

Searches run on a copy in which comments and literals are replaced by spaces. The copy has the same
length, so a position in it is also a position in the original.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from tokenmill.listings.c_tokens import KEYWORDS, c_tokens

INLINE_KEYWORDS = ("inline", "__inline", "__inline__")
# Models are trained on functions alone, so their answers seldom include what they use.
COMMON_HEADERS = (
    "assert.h",
    "ctype.h",
    "errno.h",
    "float.h",
    "limits.h",
    "math.h",
    "stdarg.h",
    "stdbool.h",
    "stddef.h",
    "stdint.h",
    "stdio.h",
    "stdlib.h",
    "string.h",
)

# A preprocessor directive with its continuation lines. The group is its name.
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|.)*", re.MULTILINE)
_SYSTEM_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<(\w[\w/-]*\.h)>", re.MULTILINE)
_DEFINED_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
# A Markdown fence of backticks or tildes. It is followed by the rest of its line, whose first word
# (the group) is the language, or by `c ` and code on the same line.
_FENCE = re.compile(r"(?:`{3,}|^[ \t]*~{3,})(?:[ \t]*([\w+#]*)[^\n`(;]*$|[cC] )?", re.MULTILINE)
_C_LANGUAGE_NAMES = {"", "c", "h", "cpp", "c++", "c89", "c99", "c11", "c17"}
# What follows a function's name where it is defined: `(int a) {`, or K&R's `(a) int a; {`. The name
# may be in parentheses.
_PARAMETERS_AND_BRACE = r"\s*\)?\s*\((?:[^;{}]*\)\s*\{|[\w\s,]*\)\s*\w[^{}]*;\s*\{)"
# A type and then a name, as in `int x` or `char *p`.
_DECLARATION_START = re.compile(r"\w+[\s*]+\w")
_STATEMENT_KEYWORDS = {"if", "for", "while", "do", "switch", "return"}


class DefinitionPosition(NamedTuple):
    """The character positions at which a function's definition and its name start."""

    start: int
    name_start: int


def extract_c(answer: str, function_names: Collection[str]) -> str:
    """Return the C code in a model's answer, without Markdown, prose or a `<think>` block.

    An answer without a code fence is taken to be C already. Otherwise the result is the last fenced
    block that defines one of the `function_names`, preceded by the earlier blocks that hold
    includes, types and helpers. If no block defines one, it is the first C block or the text before
    the first fence. Nothing checks that the result is valid C.
    """

    def defines_function(c: str) -> bool:
        return any(locate_definition(c, name) for name in function_names)

    answer = _without_reasoning(answer.replace("\r\n", "\n").removeprefix("\ufeff"))
    fences = list(_FENCE.finditer(blank_comments_and_literals(answer)))
    if not fences:
        return answer
    blocks = _c_blocks(answer, fences)
    defining = [index for index, block in enumerate(blocks) if defines_function(block)]
    if defining:
        last = defining[-1]
        supporting = [
            block
            for index, block in enumerate(blocks[:last])
            if index not in defining and _has_only_declarations(block)
        ]
        return "\n".join([*supporting, blocks[last]])
    # The prompt may have opened the fence, so that the answer only closes it.
    before_first_fence = answer[: fences[0].start()]
    if not blocks or defines_function(before_first_fence):
        return before_first_fence
    return blocks[0]


def blank_comments_and_literals(c: str) -> str:
    """Return `c` with spaces in place of its comments, strings and numbers. Positions are kept.

    Character literals are blanked too, and line breaks stay.
    """

    def blank_token(token: re.Match[str]) -> str:
        return _as_spaces(token[0]) if token.lastgroup in ("comment", "literal") else token[0]

    return _replace_tokens(c, blank_token)


def words_in(c: str) -> set[str]:
    """Return the identifiers and keywords of `c`, outside its comments and literals."""
    return {token[0] for token in c_tokens(c) if token.lastgroup == "word"}


def replace_words(c: str, replacements: Mapping[str, str]) -> str:
    """Return `c` with identifiers or keywords replaced, except in comments and literals."""
    return _replace_tokens(c, lambda token: replacements.get(token[0], token[0]))


def locate_definition(c: str, name: str) -> DefinitionPosition | None:
    """Return the character offsets at which the function `name` is defined in `c`, or None.

    The named tuple has `start`, where the return type begins, and `name_start`. This is a guess
    from the text, and a prototype or a call does not count.
    """
    code = _top_level_code(c)
    for match in re.finditer(rf"\b{re.escape(name)}{_PARAMETERS_AND_BRACE}", code):
        return_type = re.split(r"[;}]", code[: match.start()])[-1].lstrip()
        # `if (name(x)) {` is a call, in a fragment that the answer quotes.
        if not words_in(return_type) & _STATEMENT_KEYWORDS:
            return DefinitionPosition(match.start() - len(return_type), match.start())
    return None


def defined_functions(c: str) -> list[str]:
    """Return the names of the functions that `c` defines, in order, as guessed from its text."""
    names = re.findall(r"\b(?!__attribute__)(\w+)\s*\([^;{}]*\)\s*\{", _top_level_code(c))
    return [name for name in names if name not in KEYWORDS]


def defined_macros(c: str) -> list[str]:
    """Return the names of the macros that `c` defines, in order."""
    return _DEFINED_MACRO.findall(blank_comments_and_literals(c))


def written_function_name(c: str, expected_names: Sequence[str]) -> str:
    """Return the name that an answer's C gives to the function that the model was asked for.

    It is the first of the `expected_names` that `c` defines. If the model has made up a name, it is
    the last function other than `main`. If `c` defines none, it is the first expected name.
    """
    candidates = [each for each in expected_names if locate_definition(c, each)]
    candidates += [each for each in reversed(defined_functions(c)) if each != "main"]
    return candidates[0] if candidates else expected_names[0]


def system_headers(c: str) -> list[str]:
    """Return the headers that `c` includes in angle brackets, such as `sys/stat.h`."""
    return _SYSTEM_INCLUDE.findall(c)


def is_whole_top_level_c(c: str) -> bool:
    """Guess whether `c` is whole declarations and definitions, rather than a fragment or prose.

    Its brackets must pair up, its strings must be closed, and it must end in `;` or `}`.
    """
    code = _DIRECTIVE.sub("", blank_comments_and_literals(c)).rstrip()
    if not code.endswith((";", "}")) or '"' in code or "'" in code:
        return False
    unclosed = []
    for bracket in re.findall(r"[()\[\]{}]", code):
        if bracket in "([{":
            unclosed.append(bracket)
        elif not unclosed or unclosed.pop() + bracket not in ("()", "[]", "{}"):
            return False
    return not unclosed


def has_unpaired_comment_or_conditional(c: str) -> bool:
    """Return True if `c` leaves a comment or an `#if` open, or continues an `#if` from outside.

    Put into a source file, such text would swallow or switch the code around it.
    """
    code = blank_comments_and_literals(c)
    depth = 0
    for directive in _DIRECTIVE.findall(code):
        if depth == 0 and directive.startswith(("el", "endif")):
            return True
        if directive.startswith("if"):
            depth += 1
        elif directive == "endif":
            depth -= 1
    return depth > 0 or "/*" in code


def without_includes(c: str) -> str:
    """Return `c` with its `#include` lines emptied."""
    return _DIRECTIVE.sub(lambda line: "" if line[1] == "include" else line[0], c)


def _without_reasoning(answer: str) -> str:
    """Return what follows an answer's `<think>` block, or "" if the block is never closed.

    The opening tag may have been in the prompt. An answer with no such block is returned whole.
    """
    has_closing_tag = "</think>" in blank_comments_and_literals(answer)
    if not has_closing_tag and not answer.lstrip().startswith("<think>"):
        return answer
    _, closing_tag, after = answer.rpartition("</think>")
    return after if closing_tag else ""


def _c_blocks(answer: str, fences: list[re.Match[str]]) -> list[str]:
    """Return the text of each Markdown code block in `answer` that is marked as C or not marked.

    `fences` are the matches of all opening and closing fences in order, with the language as group
    1. A last block that is never closed runs to the end of `answer`.
    """
    # The last block has no closing fence if the answer was cut off.
    block_ends = [*(fence.start() for fence in fences[1::2]), len(answer)]
    blocks = []
    for opening, end in zip(fences[::2], block_ends, strict=False):
        language = (opening[1] or "").lower()
        if language in _C_LANGUAGE_NAMES:
            blocks.append(answer[opening.end() : end].removeprefix("\n"))
    return blocks


def _replace_tokens(c: str, replacement_for: Callable[[re.Match[str]], str]) -> str:
    """Return `c` with each C token replaced by what `replacement_for` returns for its match.

    A comment counts as one token. The whitespace between tokens stays.
    """
    fragments = []
    copied_up_to = 0
    for token in c_tokens(c):
        fragments += [c[copied_up_to : token.start()], replacement_for(token)]
        copied_up_to = token.end()
    return "".join(fragments) + c[copied_up_to:]


def _as_spaces(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _top_level_code(c: str) -> str:
    """Return `c` with spaces for its comments, literals, directives and all that is in braces.

    The outermost braces themselves stay, and so do all positions.
    """
    code = _DIRECTIVE.sub(lambda line: _as_spaces(line[0]), blank_comments_and_literals(c))
    depth = 0
    fragments = []
    for fragment in re.split(r"([{}])", code):
        if fragment == "}":
            depth -= 1
        fragments.append(fragment if depth <= 0 else " " * len(fragment))
        if fragment == "{":
            depth += 1
    return "".join(fragments)


def _has_only_declarations(block: str) -> bool:
    """Guess whether a code block has only top-level C: directives, declarations and definitions.

    Whole function definitions count. Assembly, loose statements and a bare signature do not.
    """
    code = _top_level_code(block).strip()
    if not code:  # It has only directives and comments.
        return True
    if words_in(code) & _STATEMENT_KEYWORDS:
        return False
    return _DECLARATION_START.match(code) is not None and code.endswith((";", "}"))
