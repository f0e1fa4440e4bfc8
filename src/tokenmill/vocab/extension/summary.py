"""The result of `tokenizer extend`."""

import msgspec

from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.vocab.serving import Serving
from tokenmill.vocab.summaries import check_lines, growth_line, input_line


class HeldOutSaving(msgspec.Struct):
    """What an extension saves on text that it did not learn from.

    Attributes:
        bytes: The size of that text in UTF-8.
        base_tokens: Its length in the base's tokens.
        tokens: Its length in the extended tokenizer's tokens.
        saving: The share by which `tokens` is below `base_tokens`.
    """

    bytes: int
    base_tokens: int
    tokens: int
    saving: float


class ExtendSummary(msgspec.Struct):
    """What `extend` wrote, and what the new tokens save and change.

    Attributes:
        output: The folder.
        base_vocab_size: The size of the base's vocabulary, which is also the first new id.
        vocab_size: The size of the extended vocabulary.
        new_tokens: How many tokens were added, including special ones.
        records: How many of the corpus's records were read, kept and rejected.
        bytes_read: The size of the corpus's text.
        bytes_sampled: The size of the sample of it, including the held-out share.
        line_coverage: The share of lines that match the domain or line pattern. None without one.
        held_out: The saving on held-out text, or None if no text was held out.
        general_text: The name of the text on which `changed` was measured.
        changed: The share of that text's tokens that change, or None if it is not available.
        checked_with: The libraries that read the result back and gave the same ids.
        special_tokens: The new special tokens.
        serving: Whether transformers, vLLM and llama.cpp will give the tokenizer's ids.
        guesses: What reading had to guess about the input.
    """

    output: str
    base_vocab_size: int
    vocab_size: int
    new_tokens: int
    records: RecordCounts
    bytes_read: int
    bytes_sampled: int
    line_coverage: float | None
    held_out: HeldOutSaving | None
    general_text: str
    changed: float | None
    checked_with: list[str]
    special_tokens: list[str] = []
    serving: Serving | None = None
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the summary as the command prints it."""
        lines = [
            growth_line(
                self.output,
                base_vocab_size=self.base_vocab_size,
                new_tokens=self.new_tokens,
                vocab_size=self.vocab_size,
            ),
        ]
        if self.records.read:
            lines += self._corpus_lines()
        lines += check_lines(self.general_text, self.changed, self.checked_with)
        if self.serving:
            lines += self.serving.lines()
        return "\n".join(lines)

    def _corpus_lines(self) -> list[str]:
        """Return the summary's lines on what was read, and on what the learned tokens save."""
        lines = [
            input_line(self.records, self.bytes_read, self.bytes_sampled),
            *guess_lines(self.guesses),
        ]
        if self.line_coverage is not None:
            lines.append(f"{self.line_coverage:.1%} of the lines match the domain's line pattern.")
        if held_out := self.held_out:
            lines.append(
                f"On {held_out.bytes:,} held-out bytes: {held_out.base_tokens:,} tokens become "
                f"{held_out.tokens:,}, a saving of {held_out.saving:.1%}."
            )
        else:
            lines.append(
                "No text was held out, so no saving is reported. Give more, or raise --val."
            )
        return lines
