"""`tokenizer extend`: continue a base's own BPE on a corpus."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec

from tokenmill.errors import TokenmillError, require_choice, require_range
from tokenmill.progress import progress, warn
from tokenmill.records import RecordCounts
from tokenmill.sources import Corpus
from tokenmill.sources.files import Inputs
from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab import gate, rules, x86
from tokenmill.vocab.base import Base, append_pieces
from tokenmill.vocab.checks import check_extension
from tokenmill.vocab.continuation import Continuation
from tokenmill.vocab.folder import tokenizer_folder, write_extension
from tokenmill.vocab.measures import (
    GENERAL_TEXT_NAME,
    changed_share,
    count_tokens,
    general_text,
    saving,
)
from tokenmill.vocab.passages import corpus_texts, hold_out, sample_passages, spread
from tokenmill.vocab.specs import as_piece, load_spec, unreachable_tokens

_GUARD_MB = 16
_LOW_COVERAGE = 0.8


class HeldOut(msgspec.Struct):
    bytes: int
    base_tokens: int
    tokens: int
    saving: float


class ExtendSummary(msgspec.Struct):
    """`line_coverage` is the share of lines that have the domain's form.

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


def extend(
    base: str | Path | Tokenizer,
    inputs: Inputs,
    output: str | Path,
    *,
    new_tokens: int,
    domain: Literal["asm"] | None = None,
    line_pattern: str | None = None,
    guard: Inputs | None = None,
    keep_digits: bool = False,
    val: float = 0.05,
    sample_mb: float = 32,
    seed: int = 0,
    check_transformers: bool = True,
    field: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
) -> ExtendSummary:
    """Add the `new_tokens` tokens that shorten `inputs` most. Old ids stay as they are.

    >>> extend("HuggingFaceTB/SmolLM2-135M", "newlib.jsonl", "out", new_tokens=1892, domain="asm")

    With `domain` or `line_pattern`, a token may be a whole line of that form. No new token fires
    anywhere in `guard`.
    """
    require_range("--new-tokens", new_tokens, 1)
    require_range("--val", val, 0, 0.5)
    if domain is not None:
        require_choice("--domain", domain, ["asm"])
        if line_pattern is not None:
            raise TokenmillError("--domain brings its own line pattern. Give only one of the two.")
    pattern = x86.LINE_PATTERN if domain else line_pattern
    regex = None if pattern is None else gate.line_regex(pattern)

    with tokenizer_folder(output, overwrite=overwrite) as folder:
        opened = Base(Tokenizer.load(base, "reference"))
        opened.require_merges()
        corpus = Corpus(
            inputs,
            field=field,
            separator=separator,
            encoding=encoding,
            strict=strict,
            max_rejected=max_rejected,
        )
        sample = sample_passages(corpus_texts(corpus), sample_mb=sample_mb, seed=seed)
        passages, held_out = hold_out(sample.passages, val, seed)
        guarded = []
        if guard:
            guard_texts = corpus_texts(Corpus(guard, strict=strict, max_rejected=max_rejected))
            guarded = sample_passages(guard_texts, sample_mb=_GUARD_MB, seed=seed).passages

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
    advice = "Give more text, or text that the base cuts into more pieces"
    if not found:
        raise TokenmillError(f"The input has no repeated pair that may become a token. {advice}.")
    if found < wanted:
        warn(f"The input has only {found:,} of the {wanted:,} new tokens asked for. {advice}.")


def _measure(base: Tokenizer, extended: Tokenizer, texts: Sequence[str]) -> HeldOut | None:
    if not texts:
        return None
    before, after = count_tokens(base, texts), count_tokens(extended, texts)
    return HeldOut(sum(len(text.encode()) for text in texts), before, after, saving(after, before))
