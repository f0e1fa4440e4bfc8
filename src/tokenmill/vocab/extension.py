"""`tokenizer extend`: continue a base's own BPE on a corpus."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tokenmill.core.errors import TokenmillError, require_choice, require_range
from tokenmill.core.options import Flag, OutputFolder, Separator, Where, select
from tokenmill.core.progress import progress, warn
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.records import RecordCounts
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.specs import as_piece, load_spec, unreachable_tokens
from tokenmill.vocab import gate, rules, x86
from tokenmill.vocab.base import Base, append_pieces
from tokenmill.vocab.checks import check_extension
from tokenmill.vocab.continuation import Continuation
from tokenmill.vocab.folder import tokenizer_output, write_extension
from tokenmill.vocab.measures import (
    GENERAL_TEXT_NAME,
    changed_share,
    count_tokens,
    general_text,
    saving,
)
from tokenmill.vocab.passages import corpus_texts, hold_out, sample_passages, spread
from tokenmill.vocab.summaries import check_lines, growth_line, input_line

_GUARD_MB = 16
_LOW_COVERAGE = 0.8


class HeldOut(msgspec.Struct):
    """The tokens before and after, on text that the extension did not learn from."""

    bytes: int
    base_tokens: int
    tokens: int
    saving: float


class ExtendSummary(msgspec.Struct):
    """What `extend` wrote. `line_coverage` is the share of lines that have the domain's form.

    `changed` is the share of tokens that change in `general_text`.
    """

    output: str
    base_vocab_size: int
    vocab_size: int
    new_tokens: int
    records: RecordCounts
    bytes_read: int
    bytes_sampled: int
    line_coverage: float | None
    held_out: HeldOut | None
    general_text: str
    changed: float | None
    checked_with: list[str]

    def describe(self) -> str:
        lines = [
            growth_line(self.output, self.base_vocab_size, self.new_tokens, self.vocab_size),
            input_line(self.records, self.bytes_read, self.bytes_sampled),
        ]
        if self.line_coverage is not None:
            lines.append(f"{self.line_coverage:.1%} of the lines have the domain's form.")
        if held := self.held_out:
            lines.append(
                f"On {held.bytes:,} held-out bytes: {held.base_tokens:,} tokens become "
                f"{held.tokens:,}, a saving of {held.saving:.1%}."
            )
        else:
            lines.append(
                "No text was held out, so no saving is reported. Give more, or raise --val."
            )
        return "\n".join(lines + check_lines(self.general_text, self.changed, self.checked_with))


def extend(
    base: str | Path | Tokenizer,
    inputs: Inputs,
    output: OutputFolder,
    *,
    new_tokens: int,
    domain: Literal["asm"] | None = None,
    line_pattern: Annotated[str | None, Flag("REGEX")] = None,
    guard: Inputs | None = None,
    keep_digits: bool = False,
    val: float = 0.05,
    sample_mb: float = 32,
    seed: int = 0,
    check_transformers: bool = True,
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
) -> ExtendSummary:
    """Add tokens by continuing the base's own BPE on a corpus. Old ids never change.

    >>> extend("HuggingFaceTB/SmolLM2-135M", "newlib.jsonl", "out", new_tokens=1892, domain="asm")

    Args:
        base: The tokenizer to add to: a hub name, a folder or a file.
        inputs: Files, folders, globs, URLs, or - for standard input: text, JSON Lines, JSON,
            Parquet, Arrow or CSV, bare or compressed.
        output: The folder to write.
        new_tokens: How many tokens to add. They are those that shorten the input most.
        domain: `asm` makes tokens of up to a whole line of x86, and protects general text.
        line_pattern: Make tokens of up to a whole line, for lines that match this in full.
        guard: General text in which no new token may occur.
        keep_digits: Let no new token have a digit.
        val: The share of text held out to measure the saving.
        sample_mb: Learn from a random sample of at most so many megabytes of text.
        seed: The seed of the sample and of the held-out share.
        check_transformers: Also read the result back with AutoTokenizer, where it is installed.
        field: The field with the text. Default: text, content or the assembly.
        separator: Divide plain text files into documents at this text.
        where: Keep only records that meet this Jinja condition, such as 'score >= 3'.
        encoding: The input's encoding, if not UTF-8 or UTF-16.
        strict: Stop at the first bad record.
        max_rejected: Fail when more than 20 records and more than this share are rejected.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    require_range("--new-tokens", new_tokens, 1)
    require_range("--val", val, 0, 0.5)
    if domain is not None:
        require_choice("--domain", domain, ["asm"])
        if line_pattern is not None:
            raise TokenmillError("--domain brings its own line pattern. Give only one of the two.")
    pattern = x86.LINE_PATTERN if domain else line_pattern
    regex = None if pattern is None else gate.line_regex(pattern)

    out, reading = tokenizer_output(output, overwrite=overwrite), select(CorpusOptions, locals())
    corpus = Corpus(inputs, reading, out.path)
    other = Corpus(guard, reading.for_other_text(), out.path) if guard is not None else None
    with out.open(
        inputs=[*corpus.locations, *(other.locations if other else []), *local_paths(base)]
    ):
        opened, folder = Base(Tokenizer.load(base, "reference")), out.staged
        opened.require_merges()
        sample = sample_passages(corpus_texts(corpus), sample_mb=sample_mb, seed=seed)
        passages, held_out = hold_out(sample.passages, val, seed)
        guarded = []
        if other:
            guarded = sample_passages(corpus_texts(other), sample_mb=_GUARD_MB, seed=seed).passages

        texts, coverage, pre_tokenizer = Counter(passages), None, opened.spec["pre_tokenizer"]
        if regex:
            texts, coverage = _domain_lines(passages, regex, domain)
            _warn_of_added_tokens(opened, texts)
            if opened.byte_level:
                indented = any(line[0].isspace() for line in texts)
                pre_tokenizer = gate.add_gate(pre_tokenizer, regex, indented=indented)
        learning = Continuation(
            opened,
            texts,
            pre_tokenizer=pre_tokenizer,
            whole_lines=bool(regex),
            rules=_rules(opened, domain, bool(regex), keep_digits),
            guard=guarded,
        )
        tokens = []
        with progress("Learning", new_tokens, "tokens") as advance:
            for token in islice(learning, new_tokens):
                tokens.append(token)
                advance(1)
        del learning
        _say_if_too_few(len(tokens), new_tokens)

        spec = opened.extended_spec(tokens, pre_tokenizer)
        if lost := unreachable_tokens(load_spec(spec), [new.token for new in tokens]):
            raise TokenmillError(f"The new token {lost[0]!r} cannot be produced. Please report it.")
        if (model := opened.sentencepiece_model()) is not None:
            append_pieces(model, [as_piece(new.token) for new in tokens])
        write_extension(folder, opened, spec, model, tokens)
        probes = [*spread(sample.passages, 100), *spread(guarded or general_text(), 20)]
        libraries = check_extension(folder, opened, probes, transformers=check_transformers)
        extended = Tokenizer.load(folder, "reference")
        out.publish()

    return ExtendSummary(
        output=str(output),
        base_vocab_size=opened.size,
        vocab_size=opened.size + len(tokens),
        new_tokens=len(tokens),
        records=corpus.counts,
        bytes_read=sample.bytes_read,
        bytes_sampled=sample.bytes_kept,
        line_coverage=coverage,
        held_out=_measure(opened.tokenizer, extended, held_out),
        general_text=GENERAL_TEXT_NAME,
        changed=changed_share(opened.tokenizer, extended, general_text()),
        checked_with=libraries,
    )


