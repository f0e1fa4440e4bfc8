"""Tell the user what to do about rejected records, lost text and unread fields."""

import shlex
from collections.abc import Iterable

from tokenmill.build.context_limit import context_limit_note
from tokenmill.chat import reasons
from tokenmill.chat.counters import ChatCounters
from tokenmill.chat.read.doubts import EMPTY_INSTRUCTION, INPUT_SHAPES, INSTRUCTION_SHAPES
from tokenmill.chat.resolve import OWN_TEMPLATE
from tokenmill.core.progress import warn
from tokenmill.dataset.field_report import FieldReport, UnreadField
from tokenmill.sources.accounting import RecordCounts
from tokenmill.tokenizer import Tokenizer

# Further unread fields are only named, in one warning.
_MOST_FIELD_WARNINGS = 8

# The warning to give for each field of `ChatCounters` that is not zero.
_COUNTER_WARNINGS = {
    "dropped_messages": (
        "The template left out {count:,} system message(s) or text(s) beside a tool call. "
        "If the model should see them, pass another --template."
    ),
    "dropped_tool_lists": (
        "The template left out the list of tools of {count:,} sample(s). "
        "Pass a --template that shows tools."
    ),
    "messages_with_unknown_roles": (
        "{count:,} message(s) have a role that the template does not name. They were rendered as "
        "they stand, and are not trained. Map a role with --rename YOURS=user, YOURS=assistant or "
        "YOURS=tool."
    ),
    "calls_with_invalid_arguments": (
        "{count:,} tool call(s) have arguments that are not a JSON object. In a turn that is "
        "trained on, the arguments are kept as written. In other turns they become {{}}, as in "
        "vLLM. To keep the model from learning such a call, give its message a weight of 0."
    ),
    "turns_without_end": (
        "The template writes no end-of-turn token after {count:,} turn(s), so they do not teach "
        "the model to stop. If the next role's marker is its stop token, end each conversation "
        "with a user message."
    ),
    "samples_spelling_control_tokens": (
        "{count:,} sample(s) contain a control token, which was encoded as plain text. If the "
        "prompts and completions already include their chat markers, pass --parse-special."
    ),
    "turns_past_the_row": (
        "{count:,} later turn(s) of conversations that were kept do not fit a row. {seq_len_advice}"
    ),
    "turns_past_a_fault": (
        "{count:,} later turn(s) of conversations that were kept could not be rendered or masked. "
        "A run without --per-turn lists the reasons."
    ),
    "dropped_listings": (
        "{count:,} listing(s) of functions that were kept do not fit a row, or could not be "
        "masked. {seq_len_advice}"
    ),
    "truncated_samples": (
        "{count:,} sample(s) were cut short. An answer that is cut loses its stop token, so the "
        "model learns less about when to stop. {seq_len_advice}"
    ),
    "unknown_tokens": (
        "{count:,} unknown token(s) stand for characters that the tokenizer lacks. "
        "To keep those characters, use a byte-level tokenizer."
    ),
}


def rejection_advice(counts: RecordCounts, counters: ChatCounters, tokenizer: Tokenizer) -> str:
    """Return a suggestion for the most common reason for rejection, or "" if there is none."""
    return _advice_for_reason(counts.commonest_reason(), counters, tokenizer)


def _advice_for_reason(reason: str, counters: ChatCounters, tokenizer: Tokenizer) -> str:
    """Return a sentence on how to avoid rejections for `reason`, or "" if there is none.

    `reason` is that of a RecordError, such as `reasons.TOO_LONG`. `counters` and `tokenizer` are
    read only for a reason of length, to advise a `--seq-len`.
    """
    if reason in reasons.LENGTH_REASONS:
        return _seq_len_advice(counters, tokenizer, offer_truncation=reason == reasons.TOO_LONG)
    if reason in reasons.TEMPLATE_REASONS:
        return "Pass a --template that can render these, such as another model's name or folder."
    if reason == reasons.UNKNOWN_SHAPE:
        return (
            "Map your fields with --rename YOURS=OURS, or with templates such as --user "
            "'{{ title }}' --assistant '{{ body }}'. For plain text, use `tokenmill pretrain`."
        )
    if reason == reasons.UNEXPECTED_PAIR:
        return "Use `tokenmill preference`, or pass --chosen to train on the chosen answers alone."
    if reason == reasons.NOT_A_PAIR:
        return (
            "Map your fields with --rename YOURS=chosen and --rename YOURS=rejected. "
            "For single answers, use `tokenmill sft`."
        )
    if reason == reasons.NOT_TEXT:
        return "tokenmill builds text alone. Pass --skip-media to leave out just those records."
    return ""


def _seq_len_advice(
    counters: ChatCounters, tokenizer: Tokenizer, *, offer_truncation: bool = False
) -> str:
    """Return the advice to raise `--seq-len` to the length of the longest sample.

    If that is more than the model of `tokenizer` takes, the advice says so.
    """
    longest = counters.tokens_in_longest_sample
    alternative = ", or --overlong truncate to cut them" if offer_truncation else ""
    note = context_limit_note(tokenizer, longest)
    return f"Pass --seq-len {longest} to hold them all{alternative}.{note}"


