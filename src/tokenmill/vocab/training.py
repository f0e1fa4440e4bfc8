"""`tokenizer train`: a new tokenizer from a corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenmill.errors import TokenmillError, require_choice, require_range
from tokenmill.progress import warn
from tokenmill.records import RecordCounts
from tokenmill.sources import Corpus
from tokenmill.sources.files import Inputs
from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab.folder import tokenizer_folder
from tokenmill.vocab.passages import corpus_texts, cut_passages, sample_passages
from tokenmill.vocab.trainers import (
    SentencePieceOptions,
    train_bpe,
    train_chars,
    train_sentencepiece,
)

DEFAULT_VOCAB_SIZE = 32_000


class TrainSummary(msgspec.Struct):
    output: str
    kind: str
    vocab_size: int
    special_tokens: list[str]
    records: RecordCounts
    bytes_read: int
    bytes_sampled: int


def train(
    inputs: Inputs,
    output: str | Path,
    *,
    kind: Literal["bpe", "sentencepiece", "chars"],
    vocab_size: int | None = None,
    special: Sequence[str] | None = None,
    split_digits: bool = False,
    model_type: Literal["bpe", "unigram"] | None = None,
    character_coverage: float | None = None,
    dummy_prefix: bool | None = None,
    byte_fallback: bool | None = None,
    normalization: Literal["identity", "nfkc", "nmt_nfkc"] | None = None,
    collapse_spaces: bool | None = None,
    max_lines: int | None = None,
    sample_mb: float = 256,
    seed: int = 0,
    field: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
) -> TrainSummary:
    """Train a byte-level `bpe`, a `sentencepiece` model or Nano's `chars`.

    `vocab_size` is 32,000 by default, and for `chars` every character. The options from
    `model_type` to `max_lines` are SentencePiece's; their defaults lose no text.
    """
    arguments = locals()
    given: dict[str, Any] = {
        name: arguments[name]
        for name in SentencePieceOptions.__struct_fields__
        if arguments[name] is not None
    }
    require_choice("--kind", kind, ("bpe", "sentencepiece", "chars"))
    if given and kind != "sentencepiece":
        option = next(iter(given)).replace("_", "-")
        raise TokenmillError(f"--{option} is for --kind sentencepiece only. Leave it out.")
    options = SentencePieceOptions(**given)
    size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    require_range("--vocab-size", size, 1, 10_000_000)
    special = list(dict.fromkeys([special] if isinstance(special, str) else special or []))
    if any(len(token) < 2 for token in special):
        raise TokenmillError("--special needs two characters or more, such as <|im_start|>.")

    with tokenizer_folder(output, overwrite=overwrite) as folder:
        corpus = Corpus(
            inputs,
            field=field,
            separator=separator,
            encoding=encoding,
            strict=strict,
            max_rejected=max_rejected,
        )
        if kind == "chars":
            passages = (part for text in corpus_texts(corpus) for part in cut_passages(text))
            bytes_read = bytes_sampled = train_chars(folder, passages, vocab_size, special)
        else:
            texts, bytes_read, bytes_sampled = sample_passages(
                corpus_texts(corpus), sample_mb=sample_mb, seed=seed
            )
            if kind == "bpe":
                train_bpe(folder, texts, size, special, split_digits)
            else:
                train_sentencepiece(folder, texts, size, special, split_digits, options, seed)
        trained = Tokenizer.load(folder)
    if trained.vocab_size < size and (kind != "chars" or vocab_size):
        warn(f"The input has only {trained.vocab_size:,} of the {size:,} tokens asked for.")
    return TrainSummary(
        output=str(output),
        kind=kind,
        vocab_size=trained.vocab_size,
        special_tokens=trained.special_tokens,
        records=corpus.counts,
        bytes_read=bytes_read,
        bytes_sampled=bytes_sampled,
    )
