"""`tokenizer compare`: measure several tokenizers on one corpus."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, Page, Separator, Where, as_list
from tokenmill.runner.file_output import PageOutput
from tokenmill.sources.corpus import Corpus, CorpusOptions, guesses_of
from tokenmill.sources.find import Inputs
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.vocab.comparison.new_tokens import measure_new_tokens
from tokenmill.vocab.comparison.page import comparison_page
from tokenmill.vocab.comparison.results import Comparison, TokenizedText, TokenizerMeasurements
from tokenmill.vocab.measures import (
    GENERAL_TEXT_NAME,
    GENERAL_TEXT_SAMPLE_MB,
    changed_share,
    general_text,
    saving,
)
from tokenmill.vocab.passages import (
    PassageSample,
    batches,
    corpus_texts,
    evenly_spaced,
    sample_passages,
)

# The size of the sample from which the curve is measured and the excerpts are taken.
_SAMPLE_MB = 1
_EXCERPTS = 3
_EXCERPT_LINES = 8
_EXCERPT_CHARACTERS = 300


@with_shared_help
def compare(
    tokenizers: Annotated[Sequence[str | Path | Tokenizer], Flag("TOKENIZER")],
    *,
    on: Inputs,
    general: Inputs | None = None,
    words: Annotated[Sequence[str] | None, Flag("TEXT", "--word", escapes=True)] = None,
    curve: Annotated[bool, Flag(python_only=True)] = False,
    html: Page = None,
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
) -> Comparison:
    """Compare how many tokens several tokenizers need for a corpus, and how they differ.

    >>> compare(["openai-community/gpt2", "out/gpt2-asm"], on="asm.jsonl").tokenizers[1].saving

    Args:
        tokenizers: The tokenizers to compare. The first is the baseline.
        on: The corpus. All of it is encoded.
        general: General text, on which to measure how many of the baseline's tokens change.
            Default: Python's language reference.
        words: Show how each tokenizer splits this text.
        curve: Also measure the saving against the number of new tokens.
        html: Write a self-contained HTML report, with a plot of the saving against the number of
            new tokens. An existing file is replaced only if it is an earlier report.
    """
    if isinstance(tokenizers, str | Path) or not tokenizers:
        raise TokenmillError("Give a list of tokenizers, with the one to compare against first.")
    corpus_options = CorpusOptions(
        field=field,
        separator=separator,
        where=where,
        encoding=encoding,
        strict=strict,
        max_rejected=max_rejected,
    )
    corpus = Corpus(on, corpus_options)
    general_corpus = None
    if general is not None:
        general_corpus = Corpus(general, corpus_options.for_other_text(), has_reading_options=False)
    general_locations = general_corpus.locations if general_corpus else []
    inputs: list[str | Path] = [*corpus.locations, *general_locations, *local_paths(*tokenizers)]

    with nullcontext() if html is None else PageOutput(html).open(inputs=inputs) as page:
        general_name, general_passages = _read_general_text(general_corpus)
        # Counts are added up batch by batch, so a fault of a fast engine could not be undone.
        tallies = [_CorpusTally(Tokenizer.load(tokenizer, "reference")) for tokenizer in tokenizers]
        sample = sample_passages(_tallied(corpus, tallies), sample_mb=_SAMPLE_MB, seed=0)
        baseline = tallies[0]
        measurements = [
            _measure(
                tally,
                baseline,
                sample=sample,
                general_passages=general_passages,
                words=as_list(words),
                with_curve=curve or page is not None,
            )
            for tally in tallies
        ]
        comparison = Comparison(
            records=corpus.counts,
            guesses=guesses_of(corpus, general_corpus),
            texts=baseline.texts,
            bytes=sample.bytes_read,
            general_text=general_name,
            tokenizers=measurements,
        )
        if page is not None:
            page.write(comparison_page(comparison))
    return comparison


class _CorpusTally:
    """What one tokenizer has made of the texts that it has been given so far.

    Attributes:
        tokenizer: The tokenizer.
        id_counts: How often each id has occurred.
        texts: How many texts it has encoded.
        round_trip_failures: How many of them did not decode as they were.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.id_counts = np.zeros(tokenizer.vocab_size, np.int64)
        self.texts = 0
        self.round_trip_failures = 0

    def add(self, texts: Sequence[str]) -> None:
        """Encode `texts`, and add to the counts of each id, of texts and of failed round trips."""
        encoded = self.tokenizer.encode_batch(texts)
        self.id_counts += np.bincount(encoded.ids, minlength=len(self.id_counts))
        self.texts += len(texts)
        for index, text in enumerate(texts):
            if self.tokenizer.decode(encoded.of(index).tolist()) != text:
                self.round_trip_failures += 1

    @property
    def tokens(self) -> int:
        """The number of tokens in all texts."""
        return int(self.id_counts.sum())

    def share_of(self, ids: Iterable[int | None]) -> float:
        """Return the share of all tokens that have one of these ids. Any None is ignored."""
        known_ids = [token_id for token_id in ids if token_id is not None]
        return int(self.id_counts[known_ids].sum()) / max(self.tokens, 1)


