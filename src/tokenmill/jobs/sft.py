"""`tokenmill sft`: conversations and completions to rows with loss masks."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenmill.errors import TokenmillError, require_choice
from tokenmill.jobs.building import RowOptions, build_dataset
from tokenmill.jobs.sft_encoder import LONGEST, NOTHING_TO_TRAIN, TOO_LONG, SftEncoder
from tokenmill.jobs.summary import DatasetSummary
from tokenmill.prepare.chat.builtin import BUILTIN_TEMPLATES
from tokenmill.prepare.chat.samples import SampleOptions, TrainOn
from tokenmill.prepare.chat.shapes import ShapeReader
from tokenmill.prepare.chat.template import ChatTemplate
from tokenmill.progress import warn
from tokenmill.run.executor import ExecutorChoice
from tokenmill.sources.files import Inputs
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import DUPLICATE, RejectionRules
from tokenmill.tokenizer import EngineChoice, Tokenizer

_WARNINGS = {
    "dropped_reasoning_turns": (
        "The template dropped the reasoning of {count:,} turn(s), "
        "{dropped_reasoning_characters:,} characters in all. {reasoning_fix}"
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


def sft(
    inputs: Inputs,
    tokenizer: str | Path | Tokenizer,
    output: str | Path,
    *,
    seq_len: int = 2048,
    pack: Literal["none", "best-fit"] = "none",
    overlong: Literal["reject", "truncate"] = "reject",
    template: str | Path | None = None,
    template_var: Mapping[str, Any] | None = None,
    train_on: TrainOn = "assistant",
    per_turn: bool = False,
    rename: Mapping[str, str] | None = None,
    val: float = 0.01,
    val_seed: int = 0,
    group_by: str | None = None,
    seed: int = 0,
    dedup: bool = False,
    eos: str | None = None,
    parse_special: bool = False,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    engine: EngineChoice = "auto",
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> DatasetSummary:
    """Render conversations, mask all but what the model generates, and lay them out in rows.

    >>> summary = sft("chats.jsonl", "Qwen/Qwen3-8B", "out", seq_len=4096, pack="best-fit")
    >>> summary.splits["train"].trained_tokens
    """
    require_choice("--pack", pack, ("none", "best-fit"))
    require_choice("--overlong", overlong, ("reject", "truncate"))
    rows = RowOptions(seq_len, pack, seed, val, val_seed, dedup)
    rules = RejectionRules(strict, max_rejected)
    loaded = Tokenizer.load(tokenizer, engine)
    if eos is not None and loaded.token_to_id(eos) is None:
        raise TokenmillError(f"--eos {eos!r} is not a token of {loaded.name}.")
    variables, renames = dict(template_var or {}), dict(rename or {})
    sampling = SampleOptions(
        _template_sources(template, loaded), variables, train_on, per_turn, parse_special, eos
    )
    # Made here only to report a mistake before any work starts.
    ShapeReader(renames)
    for source in sampling.template.values():
        ChatTemplate(source, variables)
    options = {"rename": renames, "group_by": group_by, "overlong": overlong}
    summary = build_dataset(
        "sft",
        SftEncoder,
        msgspec.to_builtins(sampling) | options,
        inputs,
        loaded,
        output,
        rows=rows,
        reading=ReadOptions(encoding=encoding, limit=limit),
        rules=rules,
        workers=workers,
        executor=executor,
        overwrite=overwrite,
        advise=_advice,
    )
    _warn_of(summary, per_turn=per_turn)
    return summary


def _template_sources(template: str | Path | None, tokenizer: Tokenizer) -> dict[str, str]:
    if template is not None and Path(template).expanduser().is_dir():
        if not (borrowed := _template_sources(None, Tokenizer.load(template))):
            raise TokenmillError(f"The tokenizer in {template} has no chat template.")
        return borrowed
    if template is None:
        own = BUILTIN_TEMPLATES["nano"] if tokenizer.kind == "nano" else tokenizer.chat_template
        if isinstance(own, dict):
            return {name: own[name] for name in ("default", "tool_use") if name in own}
        return {"default": own} if own else {}
    path = Path(template).expanduser()
    if not path.is_file():
        if str(template) not in BUILTIN_TEMPLATES:
            raise TokenmillError(
                f"There is no template at {template}. Give a Jinja file, a tokenizer's folder, or "
                f"{', '.join(BUILTIN_TEMPLATES)}."
            )
        return {"default": BUILTIN_TEMPLATES[str(template)]}
    content = path.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        source = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise TokenmillError(
            f"The template {template} is not UTF-8 text. Save it as that."
        ) from None
    return {"default": source.replace("\r\n", "\n")}


def _advice(reasons: dict[str, int], counters: dict[str, int]) -> str:
    commonest = max(sorted(reasons.keys() - {DUPLICATE}), key=reasons.__getitem__, default="")
    if commonest in (TOO_LONG, NOTHING_TO_TRAIN):
        cutting = ", or --overlong truncate to cut them" if commonest == TOO_LONG else ""
        return f"Pass --seq-len {counters[LONGEST]} to hold them all{cutting}."
    if commonest.startswith(("the template", "mask not")):
        return "Pass a --template that can render these, such as the folder of another tokenizer."
    if commonest == "unknown shape":
        return "Map your fields with --rename YOURS=OURS. For plain text, use `tokenmill pretrain`."
    return ""


def _warn_of(summary: DatasetSummary, *, per_turn: bool) -> None:
    counters = summary.counters
    if summary.records.reasons.get(TOO_LONG):
        warn(f"Some conversations are too long. {_advice({TOO_LONG: 1}, counters)}")
    fix = (
        "It shows none even in a last turn; see whether a --template-var turns thinking on."
        if per_turn
        else "--per-turn makes a sample of each turn, with its reasoning."
    )
    for name, message in _WARNINGS.items():
        if count := counters.get(name):
            warn(message.format(count=count, reasoning_fix=fix, **counters))
