"""A function's definition in a C file, and the edits that are made to one."""

from typing import NamedTuple

from tokenmill.asm.corpus.c_source.compiled_tokens import (
    ELSE_DIRECTIVES,
    IF_DIRECTIVES,
    directive_name,
)
from tokenmill.asm.corpus.names import BENCHMARK_NAME
from tokenmill.listings.c_tokens import c_tokens, code_tokens

# Why a function has no C, as a record's `no_c` field gives it. One of the constants below.
NoCReason = str
COMPILER_COPY = "a copy that the compiler made"
WRITTEN_BY_MACRO = "written by a macro"
NO_SOURCE_LINE = "no source line"
END_NOT_FOUND = "its end was not found"

TAG_KEYWORDS = ("struct", "union", "enum")

# A name after one of these is a member or a tag, even if a function has the same name.
_BEFORE_MEMBER_OR_TAG = (".", "->", *TAG_KEYWORDS)
_DIRECTIVES_THAT_AFFECT_LATER_CODE = (*IF_DIRECTIVES, *ELSE_DIRECTIVES, "endif", "define", "undef")


class CDefinition(NamedTuple):
    """The C text of one function, and where it comes from.

    Attributes:
        path: The real path of the file that defines it.
        span: The offsets in that file of its first byte, and of the byte after its last.
        text: The definition, from its return type or storage class to its closing brace.
        name_tokens: The C tokens that name it there: one word, or a macro's call.
    """

    path: str
    span: tuple[int, int]
    text: str
    name_tokens: tuple[str, ...]

    def text_as_func0(self) -> str:
        """Return the text with the function renamed to `func0`, also in recursive calls.

        Strings, comments, struct members and tags that have the same name stay as they are.
        """
        tokens = code_tokens(self.text)
        words = [token[0] for token in tokens]
        name_length = len(self.name_tokens)
        text = self.text
        # Go backwards, so that a replacement does not move the tokens that are still to come.
        for index in reversed(range(len(words))):
            if tuple(words[index : index + name_length]) != self.name_tokens:
                continue
            if index > 0 and words[index - 1] in _BEFORE_MEMBER_OR_TAG:
                continue
            start = tokens[index].start()
            end = tokens[index + name_length - 1].end()
            text = text[:start] + BENCHMARK_NAME + text[end:]
        return text


def replace_definition(source: bytes, span: tuple[int, int], replacement: str) -> bytes:
    """Return the C file `source` with `replacement` in place of a function's definition.

    `span` is the definition's (start, end) in bytes. Its conditional directives, `#define`s and
    `#undef`s are repeated after the replacement, since an `#if` may begin outside the definition
    and end within it, and later code may use its macros.
    """
    start, end = span
    old_text = source[start:end].decode(errors="surrogateescape")
    directives = [
        token["directive"]
        for token in c_tokens(old_text, whole_directives=True)
        if token["directive"] and directive_name(token[0]) in _DIRECTIVES_THAT_AFFECT_LATER_CODE
    ]
    new_text = "\n".join([replacement, *directives, ""])
    return source[:start] + new_text.encode(errors="surrogateescape") + source[end:]
