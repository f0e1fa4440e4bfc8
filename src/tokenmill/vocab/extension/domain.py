"""The kind of text that an extension is for: which lines it learns from, and which tokens it makes.

A *constant* is any stretch of text that must stay in the base's tokens: a constant of assembly
under `--keep-constants`, or a match of `--keep-pattern`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.listings import x86, x86_tokens
from tokenmill.tokenizer.files.spec import load_spec
from tokenmill.vocab import gate
from tokenmill.vocab.extension import rules
from tokenmill.vocab.extension.base import BaseTokenizer
from tokenmill.vocab.extension.options import DomainOptions

# A warning is given if new tokens can span less than this share of the corpus's lines.
MIN_LINE_COVERAGE = 0.8

# Matches, with no width, between two letters, two digits or two spaces, and inside a CRLF.
_INSIDE_A_WORD = re.compile(r"(?<=[A-Za-z])(?=[A-Za-z])|(?<=\d)(?=\d)|(?<= )(?= )|(?<=\r)(?=\n)")
# How many characters a message quotes: of a line, and on each side of a token.
_EXAMPLE_LENGTH = 80
_CONTEXT_LENGTH = 20


class Domain:
    """The patterns and rules that follow from the `DomainOptions` of `extend`.

    Attributes:
        line_regex: Matches a line, with its line end, that new tokens may span. None if they must
            stay within words.
        gate_regex: Matches the lines that the pre-tokenizer is to keep whole. It equals
            `line_regex`, except that it leaves out a listing's data when constants are kept.
        bad_boundary: Matches, with no width, where an added token should neither start nor end.
        keeps_constants: Whether `constant_spans` can find anything.
    """

    def __init__(self, options: DomainOptions) -> None:
        """Work out from `options` which lines new tokens may span, and which text they must avoid.

        The lines are x86 assembly for the domain `asm`, or else those that match `line_pattern`, if
        it is given. The `keep_*` options name the text that stays in the base's tokens. Raises
        TokenmillError if `line_pattern` or `keep_pattern` is not a valid regular expression.
        """
        self._is_asm = options.domain is not None
        self._keeps_digits = options.keep_digits
        self._keeps_asm_constants = self._is_asm and options.keep_constants

        line_pattern = x86.LINE_PATTERN if self._is_asm else options.line_pattern
        self.line_regex = None if line_pattern is None else gate.line_regex(line_pattern)
        self.gate_regex = self.line_regex
        if self._keeps_asm_constants:
            # Outside the gate, a line of data keeps the base's tokens, whatever its strings hold.
            self.gate_regex = gate.line_regex(x86.CODE_PATTERN)
        self.bad_boundary = x86_tokens.BAD_TOKEN_BOUNDARY if self._is_asm else _INSIDE_A_WORD

        self._keep_pattern = None
        self._constant_patterns = []
        if options.keep_pattern is not None:
            self._keep_pattern = _compile_keep_pattern(options.keep_pattern)
            self._constant_patterns.append(self._keep_pattern)
        if self._keeps_asm_constants:
            self._constant_patterns.append(x86.CONSTANT)
        self.keeps_constants = bool(self._constant_patterns)

    def constant_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the `(start, end)` character spans of `text` that no new token may cover.

        They are the matches of `--keep-pattern`, and assembly's constants under `--keep-constants`.
        No span is empty, but they may overlap and are not sorted.
        """
        return [
            match.span()
            for pattern in self._constant_patterns
            for match in pattern.finditer(text)
            if match[0]
        ]

    def count_matching_lines(self, passages: Sequence[str]) -> tuple[Counter[str], float]:
        """Count the lines of `passages` that match the domain's line pattern, which must be set.

        Returns a Counter of those lines, each with its line end, and their share of all lines that
        are not blank. Warns if the share is below 80%, and raises TokenmillError if no line
        matches.
        """
        all_lines: Counter[str] = Counter()
        for passage in passages:
            all_lines.update(line for line in passage.split("\n") if line.strip())
        matches = gate.line_matcher(self.line_regex or "")
        matching = Counter(
            {f"{line}\n": count for line, count in all_lines.items() if matches(f"{line}\n")}
        )
        coverage = matching.total() / max(all_lines.total(), 1)
        if coverage < MIN_LINE_COVERAGE:
            others = (line for line, _ in all_lines.most_common() if f"{line}\n" not in matching)
            message = self._low_coverage_message(coverage, example=next(others, ""))
            if not matching:
                raise TokenmillError(message)
            warn(f"Only {message}")
        return matching, coverage

    def _low_coverage_message(self, coverage: float, example: str) -> str:
        """Return a message that says that too few lines match the line pattern, with advice.

        `coverage` is the share that match, from 0 to 1, and `example` is a line that does not.
        """
        if self._is_asm:
            advice = (
                "--domain asm takes x86 as `asm build` writes it; for another form, use "
                "--line-pattern"
            )
        else:
            advice = "--line-pattern has to match a whole line; it may need .* at its end"
        shown = example[:_EXAMPLE_LENGTH]
        return f"{coverage:.0%} of the lines match; {shown!r} does not. {advice}."

    def warn_if_keep_pattern_is_unused(self, passages: Sequence[str]) -> None:
        """Warn if `--keep-pattern` was given, but matches no text in `passages`."""
        pattern = self._keep_pattern
        if pattern is None:
            return
        if not any(match[0] for passage in passages for match in pattern.finditer(passage)):
            warn("--keep-pattern matches nothing in the input, so it keeps nothing.")

    def warn_if_constant_is_covered(
        self, extended: Any, first_new_id: int, held_out: Sequence[str]
    ) -> None:
        """Warn once if, in the `held_out` texts, a new token covers text that was to be kept.

        Such text matches `--keep-pattern` or `--keep-constants`, and was not in the training text.
        `extended` is the new `tokenizers.Tokenizer`, whose new tokens have ids from `first_new_id`
        on.
        """
        for text in held_out:
            spans = self.constant_spans(text)
            if not spans:
                continue
            encoded = extended.encode(text, add_special_tokens=False)
            offsets = np.array(encoded.offsets).reshape(-1, 2)
            is_new = np.array(encoded.ids) >= first_new_id
            covering = offsets[overlaps_spans(offsets, spans) & is_new]
            if len(covering):
                start, end = covering[0]
                context = text[max(start - _CONTEXT_LENGTH, 0) : end + _CONTEXT_LENGTH]
                warn(
                    f"In held-out text, the new token {text[start:end]!r} overlaps text that "
                    f"--keep-pattern or --keep-constants should keep unchanged, in {context!r}. "
                    "Give more text, or use --keep-digits if it is numbers that must keep their "
                    "tokens."
                )
                return

    def rules_for_merges(self, base: BaseTokenizer) -> list[rules.TokenRule]:
        """Return the tests that a token must pass to become a new BPE merge of `base`.

        Each is a function that takes the token's bytes, and returns True to allow it. They enforce
        the `--keep-*` options, and limit where a token may span words. The list may be empty.
        """
        token_rules = self._rules_that_keep_text()
        if base.byte_level:
            # Without a gate, the base's pre-tokenizer already keeps merges within words.
            if self.line_regex:
                token_rules.append(rules.crosses_a_boundary(load_spec(base.spec).pre_tokenizer))
        elif self._is_asm:
            token_rules.append(x86_tokens.looks_like_assembly)
        elif not self.line_regex:
            token_rules.append(rules.stays_in_a_word)
        return token_rules

    def rules_for_added_tokens(self) -> list[rules.TokenRule]:
        """Return the tests that a token must pass to become a new added token (`--portable`).

        Each is a function that takes the token's bytes, and returns True to allow it. They enforce
        the `--keep-*` options, and refuse tokens that are likely to occur outside the domain.
        """
        token_rules = self._rules_that_keep_text()
        if self._is_asm:
            token_rules += [x86_tokens.has_no_trailing_comma, x86_tokens.is_only_assembly]
        else:
            token_rules.append(rules.is_distinctive)
        if self._keeps_asm_constants:
            token_rules.append(x86_tokens.allows_tokens_ending_in_0x)
        return token_rules

    def _rules_that_keep_text(self) -> list[rules.TokenRule]:
        """Return a new list with a test for each `--keep-*` option that is in effect.

        Each is a function that takes a candidate token's bytes. It returns False if the token would
        cover text that the option leaves in the base's tokens, such as a digit.
        """
        token_rules: list[rules.TokenRule] = []
        if self._keeps_digits:
            token_rules.append(rules.has_no_digit)
        if self._keeps_asm_constants:
            token_rules.append(x86_tokens.covers_no_constant)
        if self._keep_pattern is not None:
            token_rules.append(rules.has_no_match(self._keep_pattern))
        return token_rules


def overlaps_spans(
    offsets: NDArray[np.int64], spans: Sequence[tuple[int, int]]
) -> NDArray[np.bool_]:
    """Return, for each token, whether it shares a character with one of `spans`.

    `offsets` has the shape (tokens, 2). Its rows and the spans are (start, end) in characters, with
    the end excluded. There must be at least one span.
    """
    length = max(offsets.max(initial=0), *(end for _, end in spans))
    # Shifted by one, so that its running sum counts the covered characters before each position.
    is_covered = np.zeros(length + 1, bool)
    for start, end in spans:
        is_covered[start + 1 : end + 1] = True
    covered_before = is_covered.cumsum()
    overlaps: NDArray[np.bool_] = covered_before[offsets[:, 1]] > covered_before[offsets[:, 0]]
    return overlaps


def _compile_keep_pattern(pattern: str) -> Any:
    """Compile `--keep-pattern` with the `regex` library, whose look-behinds may vary in length."""
    try:
        return regex.compile(pattern, regex.MULTILINE)
    except regex.error as error:
        raise TokenmillError(f"--keep-pattern is not a regular expression: {error}.") from None
