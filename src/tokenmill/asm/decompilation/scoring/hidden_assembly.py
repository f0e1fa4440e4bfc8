"""Find the ways in which C can hand instructions to the assembler, however they are spelt.

An answer that copies the input's listing would match it exactly, and be no decompilation at all.
Ranking and scoring both refuse it, in two steps:

1. `adds_inline_assembly` looks for the plain keyword, before anything is compiled.
2. Macros can hide anything, so `find_hidden_assembly` reads what the preprocessor and the compiler
   have written. System headers use `asm` themselves, so `mark_answer` first sets the answer apart.
"""

import re
from collections.abc import Sequence

import regex

from tokenmill.asm.decompilation.scoring.answer_text import without_includes, words_in
from tokenmill.listings.c_tokens import c_tokens

# These are declarations, so that they survive preprocessing and still compile.
_START_MARKER = "extern int tokenmill_answer_starts_here;"
_END_MARKER = "extern int tokenmill_answer_ends_here;"
_ASSEMBLY_KEYWORDS = {"asm", "__asm", "__asm__"}
# The comments that gcc and clang put before inline assembly, even that of a header's function.
_COMPILERS_MARK = re.compile(r"^\s*#(?:APP| Start of file scope inline assembly)", re.MULTILINE)
# The pragmas that only tune the compiler, or that gcc and clang ignore.
_HARMLESS_PRAGMA = (
    r"pack|omp|STDC|unroll|nounroll|warning|message|region|endregion"
    r"|(?:GCC|clang)[ \t]+(?:diagnostic|unroll|ivdep|loop|optimize|target|(?:push|pop)_options)"
)
# Any other directive that survives preprocessing. `#ident` and some pragmas pass text to the
# assembler, and others rename functions.
_REMAINING_DIRECTIVE = re.compile(
    rf"^[ \t]*(?:#|%:)(?![ \t]*pragma[ \t]+(?:{_HARMLESS_PRAGMA})\b).*", re.MULTILINE
)
# `__attribute__((...))` or `[[...]]`, with all that is nested in it.
_ATTRIBUTE_LIST = regex.compile(
    r"__attribute(?:__)? (\((?:[^()]++|(?1))*+\))|\[ (\[(?:[^\[\]]++|(?2))*+\])"
)
# These copy a string into the assembler's input, or let data stand in for a function's body.
_ASSEMBLER_ATTRIBUTE = re.compile(
    r"\b(?:__)?(section|alias|weakref|ifunc|symver|naked|fentry_name|fentry_section)(?:__)?\b"
)
# gcc's raw strings, in which quotes are plain text. The lexer would lose its place in one.
_RAW_STRING_PREFIXES = ("R", "LR", "uR", "UR", "u8R")


def adds_inline_assembly(c: str, original: str) -> bool:
    """Return True if `c` has an `asm` statement although the `original` C has none.

    Such an answer is refused, since a copy of the listing in one would pass every check.
    """
    joined_lines = c.replace("\\\n", "")  # A continuation line could split the keyword.
    if not words_in(joined_lines) & _ASSEMBLY_KEYWORDS:
        return False
    return not words_in(original) & _ASSEMBLY_KEYWORDS


def mark_answer(c: str, headers: Sequence[str]) -> str:
    """Return C that includes those system `headers` that exist, and then has `c` between markers.

    `headers` are names such as `stdio.h`. The `#include` lines of `c` are dropped, so that after
    preprocessing only the answer's own code lies between the markers.
    """
    lines = [""]  # The text may be put in the middle of a line.
    for header in headers:
        lines += [f"#if __has_include(<{header}>)", f"#include <{header}>", "#endif"]
    lines += [_START_MARKER, '#line 1 "answer.c"', without_includes(c)]
    # The empty line is for an answer that ends in a backslash.
    lines.append("")
    # The answer's macros must not change the end marker.
    lines += [f"#undef {word}" for word in sorted(words_in(_END_MARKER))]
    lines += [_END_MARKER, ""]
    return "\n".join(lines)


def find_hidden_assembly(preprocessed: str | None, assembly: str = "") -> list[str]:
    """Return a phrase for each way in which an answer could embed assembly. Plain C has none.

    An example is `it has inline assembly`. Raw strings, most directives that survive preprocessing,
    and attributes such as `section` count too.

    Args:
        preprocessed: The output of `cc -E -P` for a file that has the text from `mark_answer`, or
            None if the preprocessor failed.
        assembly: The output of `cc -S`, if the answer was compiled with no other code.
    """
    if preprocessed is None:
        return ["it fails with its headers first, so it cannot be searched for assembly"]
    _, _, from_start = preprocessed.partition(_START_MARKER)
    answer = from_start.rsplit(_END_MARKER, 1)[0]

    phrases = []
    code = _without_literals(answer)
    if _COMPILERS_MARK.search(assembly) or _ASSEMBLY_KEYWORDS & words_in(code or ""):
        phrases.append("it has inline assembly")
    if code is None:
        return [*phrases, "it has a raw string, which could hide assembly"]
    for directive in _REMAINING_DIRECTIVE.findall(answer):
        first_words = " ".join(directive.split()[:2])
        phrases.append(f"it has the directive {first_words}")
    for attribute_list in _ATTRIBUTE_LIST.finditer(code):
        for attribute in _ASSEMBLER_ATTRIBUTE.findall(attribute_list[0]):
            phrases.append(f"it has the attribute {attribute}")
    return phrases


def _without_literals(c: str) -> str | None:
    """Return the tokens of `c`, other than literals, joined by spaces. None if it has a raw string.

    The digraphs `<:` and `:>` become the brackets that they stand for.
    """
    kept = []
    for token in c_tokens(c):
        if token[0] in _RAW_STRING_PREFIXES and c.startswith('"', token.end()):
            return None
        if token.lastgroup in ("word", "mark"):
            kept.append(token[0])
    return " ".join(kept).replace("< :", "[").replace(": >", "]")
