"""The C in a model's answer, and small edits of it that leave comments and literals alone."""

import re
from collections.abc import Collection, Mapping

_NOT_CODE = r"""/\*.*?\*/|//(?:\\\n|[^\n])*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_WORD = re.compile(rf"{_NOT_CODE}|([\w$]+)", re.DOTALL)
_FENCE = re.compile(r"(?:`{3,}|^[ \t]*~{3,})(?:[ \t]*([\w+#]*)[^\n`(;]*$|[cC] )?", re.MULTILINE)
_C_LABELS = {"", "c", "h", "cpp", "c++", "c89", "c99", "c11", "c17"}
# What follows a function's name where it is defined, in today's style or in K&R's.
_BODY = r"\s*\)?\s*\((?:[^;{}]*\)\s*\{|[\w\s,]*\)\s*\w[^{}]*;\s*\{)"
_STATEMENTS = {"if", "for", "while", "do", "switch", "return"}
_ASSEMBLY = {"asm", "__asm", "__asm__"}


def c_in(answer: str, names: Collection[str]) -> str:
    """The C of an answer that should define one of `names`, without Markdown or reasoning.

    Of several fenced blocks it is the last that defines the function, after the earlier ones that
    hold its includes, types and helpers. An answer without a fence is C already.
    """
    answer = answer.replace("\r\n", "\n").removeprefix("\ufeff")
    if "</think>" in blanked(answer) or answer.lstrip().startswith("<think>"):
        answer = answer.rpartition("</think>")[2] if "</think>" in answer else ""
    fences = list(_FENCE.finditer(blanked(answer)))
    if not fences:
        return answer
    ends = [*(fence.start() for fence in fences[1::2]), len(answer)]  # The last may be cut off.
    blocks = [
        answer[fence.end() : end].removeprefix("\n")
        for fence, end in zip(fences[::2], ends, strict=False)
        if (fence[1] or "").lower() in _C_LABELS
    ]
    defining = [n for n, block in enumerate(blocks) if any(defines(block, x) for x in names)]
    if defining:
        earlier = (block for n, block in enumerate(blocks[: defining[-1]]) if n not in defining)
        return "\n".join([*filter(_only_declares, earlier), blocks[defining[-1]]])
    before = answer[: fences[0].start()]  # The prompt may have opened the fence.
    return before if not blocks or any(defines(before, x) for x in names) else blocks[0]


def blanked(c: str) -> str:
    """`c` with spaces in place of its comments and literals."""
    return _WORD.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), c)


def words(c: str) -> set[str]:
    """The identifiers, keywords and numbers of `c`."""
    return set(_WORD.findall(c)) - {""}


def renamed(c: str, names: Mapping[str, str]) -> str:
    return _WORD.sub(lambda found: names.get(found[1], found[0]), c)


def defines(c: str, name: str) -> bool:
    """Whether `c` looks as if it defined the function. Only the compiler can be sure."""
    code = _outline(c)
    return any(
        not words(re.split(r"[;}\n]", code[: found.start()])[-1]) & _STATEMENTS
        for found in re.finditer(rf"\b{re.escape(name)}{_BODY}", code)
    )


def adds_assembly(c: str, original: str) -> bool:
    """A copy of the listing in an `asm` statement would pass every check."""
    return bool(words(c.replace("\\\n", "")) & _ASSEMBLY) and not words(original) & _ASSEMBLY


def _outline(c: str) -> str:
    """The code outside all braces, with the outermost braces."""
    depth, kept = 0, []
    for piece in re.split(r"([{}])", blanked(c)):
        depth -= piece == "}"
        if depth <= 0:
            kept.append(piece)
        depth += piece == "{"
    return "".join(kept)


def _only_declares(block: str) -> bool:
    """Whether a block could begin a file, unlike a quoted listing, statement or signature."""
    code = re.sub(r"(?m)^\s*#(?:\\\n|.)*", "", _outline(block)).strip()
    statements = words(code) & _STATEMENTS
    return not code or bool(re.match(r"\w+[\s*]+\w", code) and code[-1] in ";}" and not statements)
