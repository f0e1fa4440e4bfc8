"""`tokenmill sft`: conversations and completions to rows with loss masks."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tokenmill.chat.builtin import BUILTIN_TEMPLATES
from tokenmill.chat.encoder import ChatOptions
from tokenmill.chat.notes import advice, warn_of
from tokenmill.chat.samples import TrainOn
from tokenmill.chat.serving import (
    trained_tokenizer,
    turn_end,
    warn_unless_it_stops,
    warn_unless_rendered_alike,
)
from tokenmill.chat.shapes import ShapeReader
from tokenmill.chat.template import ChatTemplate
from tokenmill.core.decoding import read_as_utf8
from tokenmill.core.errors import TokenmillError, require_choice
from tokenmill.core.options import Flag, OutputFolder, select
from tokenmill.dataset.building import DatasetBuild, RowOptions
from tokenmill.dataset.output import DatasetOutput
from tokenmill.dataset.summary import DatasetSummary
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.sources.find import Inputs
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import RejectionRules
from tokenmill.tokenizer import EngineChoice, Tokenizer
from tokenmill.tokenizer.core import TokenizerSource, local_paths
from tokenmill.tokenizer.files import template_text
from tokenmill.tokenizer.served import warn_unless_served


def sft(
    inputs: Inputs,
    tokenizer: TokenizerSource,
    output: OutputFolder,
    *,
    seq_len: int = 2048,
    pack: Literal["none", "best-fit"] = "none",
    overlong: Literal["reject", "truncate"] = "reject",
    template: Annotated[str | Path | None, Flag("FILE")] = None,
    template_var: Annotated[Mapping[str, Any] | None, Flag("KEY=VALUE")] = None,
    train_on: TrainOn = "assistant",
    per_turn: bool = False,
    rename: Annotated[Mapping[str, str] | None, Flag("YOURS=OURS")] = None,
    val: float = 0.01,
    val_seed: int = 0,
    group_by: str | None = None,
    seed: int = 0,
    dedup: bool = False,
    eos: Annotated[str | None, Flag("TOKEN")] = None,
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
    """Turn conversations or completions into fine-tuning rows with loss masks.

    Each is rendered with the chat template, and only what the model would generate is trained.

    >>> summary = sft("chats.jsonl", "Qwen/Qwen3-8B", "out", seq_len=4096, pack="best-fit")
    >>> summary.splits["train"].trained_tokens

    Args:
        inputs: Files, folders, globs or URLs: JSON Lines, JSON, Parquet or CSV, bare or compressed.
        tokenizer: A hub name, perhaps with @REVISION; a folder; or one tokenizer file.
        output: The folder to write.
        seq_len: Tokens in a row, exactly. For a block size of 512 (Nano), give 513.
        pack: `none` pads one conversation a row; `best-fit` packs whole ones.
        overlong: What happens to a conversation that is longer than a row.
        template: A Jinja file, another tokenizer's folder, `alpaca` or `nano`. Default: the
            tokenizer's.
        template_var: Variables for the template, such as enable_thinking=false or date=2026-03-01.
        train_on: Every assistant turn, only the last one, or all tokens.
        per_turn: Make a sample of each assistant turn, which keeps its reasoning.
        rename: Map your name for a field, a message key or a role to the usual one: query=question.
        val: The share of documents held out for validation.
        val_seed: The seed of that choice.
        group_by: Keep records that agree on this field in one split.
        seed: The seed of the shuffle.
        dedup: Drop exact duplicates, keeping the first.
        eos: The token that ends a document. Default: the tokenizer's.
        parse_special: Let text that spells a special token become it.
        encoding: The input's encoding, if not UTF-8 or UTF-16.
        limit: Read only the first so many records.
        strict: Stop at the first bad record.
        max_rejected: Fail when more than 20 records and more than this share are rejected.
        engine: `auto` is the fastest engine that passes its checks; `reference` is the library's
            own.
        workers: Processes. Default: one for each core.
        executor: Where the work runs.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    require_choice("--pack", pack, ("none", "best-fit"))
    require_choice("--overlong", overlong, ("reject", "truncate"))
    out, rows = DatasetOutput(output, overwrite=overwrite), select(RowOptions, locals())
    loaded = Tokenizer.load(tokenizer, engine)
    resolved = {
        "eos": loaded.role_token("eos") if eos is None else loaded.find_token("--eos", eos),
        "template": _template_sources(template, loaded),
        "template_var": msgspec.to_builtins(dict(template_var or {})),
        "rename": dict(rename or {}),
        "seq_len": rows.seq_len,
    }
    options = select(ChatOptions, locals() | resolved)
    # Made here only to report a mistake before any work starts.
    ShapeReader(options.rename)
    for source in options.template.values():
        ChatTemplate(source, options.template_var)
    warn_unless_rendered_alike(loaded, options, warn_unless_served(loaded).chat)
    end = cache(lambda: turn_end(loaded, options))
    summary, notes = DatasetBuild(
        command="sft",
        output=out,
        tokenizer=loaded,
        encoding=options,
        rows=rows,
        reading=ReadOptions(encoding=encoding, limit=limit),
        rules=RejectionRules(strict, max_rejected),
        workers=Workers(workers, executor),
        to_ship=lambda notes, _: trained_tokenizer(loaded, options, end() if notes.chats else None),
        also_reads=local_paths(template) if template else [],
        advise=advice,
    ).run(inputs)
    if notes.chats:
        warn_unless_it_stops(loaded, end())
    warn_of(summary.records, notes, per_turn=per_turn)
    return summary


def _template_sources(template: str | Path | None, tokenizer: Tokenizer) -> dict[str, str]:
    if template is not None and Path(template).expanduser().is_dir():
        if not (borrowed := _template_sources(None, Tokenizer.load(template))):
            raise TokenmillError(f"The tokenizer in {template} has no chat template.")
        return borrowed
    if template is None:
        if builtin := tokenizer.file_kind.builtin_template:
            return {"default": BUILTIN_TEMPLATES[builtin]}
        return {
            name: text
            for name, text in tokenizer.chat_templates.items()
            if name in ("default", "tool_use")
        }
    path = Path(template).expanduser()
    if not path.is_file():
        if str(template) not in BUILTIN_TEMPLATES:
            raise TokenmillError(
                f"There is no template at {template}. Give a Jinja file, a tokenizer's folder, or "
                f"{', '.join(BUILTIN_TEMPLATES)}."
            )
        return {"default": BUILTIN_TEMPLATES[str(template)]}
    return {"default": template_text(read_as_utf8(path), str(template))}
