"""A lexer for C source as it is written. Nothing is parsed, so no macro can confuse it."""

import re
from collections.abc import Iterator

# A block comment, or a line comment, which a backslash continues on the next line.
_COMMENT = r"/\*.*?\*/|//(?:\\\r?\n|[^\r\n])*"
# A string or character literal, perhaps with a prefix such as the L of L"text".
_QUOTED = r"""(?:u8|[LuU])?(?:"(?:\\\r\n|\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')"""
# A number as the preprocessor reads it, with any exponent and suffix.
_NUMBER = r"\.?\d(?:[eEpP][-+]|[\w.])*"
# An identifier or keyword. The surrogates stand for bytes that were not valid UTF-8.
_WORD = r"[\w$\udc80-\udcff]+"
# `->`, or any other single character except white space, a backslash and a byte order mark.
_PUNCTUATION = r"->|[^\s\\\ufeff]"
# From a `#` to the end of its line, which comments and backslashes can extend.
_DIRECTIVE = rf"#(?:{_COMMENT}|{_QUOTED}|\\\r?\n|[^\r\n])*"

_TOKEN = re.compile(
    rf"(?P<comment>{_COMMENT})|(?P<literal>{_QUOTED}|{_NUMBER})"
    rf"|(?P<word>{_WORD})|(?P<mark>{_PUNCTUATION})",
    re.DOTALL,
)
_TOKEN_OR_DIRECTIVE = re.compile(
    rf"^[ \t\f\ufeff]*(?P<directive>{_DIRECTIVE})|{_TOKEN.pattern}", re.DOTALL | re.MULTILINE
)

KEYWORDS = frozenset(
    re.findall(
        r"\w+",
        """auto break case char const continue default do double else enum extern float for goto if
        inline int long register restrict return short signed sizeof static struct switch typedef
        union unsigned void volatile while _Bool _Complex _Noreturn __inline __inline__""",
    )
)

# Holds a comment's place while the space around it is tidied. C source has no NUL.
_PLACEHOLDER = "\0"
# One or more placeholders, with the blanks between and after them.
_PLACEHOLDERS = rf"{_PLACEHOLDER}[ \t{_PLACEHOLDER}]*"


def c_tokens(text: str, *, whole_directives: bool = False) -> Iterator[re.Match[str]]:
    """Yield a regular-expression match for each token of the C source `text`, including comments.

    A match's `lastgroup` is its kind: "comment", "literal" (a string, character or number), "word"
    (an identifier or keyword) or "mark" (punctuation). White space is skipped. A mark is one
    character, except for `->`, so `+=` gives two matches. With `whole_directives`, each
    preprocessor line is a single match of the kind "directive".
    """
    pattern = _TOKEN_OR_DIRECTIVE if whole_directives else _TOKEN
    return pattern.finditer(text)


def code_tokens(text: str) -> list[re.Match[str]]:
    """Return the matches that `c_tokens` gives for the C source `text`, except for its comments."""
    return [token for token in c_tokens(text) if token.lastgroup != "comment"]


def without_comments(text: str) -> str:
    """Return C source without its comments. A line that had only comments is removed."""
    text = _TOKEN.sub(
        lambda token: _PLACEHOLDER if token.lastgroup == "comment" else token[0], text
    )
    # Remove comments that fill a line or end one.
    text = re.sub(rf"(?m)^[ \t]*{_PLACEHOLDERS}\n|[ \t]*{_PLACEHOLDERS}$", "", text)
    # Remove comments that start a line, keeping its indentation.
    text = re.sub(rf"(?m)^([ \t]*){_PLACEHOLDERS}", r"\1", text)
    # The remaining ones stand between two tokens, which must stay apart.
    return re.sub(rf"[ \t]*{_PLACEHOLDERS}", " ", text)