def warn_of_counters(
    counts: RecordCounts, counters: ChatCounters, tokenizer: Tokenizer, *, before_dedup: bool
) -> None:
    """Warn of records that an option would save, and of each counter that shows a loss of text.

    `counts` has the run's rejections by reason, of which only overlong samples and media get a
    warning. `counters` is about the records that were not rejected, and `before_dedup` says that
    `--dedup` then dropped some of those. Lost reasoning is not reported here.
    """
    if counts.reasons.get(reasons.TOO_LONG):
        advice = _advice_for_reason(reasons.TOO_LONG, counters, tokenizer)
        warn(f"Some samples are too long. {advice}")
    if counts.reasons.get(reasons.NOT_TEXT):
        advice = _advice_for_reason(reasons.NOT_TEXT, counters, tokenizer)
        warn(f"Some records are not text. {advice}")
    seq_len_advice = _seq_len_advice(counters, tokenizer)
    note = " The count includes duplicates that --dedup dropped." if before_dedup else ""
    for name, warning in _COUNTER_WARNINGS.items():
        if count := getattr(counters, name):
            warn(warning.format(count=count, seq_len_advice=seq_len_advice) + note)


def warn_of_template_use(counters: ChatCounters, *, template_given: bool) -> None:
    """Warn if samples differ from the prompts that the trained model is likely to be given.

    Call it only if there is a chat template. `template_given` says whether `--template` named it.
    If so, the warning is of decompilation examples, which are prompted without a template. If not,
    it is of all the completions in `counters`, to which the template was not applied.
    """
    listings = counters.raw_listings + counters.labelled_listings + counters.plain_listings
    if template_given:
        if listings:
            warn(
                f"--template was applied to {listings:,} decompilation example(s), but `tokenmill "
                "decompile run` prompts without a template. For that command, leave out --template."
            )
        return
    if listings:
        warn(
            f"The chat template was not applied to {listings:,} decompilation example(s), since "
            "`tokenmill decompile run` prompts without it. To serve the model through a chat API "
            f"instead, pass --template {OWN_TEMPLATE}."
        )
    if counters.completions > listings:
        warn(
            f"The chat template was not applied to {counters.completions - listings:,} sample(s) "
            "whose prompt and answer are plain texts, which were joined as they are. To train them "
            f"as chats, pass --template {OWN_TEMPLATE}."
        )


def warn_of_fields(fields: FieldReport, rename: Iterable[str], *, paired: bool = False) -> None:
    """Warn of a `--rename` that matched nothing, of unread fields, and of missing instructions.

    `fields` is the whole run's report, and only its unread fields that may matter to training are
    warned of. Instructions are missing if some records have one, and others only an `input`.
    `rename` has the user's names from `--rename`. `paired` leaves out advice that suits only `sft`.
    """
    for name in rename:
        if name.strip().casefold() not in fields.renamed:
            warn(f"--rename {name} matched no field, key or role. Check its spelling.")
    unread = [field for field in fields.unread if field.may_matter]
    for field in unread[:_MOST_FIELD_WARNINGS]:
        advice = _advice_for_field(field, paired)
        silencer = f"--ignore-field {shlex.quote(field.name)}"
        warn(f"Not read: {field}. {advice}; {silencer} silences this.")
    if rest := unread[_MOST_FIELD_WARNINGS:]:
        warn(f"Not read either: {', '.join(repr(field.name) for field in rest)}.")
    _warn_of_missing_instructions(fields)


def _warn_of_missing_instructions(fields: FieldReport) -> None:
    """Warn if some records have an `instruction`, and others have only an `input` as the question.

    `input` and `output` is a shape of its own, so only the whole run can show that a field is
    missing. Records whose `instruction` is there but empty have a warning of their own.
    """
    if not any(shape.startswith(INSTRUCTION_SHAPES) for shape in fields.shapes):
        return
    if any(field.name == EMPTY_INSTRUCTION for field in fields.unread):
        return
    counts = [count for shape, count in fields.shapes.items() if shape.startswith(INPUT_SHAPES)]
    if counts:
        warn(
            f"{sum(counts):,} record(s) have no instruction, though others do, so their input is "
            "the whole question. To leave them out, pass --where 'instruction is defined'."
        )


def _advice_for_field(field: UnreadField, paired: bool) -> str:
    """Return a suggestion for an unread field, judged by its name, without a final full stop.

    Every name gets one. `paired` is True for `preference`, and turns off the suggestions that suit
    only `sft`.
    """
    parent, _, key = field.name.rpartition(".")
    if key.startswith("("):  # a remark, and no field's name
        return "If that is not intended, change the records"
    if parent == "chat_template_kwargs":
        return "The template has no such variable, but another --template may use it"
    if parent == "message":
        if any(word in key for word in ("weight", "loss", "train", "mask")):
            return "A whole assistant turn is either trained or not, by a flag of 1 or 0"
        return f"If it says whether a turn is trained, pass --rename {shlex.quote(f'{key}=loss')}"
    if parent in ("part", "call"):
        return "If the model should see it, move it into the message's text"
    if key.casefold().startswith(("chosen", "rejected")) and not paired:
        return "For pairs, use `tokenmill preference`"
    if key.casefold() == "label" and not paired:
        return "If 0 marks a bad answer, pass --rename label=kto_tag"
    if "system" in key.casefold():
        return (
            "A record has one system message, and a prompt with a completion has none unless "
            "--template is given"
        )
    return "If the model should see it, name it in a --system or --user template"
