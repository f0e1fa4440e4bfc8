"""`tokenizer extend`: learn new tokens from a corpus, and add them to a base tokenizer."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, Separator, Where, as_list, flag_of
from tokenmill.core.progress import warn
from tokenmill.sources.corpus import Corpus, CorpusOptions, guesses_of
from tokenmill.sources.find import Inputs
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.files.spec import (
    Spec,
    as_sentencepiece_piece,
    load_spec,
    unreachable_tokens,
)
from tokenmill.vocab.arguments import without_repeats
from tokenmill.vocab.extension.base import BaseTokenizer, NewToken, append_pieces
from tokenmill.vocab.extension.checks import (
    GENERAL_PASSAGES_CHECKED,
    check_extension,
    check_serving,
)
from tokenmill.vocab.extension.continued_bpe import learn_merges
from tokenmill.vocab.extension.domain import Domain
from tokenmill.vocab.extension.options import DomainOptions, ExtendOptions
from tokenmill.vocab.extension.portable import choose_added_tokens
from tokenmill.vocab.extension.special_only import add_special_tokens
from tokenmill.vocab.extension.summary import ExtendSummary, HeldOutSaving
from tokenmill.vocab.extension.writing import write_extension
from tokenmill.vocab.folder import tokenizer_output
from tokenmill.vocab.measures import (
    GENERAL_TEXT_NAME,
    GENERAL_TEXT_SAMPLE_MB,
    changed_share_of_general_text,
    count_tokens,
    general_text,
    saving,
)
from tokenmill.vocab.passages import (
    PassageSample,
    corpus_texts,
    evenly_spaced,
    hold_out,
    sample_passages,
)

_CORPUS_PASSAGES_CHECKED = 100

_DEFAULT_VAL = 0.05
_DEFAULT_SAMPLE_MB = 32
_DEFAULT_MAX_REJECTED = 0.1


@with_shared_help
def extend(
    base: str | Path | Tokenizer,
    inputs: Inputs | None = None,
    output: Annotated[str | Path | None, Flag("DIR", "--output", required=True)] = None,
    *,
    new_tokens: int | None = None,
    domain: Literal["asm"] | None = None,
    line_pattern: Annotated[str | None, Flag("REGEX")] = None,
    portable: bool = False,
    guard: Inputs | None = None,
    keep_digits: bool = False,
    keep_constants: bool = False,
    keep_pattern: Annotated[str | None, Flag("REGEX")] = None,
    special: Annotated[Sequence[str] | None, Flag("TOKEN")] = None,
    val: float = _DEFAULT_VAL,
    sample_mb: float = _DEFAULT_SAMPLE_MB,
    seed: int = 0,
    check_transformers: bool = True,
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = _DEFAULT_MAX_REJECTED,
    overwrite: bool = False,
) -> ExtendSummary:
    """Add to a tokenizer the tokens that shorten a corpus most. Old ids never change.

    `output` is always required. With `inputs`, so is `new_tokens`, and the base must be a BPE.
    Without a corpus, it adds only the `special` tokens, and the options for reading or learning
    from a corpus are an error.

    >>> extend("HuggingFaceTB/SmolLM2-135M", "newlib.jsonl", "out", new_tokens=1892, domain="asm")
    >>> extend("openai-community/gpt2", output="out", special=["<|im_start|>", "<|im_end|>"])

    Args:
        new_tokens: How many tokens to learn from `inputs`.
        domain: `asm` learns tokens of up to a whole line of x86 assembly, and avoids changing how
            other text is tokenized.
        line_pattern: Learn tokens of up to a whole line, from the lines that this regular
            expression matches in full.
        portable: Store the new tokens as ordinary added tokens, so that vLLM and llama.cpp produce
            the same ids as in training. They shorten the text somewhat less. It needs `domain` or
            `line_pattern`.
        guard: Text whose tokenization must not change. No token that occurs in it is added.
        keep_digits: Add no token that contains a digit, so numbers are tokenized as before.
        keep_constants: Tokenize the immediate values and literals in assembly as before, so that
            the model can copy them.
        keep_pattern: Add no token that covers a match of this regular expression in the corpus.
        special: A special token to add after the learned ones. It does not count towards
            `new_tokens`.
        val: The share of the text that is held out to measure how many tokens are saved.
        seed: The seed of the sample and of the held-out share.
    """
    if output is None:
        raise TokenmillError("extend needs a folder to write. Give it as output=DIR.")
    special = without_repeats(as_list(special))
    if inputs is None:
        _require_only_special_tokens(
            special,
            new_tokens=new_tokens,
            domain=domain,
            line_pattern=line_pattern,
            portable=portable,
            guard=guard,
            keep_digits=keep_digits,
            keep_constants=keep_constants,
            keep_pattern=keep_pattern,
            val=val != _DEFAULT_VAL,
            sample_mb=sample_mb != _DEFAULT_SAMPLE_MB,
            seed=seed,
            field=field,
            separator=separator,
            where=where,
            encoding=encoding,
            strict=strict,
            max_rejected=max_rejected != _DEFAULT_MAX_REJECTED,
        )
        return add_special_tokens(
            base, special, output, check_transformers=check_transformers, overwrite=overwrite
        )
    if new_tokens is None:
        raise TokenmillError(
            "Say how many tokens to learn from the input, with --new-tokens N. "
            "To add only --special tokens, leave the input out."
        )
    options = ExtendOptions(
        new_tokens=new_tokens,
        portable=portable,
        special=special,
        val=val,
        sample_mb=sample_mb,
        seed=seed,
    )
    domain_options = DomainOptions(
        domain=domain,
        line_pattern=line_pattern,
        keep_digits=keep_digits,
        keep_constants=keep_constants,
        keep_pattern=keep_pattern,
    )
    text_domain = Domain(domain_options)
    if portable and not text_domain.line_regex:
        raise TokenmillError(
            "--portable makes tokens from a domain's lines. Give --domain asm, or --line-pattern "
            "REGEX; '.*' takes every line."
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
    guard_corpus = None
    if guard is not None:
        guard_corpus = Corpus(
            guard, corpus_options.for_other_text(), destination.path, has_reading_options=False
        )
    guard_locations = guard_corpus.locations if guard_corpus else []

    with destination.open(inputs=[*corpus.locations, *guard_locations, *local_paths(base)]):
        base_tokenizer = BaseTokenizer(Tokenizer.load(base, "reference"))
        base_tokenizer.require_merges()
        special_tokens = base_tokenizer.new_special_tokens(options.special)
        texts = _read_texts(corpus, guard_corpus, options)
        learned = _learn_tokens(base_tokenizer, texts, text_domain, options)
        _write_extended(
            destination.staged,
            base_tokenizer,
            learned,
            special_tokens,
            domain=text_domain,
            held_out=texts.held_out,
        )
        libraries = check_extension(
            destination.staged, base_tokenizer, texts.to_check(), transformers=check_transformers
        )
        extended = Tokenizer.load(destination.staged, "reference")
        serving = check_serving(extended, base_tokenizer, transformers=check_transformers)
        destination.publish()

    serving.warn()
    added_count = len(learned.tokens) + len(special_tokens)
    return ExtendSummary(
        output=str(output),
        base_vocab_size=base_tokenizer.size,
        vocab_size=base_tokenizer.size + added_count,
        new_tokens=added_count,
        records=corpus.counts,
        guesses=guesses_of(corpus, guard_corpus),
        bytes_read=texts.sample.bytes_read,
        bytes_sampled=texts.sample.bytes_sampled,
        line_coverage=learned.line_coverage,
        held_out=_measure_saving(base_tokenizer.tokenizer, extended, texts.held_out),
        general_text=GENERAL_TEXT_NAME,
        changed=changed_share_of_general_text(base_tokenizer.tokenizer, extended),
        checked_with=libraries,
        special_tokens=options.special,
        serving=serving,
    )


def _require_only_special_tokens(special: Sequence[str], **learning_options: object) -> None:
    """Raise TokenmillError unless a call without a corpus asks for `special` tokens and no others.

    `special` must not be empty. `learning_options` are those of `extend`'s arguments that need a
    corpus, by name, and each must be unset: None, False, 0 or empty. For an argument with another
    default, pass whether it differs from that.
    """
    for name, value in learning_options.items():
        if value:
            raise TokenmillError(
                f"{flag_of(name)} is for tokens that are learned from a corpus. "
                "Give that corpus as INPUT, or leave the option out."
            )
    if not special:
        raise TokenmillError(
            "There is nothing to add. Give --special TOKEN, or a corpus and --new-tokens N."
        )


class _ExtensionTexts(NamedTuple):
    """The passages that `extend` works with.

    Attributes:
        sample: The sample of the corpus.
        training: The part of the sample to learn from.
        held_out: The rest of the sample, on which the saving is measured.
        guard: A sample of the `--guard` text, or an empty list.
    """

    sample: PassageSample
    training: list[str]
    held_out: list[str]
    guard: list[str]

    def to_check(self) -> list[str]:
        """Return a few passages of the corpus and of general text, to check the result with."""
        return [
            *evenly_spaced(self.sample.passages, _CORPUS_PASSAGES_CHECKED),
            *evenly_spaced(self.guard or general_text(), GENERAL_PASSAGES_CHECKED),
        ]


class _LearnedTokens(NamedTuple):
    """The tokens that were learned from a corpus.

    Attributes:
        tokens: The tokens, best first.
        pre_tokenizer: The pre-tokenizer that they need: the base's, perhaps with a gate.
        line_coverage: The share of lines that match the domain, or None if it has no line pattern.
    """

    tokens: list[NewToken]
    pre_tokenizer: Spec | None
    line_coverage: float | None


def _read_texts(
    corpus: Corpus, guard_corpus: Corpus | None, options: ExtendOptions
) -> _ExtensionTexts:
    """Sample passages from `corpus` to learn tokens from, and from any text that must not change.

    Returns a named tuple: the corpus's `sample`, its division into `training` and `held_out`
    passages, and the `guard` passages from `guard_corpus`, which are `[]` if that is None.
    """
    sample = sample_passages(corpus_texts(corpus), sample_mb=options.sample_mb, seed=options.seed)
    training, held_out = hold_out(sample.passages, options.val, options.seed)
    guard = []
    if guard_corpus is not None:
        guard = sample_passages(
            corpus_texts(guard_corpus), sample_mb=GENERAL_TEXT_SAMPLE_MB, seed=options.seed
        ).passages
    return _ExtensionTexts(sample=sample, training=training, held_out=held_out, guard=guard)


def _learn_tokens(
    base: BaseTokenizer, texts: _ExtensionTexts, domain: Domain, options: ExtendOptions
) -> _LearnedTokens:
    """Learn up to `options.new_tokens` new tokens for `base` from the passages `texts.training`.

    They are BPE merges, or added tokens if `options.portable` is set and the base is byte-level.
    Warns if there are fewer than were asked for, and raises TokenmillError if there are none.

    Returns:
        A named tuple: the `tokens`, best first; the `pre_tokenizer` that they need; and
        `line_coverage`, the share of lines that match the domain's line pattern, or None without
        one.
    """
    domain.warn_if_keep_pattern_is_unused(texts.training)
    line_coverage = None
    if domain.line_regex:
        text_counts, line_coverage = domain.count_matching_lines(texts.training)
    else:
        text_counts = Counter(texts.training)

    count = options.new_tokens
    # Merges in a SentencePiece base need no gate, so they are portable as they are.
    if options.portable and base.byte_level:
        pre_tokenizer = base.spec["pre_tokenizer"]
        tokens = choose_added_tokens(
            base, text_counts, domain, count, guard=texts.guard, special=options.special
        )
    else:
        tokens, pre_tokenizer = learn_merges(
            base, text_counts, domain, count, guard=texts.guard, special=options.special
        )
    _report_shortfall(len(tokens), options)
    return _LearnedTokens(tokens, pre_tokenizer, line_coverage)


def _report_shortfall(found: int, options: ExtendOptions) -> None:
    """Warn if `found`, the number of tokens learned, is below `options.new_tokens`.

    Raises TokenmillError instead if it is 0.
    """
    advice = "Give more text, or text that the base cuts into more tokens"
    if options.portable:
        advice += "; --portable skips any token that could occur in general text"
    if not found:
        raise TokenmillError(f"The input has no repeated pair that may become a token. {advice}.")
    wanted = options.new_tokens
    if found < wanted:
        warn(f"The input yields only {found:,} of the {wanted:,} new tokens asked for. {advice}.")


def _write_extended(
    folder: Path,
    base: BaseTokenizer,
    learned: _LearnedTokens,
    special_tokens: list[NewToken],
    *,
    domain: Domain,
    held_out: Sequence[str],
) -> None:
    """Write into `folder` the base tokenizer with the `learned` tokens, then the special ones.

    The `held_out` passages serve only for a warning, which is given if a new token covers text that
    `domain` wants left in the base's tokens. Raises TokenmillError, before writing anything, if the
    tokenizer could never produce one of the new tokens.
    """
    tokens = learned.tokens + special_tokens
    spec = base.extended_spec(tokens, learned.pre_tokenizer)
    library_tokenizer = load_spec(spec)
    domain.warn_if_constant_is_covered(library_tokenizer, base.size, held_out)
    if unreachable := unreachable_tokens(library_tokenizer, [new.token for new in tokens]):
        raise TokenmillError(
            f"The new token {unreachable[0]!r} cannot be produced. Please report it."
        )
    sentencepiece_model = base.sentencepiece_model()
    if sentencepiece_model is not None:
        append_pieces(
            sentencepiece_model,
            pieces=[as_sentencepiece_piece(new.token) for new in learned.tokens],
            control_pieces=[new.token for new in special_tokens],
        )
    write_extension(folder, base, tokens, spec, sentencepiece_model)


def _measure_saving(
    base: Tokenizer, extended: Tokenizer, held_out: Sequence[str]
) -> HeldOutSaving | None:
    """Measure how many fewer tokens `extended` needs than `base` for the `held_out` texts.

    Returns a struct with the texts' `bytes`, their counts `base_tokens` and `tokens`, and the
    `saving` as a share. Returns None if there are no texts.
    """
    if not held_out:
        return None
    base_tokens = count_tokens(base, held_out)
    tokens = count_tokens(extended, held_out)
    return HeldOutSaving(
        bytes=sum(len(text.encode()) for text in held_out),
        base_tokens=base_tokens,
        tokens=tokens,
        saving=saving(tokens, base_tokens),
    )
