"""The result of `tokenizer compare`, and its text for the terminal."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from tokenmill.core.table import table
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.guesses import Guess, guess_lines

_MAX_LINE_LENGTH = 160


class TokenizedText(msgspec.Struct):
    r"""How one tokenizer encodes a short text.

    Attributes:
        text: The text.
        tokens: Each token's text. A byte that is only part of a character is written as `\xe4`.
        ids: Each token's id.
    """

    text: str
    tokens: list[str]
    ids: list[int]


class TokenizerMeasurements(msgspec.Struct):
    """What was measured of one tokenizer. The baseline is the first tokenizer of the comparison.

    Attributes:
        name: The tokenizer's name or path.
        vocab_size: The size of its vocabulary.
        tokens: The length of the corpus in its tokens.
        bytes_per_token: The corpus's size in bytes, divided by `tokens`.
        saving: The share by which `tokens` is below the baseline's.
        round_trip_failures: How many texts do not decode as they were.
        unknown_rate: The share of `tokens` that are the unknown token.
        byte_fallback_rate: The share of `tokens` that are fallback bytes.
        first_new_id: The first id that an extension added, or `vocab_size` if it is not one.
        new_tokens: How many tokens it has from that id on.
        unreachable: How many of those no text is ever encoded as.
        unused: How many of those could be produced, but do not occur in the corpus.
        changed: The share of the baseline's tokens of the general text that it changes, or None if
            there is no such text.
        words: How it encodes each text given with `--word`.
        samples: How it encodes a few excerpts of the corpus.
        curve: Pairs of (N, the saving on a sample with only the first N new tokens). It is empty
            unless it was asked for and there are new tokens.
    """

    name: str
    vocab_size: int
    tokens: int
    bytes_per_token: float
    saving: float
    round_trip_failures: int
    unknown_rate: float
    byte_fallback_rate: float
    first_new_id: int
    new_tokens: int
    unreachable: int
    unused: int
    changed: float | None
    words: list[TokenizedText]
    samples: list[TokenizedText]
    curve: list[tuple[int, float]]


class Comparison(msgspec.Struct):
    """Several tokenizers, measured on one corpus.

    Attributes:
        records: How many of the corpus's records were read, kept and rejected.
        texts: How many texts were encoded.
        bytes: Their total size in UTF-8.
        general_text: The name of the text on which each tokenizer's `changed` was measured.
        tokenizers: The measurements, in the order in which the tokenizers were given.
        guesses: What reading had to guess about the input.
    """

    records: RecordCounts
    texts: int
    bytes: int
    general_text: str
    tokenizers: list[TokenizerMeasurements]
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the comparison as the command prints it: a table, then some tokenized texts."""
        about_corpus = "\n".join([corpus_sentence(self), *guess_lines(self.guesses)])
        sections = [about_corpus, table(table_rows(self)), table_caption(self)]
        names = short_names(self)
        for tokenizations in word_tokenizations(self) + sample_tokenizations(self)[:1]:
            sections.append(_tokenization_lines(names, tokenizations))
        return "\n\n".join(sections)


def word_tokenizations(comparison: Comparison) -> list[tuple[TokenizedText, ...]]:
    """Return, for each text given with `--word`, how every tokenizer encodes it."""
    return list(zip(*(measured.words for measured in comparison.tokenizers), strict=True))


def sample_tokenizations(comparison: Comparison) -> list[tuple[TokenizedText, ...]]:
    """Return, for each excerpt of the corpus, how every tokenizer encodes it."""
    return list(zip(*(measured.samples for measured in comparison.tokenizers), strict=True))


def corpus_sentence(comparison: Comparison) -> str:
    """Return the sentence that gives the corpus's size in records and bytes."""
    records = comparison.records
    return (
        f"{records.kept:,} records ({records.rejected:,} rejected), "
        f"{comparison.bytes:,} bytes of text."
    )


def table_caption(comparison: Comparison) -> str:
    """Return the sentences below the table, which name the baseline and the general text."""
    return (
        "Savings and changes are relative to the first tokenizer. The general text is "
        f"{comparison.general_text}."
    )


def table_rows(comparison: Comparison) -> list[Sequence[object]]:
    """Return the table of measurements, as rows of a label and then a cell for each tokenizer.

    The first row is the heading, with the tokenizers' names.
    """
    columns = [
        {
            "": name,
            "vocabulary": measured.vocab_size,
            "tokens": measured.tokens,
            "bytes per token": f"{measured.bytes_per_token:.2f}",
            "saving": f"{measured.saving:.1%}",
            "round-trip failures": measured.round_trip_failures,
            "unknown": f"{measured.unknown_rate:.2%}",
            "byte fallback": f"{measured.byte_fallback_rate:.2%}",
            "new tokens": measured.new_tokens,
            "new, unreachable": measured.unreachable,
            "new, unused": measured.unused,
            "general text changed": "-" if measured.changed is None else f"{measured.changed:.3%}",
        }
        for name, measured in zip(short_names(comparison), comparison.tokenizers, strict=True)
    ]
    return [[label, *(column[label] for column in columns)] for label in columns[0]]


def short_names(comparison: Comparison) -> list[str]:
    """Return a name to display for each tokenizer: the last part of its path.

    A file such as tokenizer.json goes by its folder's name. If two names would be the same, all the
    full names are returned.
    """
    full_names = [measured.name for measured in comparison.tokenizers]
    names = []
    for path in map(Path, full_names):
        if path.stem == "tokenizer" and path.parent.name:
            names.append(path.parent.name)
        else:
            names.append(path.name)
    return names if len(set(names)) == len(names) else full_names


def _tokenization_lines(names: Sequence[str], tokenizations: Sequence[TokenizedText]) -> str:
    """Return a line for each tokenizer with its name, token count and tokens for one text.

    Tokens are separated by `|`, and a long line is truncated.
    """
    width = max(map(len, names))
    lines = []
    for name, tokenized in zip(names, tokenizations, strict=True):
        tokens = "|".join(tokenized.tokens).replace("\n", "↵")
        line = f"{name.ljust(width)} {len(tokenized.ids):>4}  {tokens}"
        if len(line) > _MAX_LINE_LENGTH:
            line = line[: _MAX_LINE_LENGTH - len("...")] + "..."
        lines.append(line)
    return "\n".join(lines)