def _read_general_text(corpus: Corpus | None) -> tuple[str, list[str]]:
    """Return a name for display, and the passages, of text whose tokens should not change.

    The passages are a sample of up to 16 MB of `corpus`. If that is None, they are Python's
    language reference.
    """
    if corpus is None:
        return GENERAL_TEXT_NAME, general_text()
    name = ", ".join(str(file.name) for file in corpus.files)
    sample = sample_passages(corpus_texts(corpus), sample_mb=GENERAL_TEXT_SAMPLE_MB, seed=0)
    return name, sample.passages


def _tallied(corpus: Corpus, tallies: Sequence[_CorpusTally]) -> Iterator[str]:
    """Yield each of the corpus's texts, after encoding it with the tokenizer of every tally.

    That adds to the counts in `tallies`, which are complete only once the generator is exhausted.
    The corpus thus has to be read only once.
    """
    for batch in batches(corpus_texts(corpus)):
        for tally in tallies:
            tally.add(batch)
        yield from batch


def _measure(
    tally: _CorpusTally,
    baseline: _CorpusTally,
    *,
    sample: PassageSample,
    general_passages: Sequence[str],
    words: Sequence[str],
    with_curve: bool,
) -> TokenizerMeasurements:
    """Return all the measurements of one tokenizer, once it has encoded the whole corpus.

    Args:
        tally: The tokenizer's counts on the corpus.
        baseline: The counts of the tokenizer to compare against.
        sample: A sample of the corpus, for the excerpts and the curve.
        general_passages: The text on which to measure the share of tokens that change.
        words: The texts given with `--word`, whose tokenizations go into the result's `words`.
        with_curve: Whether to measure the saving against the number of new tokens.
    """
    tokenizer = tally.tokenizer
    new_tokens = measure_new_tokens(
        tokenizer,
        baseline.tokenizer,
        tally.id_counts,
        curve_texts=sample.passages if with_curve else None,
    )
    changed: float | None = 0.0
    if tokenizer is not baseline.tokenizer:
        changed = changed_share(baseline.tokenizer, tokenizer, general_passages)
    fallback_byte_ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
    return TokenizerMeasurements(
        name=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        tokens=tally.tokens,
        bytes_per_token=sample.bytes_read / max(tally.tokens, 1),
        saving=saving(tally.tokens, baseline.tokens),
        round_trip_failures=tally.round_trip_failures,
        unknown_rate=tally.share_of([tokenizer.unk_id]),
        byte_fallback_rate=tally.share_of(fallback_byte_ids),
        first_new_id=new_tokens.first_id,
        new_tokens=new_tokens.total,
        unreachable=new_tokens.unreachable,
        unused=new_tokens.unused,
        changed=changed,
        words=[_tokenize(tokenizer, word) for word in words],
        samples=[_tokenize(tokenizer, excerpt) for excerpt in _excerpts(sample.passages)],
        curve=new_tokens.curve,
    )


def _excerpts(passages: Sequence[str]) -> list[str]:
    """Return the starts of up to three evenly spaced passages, to show how they are tokenized.

    Each has at most 8 lines and 300 characters.
    """
    excerpts = []
    for passage in evenly_spaced(passages, _EXCERPTS):
        first_lines = passage.splitlines(keepends=True)[:_EXCERPT_LINES]
        excerpts.append("".join(first_lines)[:_EXCERPT_CHARACTERS])
    return excerpts


def _tokenize(tokenizer: Tokenizer, text: str) -> TokenizedText:
    """Encode `text`, and return a struct with that `text`, its `tokens` as text and their `ids`.

    No BOS or EOS is added. In `tokens`, a byte that is only part of a character is written as a
    backslash escape.
    """
    ids = tokenizer.encode(text)
    tokens = [
        tokenizer.file_kind.id_to_bytes(token_id).decode(errors="backslashreplace")
        for token_id in ids
    ]
    return TokenizedText(text, tokens, ids)
