"""What `sft` counts and warns of, and the reasons for rejection that have advice of their own."""

import msgspec

from tokenmill.core.counts import Counts
from tokenmill.core.progress import warn
from tokenmill.sources.records import RecordCounts
from tokenmill.sources.rules import DUPLICATE

TOO_LONG = "too long"
NOTHING_TO_TRAIN = "nothing left to train"
UNKNOWN_SHAPE = "unknown shape"
UNMASKABLE = "mask not established"
TEMPLATE_RAISED = "the template raised an error"
TEMPLATE_ACTS_ON_TEXT = "the template acts on a control token in a message"
TEMPLATE_OMITS = {
    what: f"the template leaves out {what}"
    for what in ("tool calls", "user messages", "assistant messages", "tool messages")
}
_OF_THE_TEMPLATE = {UNMASKABLE, TEMPLATE_RAISED, TEMPLATE_ACTS_ON_TEXT, *TEMPLATE_OMITS.values()}

_WARNINGS = {
    "dropped_reasoning_turns": (
        "The template dropped the reasoning of {count:,} turn(s), "
        "{notes.dropped_reasoning_characters:,} characters in all. {reasoning_fix}"
    ),
    "unprompted_reasoning_turns": (
        "{count:,} turn(s) have reasoning that the template's generation prompt does not ask for. "
        "Most templates turn it on with --template-var enable_thinking=true."
    ),
    "dropped_messages": (
        "The template left out {count:,} system message(s) or text(s) beside a tool call."
    ),
    "dropped_tool_lists": "The template left out the list of tools of {count:,} sample(s).",
    "turns_without_end": (
        "The template writes no end-of-turn token after {count:,} turn(s), so they do not teach "
        "the model to stop. If the next role's marker is its stop token, end each conversation "
        "with a user message."
    ),
    "samples_spelling_control_tokens": (
        "{count:,} sample(s) spell a control token, which stayed plain text. For a prompt and "
        "completion that hold their own markers, pass --parse-special."
    ),
    "truncated_samples": "{count:,} sample(s) were cut short.",
    "unknown_tokens": "{count:,} unknown token(s) stand for characters that the tokenizer lacks.",
}


class ChatNotes(Counts):
    """What happened to samples that were kept. The names are those of the summary's counters."""

    LARGEST = ("tokens_in_longest_sample",)
    ALWAYS_SHOWN = ("truncated_samples", "turns_past_the_row", "unknown_tokens")

    chats: int = 0
    dropped_reasoning_turns: int = 0
    dropped_reasoning_characters: int = 0
    unprompted_reasoning_turns: int = 0
    dropped_messages: int = 0
    dropped_tool_lists: int = 0
    turns_without_end: int = 0
    turns_past_the_row: int = 0
    samples_spelling_control_tokens: int = 0
    truncated_samples: int = 0
    unknown_tokens: int = 0
    tokens_in_longest_sample: int = 0

    def or_none(self) -> "ChatNotes | None":
        """Most samples have nothing to note, and adding up nothing would cost time."""
        return self if any(msgspec.structs.astuple(self)) else None


def advice(counts: RecordCounts, notes: ChatNotes) -> str:
    """The fix for the commonest reason for rejection, if there is one to name."""
    reasons = sorted(counts.reasons.keys() - {DUPLICATE})
    return _fix(max(reasons, key=counts.reasons.__getitem__, default=""), notes)


def _fix(reason: str, notes: ChatNotes) -> str:
    if reason in (TOO_LONG, NOTHING_TO_TRAIN):
        cutting = ", or --overlong truncate to cut them" if reason == TOO_LONG else ""
        return f"Pass --seq-len {notes.tokens_in_longest_sample} to hold them all{cutting}."
    if reason in _OF_THE_TEMPLATE:
        return "Pass a --template that can render these, such as the folder of another tokenizer."
    if reason == UNKNOWN_SHAPE:
        return "Map your fields with --rename YOURS=OURS. For plain text, use `tokenmill pretrain`."
    return ""


def warn_of(counts: RecordCounts, notes: ChatNotes, *, per_turn: bool) -> None:
    if counts.reasons.get(TOO_LONG):
        warn(f"Some conversations are too long. {_fix(TOO_LONG, notes)}")
    fix = (
        "It shows none even in a last turn; see whether a --template-var turns thinking on."
        if per_turn
        else "--per-turn makes a sample of each turn, with its reasoning."
    )
    for name, message in _WARNINGS.items():
        if count := getattr(notes, name):
            warn(message.format(count=count, reasoning_fix=fix, notes=notes))
