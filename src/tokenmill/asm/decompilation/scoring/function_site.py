"""Put a model's answer in place of its function in the source file."""

import re
from pathlib import Path

from tokenmill.asm.corpus.c_source.definition import replace_definition
from tokenmill.asm.corpus.function_records import FunctionRecord
from tokenmill.asm.corpus.names import BENCHMARK_NAME
from tokenmill.asm.decompilation.scoring.answer_text import (
    INLINE_KEYWORDS,
    blank_comments_and_literals,
    locate_definition,
    replace_words,
)
from tokenmill.core.errors import TokenmillError
from tokenmill.listings.c_tokens import code_tokens

_LINKAGE_KEYWORDS = ("static", "extern", *INLINE_KEYWORDS)
# Where a macro makes the function's name, as in `NAME (stem)`, the name is several C tokens long.
_MOST_TOKENS_IN_NAME = 11


class FunctionSite:
    """The place of a record's function in its source file, where an answer can be put instead.

    Attributes:
        path: The file that defines the function.
        accepted_names: What an answer may call the function: `func0`, its symbol, or its name as
            the source writes it.
    """

    def __init__(self, record: FunctionRecord, path: Path, source: bytes) -> None:
        """Check that `source`, the content of the file at `path`, has the record's C at its span.

        The record must have `c` and `span`. `path` must be resolved, since `BaselineBuild` looks
        the file up by it. The file itself is not opened.

        Raises:
            TokenmillError: The file has something else there.
        """
        assert record.c is not None and record.span is not None
        self.path = path
        self._source = source
        self._span = record.span
        self._original_signature = blank_comments_and_literals(record.c).partition("{")[0]
        self._was_built_with_func0 = record.asm.startswith(f"<{BENCHMARK_NAME}>:")

        start, end = record.span
        source_tokens = _token_texts(source[start:end].decode(errors="replace"))
        name = _name_in_source(
            record_tokens=_token_texts(record.c),
            source_tokens=source_tokens,
            symbol=record.name,
            was_built_with_func0=self._was_built_with_func0,
        )
        if name is None:
            raise TokenmillError(
                f"{path} no longer has {record.name} as its record does. Give --root the sources "
                "that `asm build` read, or build the records again."
            )
        self._name = name
        self._uses_another_func0 = name != BENCHMARK_NAME and BENCHMARK_NAME in source_tokens
        self.accepted_names = list(dict.fromkeys([BENCHMARK_NAME, record.name, name]))

    def source_with(self, c: str, *, force_emit: bool = False) -> bytes:
        """Return the source file's content with `c`, a model's answer, in place of the function.

        `func0` in `c` becomes the function's real name, and `c` gets the original's `static`,
        `extern` and `inline`. With `force_emit`, the function's address is taken, so that the
        compiler emits its code even if it inlines every call. Nothing is written to disk.

        If the original calls another function that is really named `func0`, only the definition in
        `c` is renamed, and every call of `func0` is taken for a call of that other function.
        """
        c = self._with_original_linkage(c)
        name = self._name
        # `(name)(...)` is safe from a macro of that name, so keep the original's parentheses.
        parenthesized = re.compile(rf"\(\s*(?:{BENCHMARK_NAME}|{re.escape(name)})\s*\)\s*\(")
        if parenthesized.search(self._original_signature) and not parenthesized.search(c):
            name = f"({name})"
        definition = locate_definition(c, BENCHMARK_NAME)
        if self._uses_another_func0:
            if definition:
                name_end = definition.name_start + len(BENCHMARK_NAME)
                c = c[: definition.name_start] + name + c[name_end:]
        elif self._was_built_with_func0 or definition:
            c = replace_words(c, {BENCHMARK_NAME: name})
        if force_emit:
            c += f"\n\nstatic void *tokenmill_kept __attribute__((used)) = (void *){name};"
        return replace_definition(self._source, self._span, c)

    def _with_original_linkage(self, c: str) -> str:
        """Return `c` with its function's `static`, `extern` and `inline` set to the original's.

        `c` is a model's answer, and assembly does not show the model these keywords. If `c` does
        not define the function, it is returned unchanged.
        """
        positions = (locate_definition(c, name) for name in self.accepted_names)
        position = next(filter(None, positions), None)
        if position is None:
            return c
        before_name = c[position.start : position.name_start]
        wanted = _linkage_keywords_in(self._original_signature)
        if wanted == _linkage_keywords_in(before_name):
            return c
        return_type = replace_words(before_name, dict.fromkeys(_LINKAGE_KEYWORDS, ""))
        return c[: position.start] + " ".join([*wanted, return_type]) + c[position.name_start :]


def _token_texts(c: str) -> list[str]:
    """Return the C tokens of `c` as texts, without its comments."""
    return [token[0] for token in code_tokens(c.replace("\r\n", "\n"))]


def _linkage_keywords_in(c: str) -> list[str]:
    return [token for token in _token_texts(c) if token in _LINKAGE_KEYWORDS]


def _name_in_source(
    record_tokens: list[str], source_tokens: list[str], symbol: str, was_built_with_func0: bool
) -> str | None:
    """Return a function's name in its C file, or None if the file no longer matches its record.

    Args:
        record_tokens: The C tokens of the function, as the corpus recorded it.
        source_tokens: The C tokens that the file now has at the recorded place.
        symbol: The function's name in the object file. This is the usual result.
        was_built_with_func0: Whether the record has `func0` in place of the name. The result is
            then what the file has there, which may be a macro's call such as `NAME ( stem )`.
    """
    if record_tokens == source_tokens:
        return symbol
    if was_built_with_func0 and BENCHMARK_NAME in record_tokens:
        # Find the tokens which, put back for `func0`, give the source again.
        first = record_tokens.index(BENCHMARK_NAME)
        for length in range(1, _MOST_TOKENS_IN_NAME + 1):
            name_tokens = source_tokens[first : first + length]
            restored: list[str] = []
            for token in record_tokens:
                # Where the source itself has `func0`, it means another function.
                is_unchanged = source_tokens[len(restored) : len(restored) + 1] == [token]
                was_renamed = token == BENCHMARK_NAME and not is_unchanged
                restored += name_tokens if was_renamed else [token]
            if restored == source_tokens:
                return " ".join(name_tokens)
    # Of an `#if` that reaches outside the function, a record has only the branch that was taken.
    # Its tokens are then a subsequence of the source's. Each `in` moves the iterator forward.
    remaining = iter(source_tokens)
    is_subsequence = all(token in remaining for token in record_tokens if token != BENCHMARK_NAME)
    if "#" in source_tokens and is_subsequence and source_tokens[-1] == "}":
        return symbol
    return None
