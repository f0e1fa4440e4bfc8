"""`tokenizer train`: train a new tokenizer on a corpus."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

import msgspec

from tokenmill.core.errors import TokenmillError, require_choice
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder, Separator, Where, as_list, flag_of
from tokenmill.core.progress import warn
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab.arguments import without_repeats
from tokenmill.vocab.folder import tokenizer_output
from tokenmill.vocab.passages import corpus_texts, cut_passages, sample_passages
from tokenmill.vocab.serving import Serving, where_it_runs
from tokenmill.vocab.summaries import input_line
from tokenmill.vocab.training.byte_level_bpe import train_byte_level_bpe
from tokenmill.vocab.training.characters import train_characters
from tokenmill.vocab.training.options import SentencePieceOptions, VocabularyOptions
from tokenmill.vocab.training.sentencepiece_model import train_sentencepiece

_Value = TypeVar("_Value")

_DEFAULT_SAMPLE_MB = 256


class TrainSummary(msgspec.Struct):
    """What `train` wrote, and how much of the text it learned from.

    Attributes:
        output: The folder.
        kind: "bpe", "sentencepiece" or "chars".
        vocab_size: The number of tokens, including special ones.
        special_tokens: The special tokens.
        records: How many of the corpus's records were read, kept and rejected.
        bytes_read: The size of the corpus's text.
        bytes_sampled: The size of the sample of it that the trainer was given.
        guesses: What reading had to guess about the input.
        serving: Whether transformers, vLLM and llama.cpp will give the tokenizer's ids.
    """

    output: str
    kind: str
    vocab_size: int
    special_tokens: list[str]
    records: RecordCounts
    bytes_read: int
    bytes_sampled: int
    guesses: list[Guess] = []
    serving: Serving | None = None

    def describe(self) -> str:
        """Return the summary as the command prints it."""
        lines = [
            f"Wrote {self.output}: a {self.kind} tokenizer of {self.vocab_size:,} tokens.",
            f"Special tokens: {' '.join(self.special_tokens)}",
            input_line(self.records, self.bytes_read, self.bytes_sampled),
            *guess_lines(self.guesses),
        ]
        if self.serving:
            lines += self.serving.lines()
        return "\n".join(lines)


@with_shared_help
def train(
    inputs: Inputs,
    output: OutputFolder,
    *,
    kind: Literal["bpe", "sentencepiece", "chars"],
    vocab_size: int | None = None,
    special: Annotated[Sequence[str] | None, Flag("TOKEN")] = None,
    split_digits: bool = False,
    model_type: Literal["bpe", "unigram"] | None = None,
    character_coverage: float | None = None,
    dummy_prefix: bool | None = None,
    byte_fallback: bool | None = None,
    normalization: Literal["identity", "nfkc", "nmt_nfkc"] | None = None,
    collapse_spaces: bool | None = None,
    max_lines: int | None = None,
    sample_mb: float = _DEFAULT_SAMPLE_MB,
    seed: int = 0,
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
) -> TrainSummary:
    """Train a new tokenizer, and write its folder.

    The options that are marked "For SentencePiece" are an error with any other `kind`. `bpe` and
    `sentencepiece` learn from a sample of the input. `chars` reads all of the input, and ignores
    `sample_mb`, `seed` and `split_digits` with a warning.

    >>> train("corpus.jsonl", "out", kind="bpe", vocab_size=16_000).special_tokens

    Args:
        kind: `bpe` is a byte-level BPE. `sentencepiece` is a SentencePiece model. `chars` has one
            token for each character, in the format of the Nano trainer (bd4sur/Nano).
        vocab_size: The total number of tokens. Default: 32000, or for `chars` one for every
            character.
        special: A special token to add to the default ones.
        split_digits: Make each digit a token of its own.
        model_type: For SentencePiece: the algorithm. Default: `bpe`.
        character_coverage: For SentencePiece: the share of the input's characters that get a token
            of their own. Default: 0.9995.
        dummy_prefix: For SentencePiece: put a space before each text. Default: no.
        byte_fallback: For SentencePiece: encode rare characters as bytes. Default: yes.
        normalization: For SentencePiece: the Unicode normalization. With any but the default,
            `identity`, decoding may not restore the original text.
        collapse_spaces: For SentencePiece: read consecutive spaces as one. Default: no.
        max_lines: For SentencePiece: the maximum number of lines to sample. Default: 10 million.
        seed: The seed of the sample.
    """
    require_choice("--kind", kind, ("bpe", "sentencepiece", "chars"))
    if kind != "sentencepiece":
        _refuse_sentencepiece_options(
            model_type=model_type,
            character_coverage=character_coverage,
            dummy_prefix=dummy_prefix,
            byte_fallback=byte_fallback,
            normalization=normalization,
            collapse_spaces=collapse_spaces,
            max_lines=max_lines,
        )
    if kind == "chars":
        _warn_of_options_unused_by_chars(split_digits=split_digits, sample_mb=sample_mb, seed=seed)
    defaults = SentencePieceOptions()
    sentencepiece_options = SentencePieceOptions(
        model_type=_given_or(model_type, defaults.model_type),
        character_coverage=_given_or(character_coverage, defaults.character_coverage),
        dummy_prefix=_given_or(dummy_prefix, defaults.dummy_prefix),
        byte_fallback=_given_or(byte_fallback, defaults.byte_fallback),
        normalization=_given_or(normalization, defaults.normalization),
        collapse_spaces=_given_or(collapse_spaces, defaults.collapse_spaces),
        max_lines=_given_or(max_lines, defaults.max_lines),
    )
    vocabulary = VocabularyOptions(
        vocab_size=vocab_size, special=without_repeats(as_list(special)), split_digits=split_digits
    )
    corpus_options = CorpusOptions(
        field=field,
        separator=separator,
        where=where,
        encoding=encoding,
        strict=strict,
        max_rejected=max_rejected,
    )

    destination = tokenizer_output(output, overwrite=overwrite)
    corpus = Corpus(inputs, corpus_options, destination.path)
    with destination.open(inputs=corpus.locations):
        folder = destination.staged
        if kind == "chars":
            # Counting characters takes little memory, so the whole corpus is used.
            passages = (passage for text in corpus_texts(corpus) for passage in cut_passages(text))
            bytes_read = train_characters(folder, passages, vocabulary)
            bytes_sampled = bytes_read
        else:
            sample = sample_passages(corpus_texts(corpus), sample_mb=sample_mb, seed=seed)
            bytes_read = sample.bytes_read
            bytes_sampled = sample.bytes_sampled
            if kind == "bpe":
                train_byte_level_bpe(folder, sample.passages, vocabulary)
            else:
                train_sentencepiece(
                    folder, sample.passages, vocabulary, sentencepiece_options, seed=seed
                )
        trained = Tokenizer.load(folder)
        serving = where_it_runs(trained, ask=False)
        destination.publish()

    has_target_size = kind != "chars" or vocab_size is not None
    if has_target_size and trained.vocab_size < vocabulary.target_size:
        warn(
            f"The input has only {trained.vocab_size:,} of the {vocabulary.target_size:,} tokens "
            "asked for. Give more text, or lower --vocab-size."
        )
    return TrainSummary(
        output=str(output),
        kind=kind,
        vocab_size=trained.vocab_size,
        special_tokens=trained.special_tokens,
        records=corpus.counts,
        guesses=corpus.guesses,
        bytes_read=bytes_read,
        bytes_sampled=bytes_sampled,
        serving=serving,
    )


def _refuse_sentencepiece_options(**arguments: object) -> None:
    """Raise TokenmillError for the first of these SentencePiece options that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise TokenmillError(f"{flag_of(name)} is for --kind sentencepiece only. Leave it out.")


def _warn_of_options_unused_by_chars(*, split_digits: bool, sample_mb: float, seed: int) -> None:
    """Warn of each of these options that is not at its default, since `--kind chars` ignores it."""
    if split_digits:
        warn("--split-digits has no effect with --kind chars: every digit is already a token.")
    if sample_mb != _DEFAULT_SAMPLE_MB:
        warn("--sample-mb has no effect with --kind chars, which reads all of the input.")
    if seed != 0:
        warn("--seed has no effect with --kind chars, which takes no sample.")


def _given_or(value: _Value | None, default: _Value) -> _Value:
    """Return `value`, or `default` if the option was not given."""
    return default if value is None else value
