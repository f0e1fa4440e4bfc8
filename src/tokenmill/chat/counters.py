"""What `sft` and `preference` count while they encode."""

import msgspec

from tokenmill.core.counters import Counters


class ChatCounters(Counters):
    """Counts of what happened to the samples that were not rejected.

    They include any duplicates that `--dedup` drops later. Summaries store the field names.

    Attributes:
        chats: Samples that a chat template rendered, as opposed to completions.
        completions: Samples that are a prompt and its completion, joined without a template.
        dropped_reasoning_turns: Trained turns whose reasoning the template left out.
        dropped_reasoning_characters: The total length of that reasoning.
        unprompted_reasoning_turns: Turns with reasoning that the generation prompt does not ask
            for, as when thinking is turned off.
        dropped_messages: System messages, and texts beside a tool call, that the template left out.
        dropped_tool_lists: Samples whose tool definitions the template left out.
        messages_with_unknown_roles: Messages whose role is neither standard nor named in the
            template, which rendered them all the same.
        calls_with_invalid_arguments: Tool calls whose arguments are not a JSON object.
        turns_without_end: Trained turns that no end-of-turn token follows.
        turns_past_the_row: With `--per-turn`, turns lost because the conversation outgrew a row.
        turns_past_a_fault: With `--per-turn`, turns lost because one of them could not be
            rendered or masked.
        dropped_listings: Listings that could not be used, of functions that kept another.
        samples_spelling_control_tokens: Samples whose own text spells a control token, which was
            encoded as plain text.
        truncated_samples: Samples that were cut to the length of a row.
        unknown_tokens: Occurrences of the tokenizer's unknown token.
        tokens_in_longest_sample: The greatest length before truncation, rejected samples included.
        pairs: Preference pairs.
        longer_chosen: Pairs whose chosen side has more tokens.
        longer_rejected: Pairs whose rejected side has more tokens.
        raw_listings: Decompilation examples whose assembly listing has the raw form.
        labelled_listings: Those whose listing has the labelled form.
        plain_listings: Those whose listing is the same in both forms.
        func0_listings: Those, of any form, whose function is called `func0`.
    """

    LARGEST = ("tokens_in_longest_sample",)
    ALWAYS_SHOWN = ("truncated_samples", "turns_past_the_row", "unknown_tokens")

    chats: int = 0
    completions: int = 0
    dropped_reasoning_turns: int = 0
    dropped_reasoning_characters: int = 0
    unprompted_reasoning_turns: int = 0
    dropped_messages: int = 0
    dropped_tool_lists: int = 0
    messages_with_unknown_roles: int = 0
    calls_with_invalid_arguments: int = 0
    turns_without_end: int = 0
    turns_past_the_row: int = 0
    turns_past_a_fault: int = 0
    dropped_listings: int = 0
    samples_spelling_control_tokens: int = 0
    truncated_samples: int = 0
    unknown_tokens: int = 0
    tokens_in_longest_sample: int = 0
    pairs: int = 0
    longer_chosen: int = 0
    longer_rejected: int = 0
    raw_listings: int = 0
    labelled_listings: int = 0
    plain_listings: int = 0
    func0_listings: int = 0

    def or_none(self) -> "ChatCounters | None":
        """Return these counters, or None if all are zero, so that adding them can be skipped."""
        return self if any(msgspec.structs.astuple(self)) else None
