"""`tokenizer compare`: tokenizers side by side on one corpus."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.records import RecordCounts
from tokenmill.sources import Corpus
from tokenmill.sources.files import Inputs
from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab.base import spec_of
from tokenmill.vocab.folder import EXTENSION_FILE
from tokenmill.vocab.measures import (
    GENERAL_TEXT_NAME,
    Spelling,
    changed_share,
    count_tokens,
    general_text,
    saving,
)
from tokenmill.vocab.passages import batches, corpus_texts, sample_passages, spread
from tokenmill.vocab.specs import Spec, load_spec, merge_pairs, unreachable_tokens

_SAMPLE_MB = 1
_GENERAL_MB = 16
_SAMPLES, _SAMPLE_LINES, _SAMPLE_LENGTH = 3, 8, 300
_CURVE_SHARES = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


class Cut(msgspec.Struct):
    """Bytes that are only part of a character are spelled `\\xe4`."""

    text: str
    tokens: list[str]
    ids: list[int]


class Compared(msgspec.Struct):
    """`saving` and `changed` are against the first tokenizer. Rates are shares of `tokens`.

    New tokens are those from `first_new_id` on. `unused` ones could be produced, but the corpus
    has none. `curve` is the saving, on a sample, with only the first so many of them.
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
    words: list[Cut]
    samples: list[Cut]
    curve: list[tuple[int, float]]


class Comparison(msgspec.Struct):
    records: RecordCounts
    texts: int
    bytes: int
    general_text: str
    tokenizers: list[Compared]


class _Tally:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.counts = np.zeros(tokenizer.vocab_size, np.int64)
        self.texts = self.failures = 0

    def add(self, texts: Sequence[str]) -> None:
        encoded = self.tokenizer.encode_batch(texts)
        self.counts += np.bincount(encoded.ids, minlength=len(self.counts))
        self.texts += len(texts)
        for index, text in enumerate(texts):
            self.failures += self.tokenizer.decode(encoded.of(index).tolist()) != text

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    def rate(self, ids: Sequence[int | None]) -> float:
        return int(self.counts[[i for i in ids if i is not None]].sum()) / max(self.tokens, 1)


def compare(
    tokenizers: Sequence[str | Path | Tokenizer],
    *,
    on: Inputs,
    general: Inputs | None = None,
    words: Sequence[str] | None = None,
    curve: bool = False,
    field: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
) -> Comparison:
    """Encode all of `on` with each tokenizer. `general` is text that should not have changed."""
    if isinstance(tokenizers, str | Path) or not tokenizers:
        raise TokenmillError("Give a list of tokenizers, with the one to compare against first.")
    # Counts are added up batch by batch, so an engine caught out late could not be made good.
    tallies = [_Tally(Tokenizer.load(each, "reference")) for each in tokenizers]
    protected = general_text()
    if general:
        texts = corpus_texts(Corpus(general, strict=strict, max_rejected=max_rejected))
        protected = sample_passages(texts, sample_mb=_GENERAL_MB, seed=0).passages
    corpus = Corpus(
        on,
        field=field,
        separator=separator,
        encoding=encoding,
        strict=strict,
        max_rejected=max_rejected,
    )

    def tallied() -> Iterator[str]:
        for batch in batches(corpus_texts(corpus)):
            for tally in tallies:
                tally.add(batch)
            yield from batch

    sample, size, _ = sample_passages(tallied(), sample_mb=_SAMPLE_MB, seed=0)
    excerpts = [
        "".join(passage.splitlines(keepends=True)[:_SAMPLE_LINES])[:_SAMPLE_LENGTH]
        for passage in spread(sample, _SAMPLES)
    ]
    first, rows = tallies[0].tokenizer, []
    for tally in tallies:
        tokenizer = tally.tokenizer
        start = _first_new_id(tokenizer, first)
        new = {
            i: token for i in range(start, len(tally.counts)) if (token := tokenizer.id_to_token(i))
        }
        unused = [token for token_id, token in new.items() if not tally.counts[token_id]]
        spec = spec_of(tokenizer) if new else None
        unreachable = unreachable_tokens(load_spec(spec), unused) if spec else []
        rows.append(
            Compared(
                name=tokenizer.name,
                vocab_size=tokenizer.vocab_size,
                tokens=tally.tokens,
                bytes_per_token=size / max(tally.tokens, 1),
                saving=saving(tally.tokens, tallies[0].tokens),
                round_trip_failures=tally.failures,
                unknown_rate=tally.rate([tokenizer.unk_id]),
                byte_fallback_rate=tally.rate(
                    [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
                ),
                first_new_id=start,
                new_tokens=len(new),
                unreachable=len(unreachable),
                unused=len(unused) - len(unreachable),
                changed=0.0 if tokenizer is first else changed_share(first, tokenizer, protected),
                words=_cuts(tokenizer, [words] if isinstance(words, str) else words or []),
                samples=_cuts(tokenizer, excerpts),
                curve=_curve(spec, start, len(new), first, sample) if spec and curve else [],
            )
        )
    names = [general] if isinstance(general, str | Path) else general or [GENERAL_TEXT_NAME]
    return Comparison(corpus.counts, tallies[0].texts, size, ", ".join(map(str, names)), rows)


def _first_new_id(tokenizer: Tokenizer, first: Tokenizer) -> int:
    size = first.vocab_size
    if tokenizer.vocab_size > size and all(
        tokenizer.id_to_token(i) == first.id_to_token(i) for i in range(size)
    ):
        return size
    try:
        return int(json.loads(tokenizer.files[EXTENSION_FILE])["base_vocab_size"])
    except (KeyError, TypeError, ValueError):
        return tokenizer.vocab_size


def _cuts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Cut]:
    spelling = Spelling(tokenizer)
    return [
        Cut(text, [spelling[i].decode(errors="backslashreplace") for i in ids], ids)
        for text, ids in zip(texts, map(tokenizer.encode, texts), strict=True)
    ]


def _curve(
    spec: Spec, start: int, count: int, first: Tokenizer, sample: list[str]
) -> list[tuple[int, float]]:
    baseline, points = count_tokens(first, sample), []
    for kept in sorted({round(share * count) for share in _CURVE_SHARES}):
        encodings = load_spec(_first_tokens(spec, start + kept)).encode_batch_fast(sample)
        points.append((kept, saving(sum(map(len, encodings)), baseline)))
    return points


def _first_tokens(spec: Spec, size: int) -> Spec:
    model = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = model["vocab"][:size]
    else:
        vocab = model["vocab"] = {token: i for token, i in model["vocab"].items() if i < size}
    if "merges" in model:
        pairs = merge_pairs(model)
        model["merges"] = [pair for pair in pairs if vocab.keys() >= {*pair, "".join(pair)}]
    added = [token for token in spec["added_tokens"] if token["id"] < size]
    return {**spec, "model": model, "added_tokens": added}