def _domain_lines(
    passages: Sequence[str], regex: str, domain: str | None
) -> tuple[Counter[str], float]:
    """Count the distinct lines of the domain's form, and say what share of all lines they are."""
    lines: Counter[str] = Counter()
    for passage in passages:
        lines.update(line for line in passage.split("\n") if line.strip())
    matches = gate.line_matcher(regex)
    matching = Counter({f"{line}\n": n for line, n in lines.items() if matches(f"{line}\n")})
    coverage = matching.total() / max(lines.total(), 1)
    if coverage < _LOW_COVERAGE:
        example = next((line for line, _ in lines.most_common() if f"{line}\n" not in matching), "")
        wanted = (
            "--domain asm takes x86 as `asm build` writes it; for another form, use --line-pattern"
            if domain
            else "--line-pattern has to match a whole line; it may need .* at its end"
        )
        message = f"{coverage:.0%} of the lines match; {example[:80]!r} does not. {wanted}."
        if not matching:
            raise TokenmillError(message)
        warn(f"Only {message}")
    return matching, coverage


def _warn_of_added_tokens(base: Base, lines: Counter[str]) -> None:
    """Added tokens are cut out before all else. GPT-NeoX has them for runs of spaces."""
    plain = [token["content"] for token in base.spec["added_tokens"] if not token["special"]]
    finder = re.compile("|".join(map(re.escape, plain)) or "(?!)")
    hits: Counter[str] = Counter()
    for line, count in lines.items():
        if found := finder.search(line):
            hits[found[0]] += count
    if (share := hits.total() / lines.total()) > 1 - _LOW_COVERAGE:
        warn(
            f"The base's added tokens, such as {hits.most_common(1)[0][0]!r}, cut {share:.0%} of "
            "the lines, and no new token can span one. Expect a small saving with this base."
        )


def _rules(
    base: Base, domain: str | None, whole_lines: bool, keep_digits: bool
) -> list[rules.Rule]:
    chosen: list[rules.Rule] = [rules.has_no_digit] if keep_digits else []
    if base.byte_level and whole_lines:
        chosen.append(rules.crosses_a_boundary(load_spec(base.spec).pre_tokenizer))
    elif domain:
        chosen.append(rules.looks_like_assembly)
    elif not (base.byte_level or whole_lines):
        chosen.append(rules.stays_in_a_word)
    return chosen


def _say_if_too_few(found: int, wanted: int) -> None:
    advice = "Give more text, or text that the base cuts into more tokens"
    if not found:
        raise TokenmillError(f"The input has no repeated pair that may become a token. {advice}.")
    if found < wanted:
        warn(f"The input has only {found:,} of the {wanted:,} new tokens asked for. {advice}.")


def _measure(base: Tokenizer, extended: Tokenizer, texts: Sequence[str]) -> HeldOut | None:
    if not texts:
        return None
    before, after = count_tokens(base, texts), count_tokens(extended, texts)
    return HeldOut(sum(len(text.encode()) for text in texts), before, after, saving(after, before))
