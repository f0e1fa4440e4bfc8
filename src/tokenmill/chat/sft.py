"""`tokenmill sft`: turn conversations and completions into rows with loss masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from tokenmill.build.decontamination.options import (
    DEFAULT_NGRAM,
    Exclude,
    ExcludeFields,
    ExcludeOptions,
)
from tokenmill.build.invocation import records_invocation
from tokenmill.build.options import BuildOptions, HoldoutOptions, RowOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.summary import DatasetSummary
from tokenmill.chat.building import build_chats
from tokenmill.chat.encoder import ChatOptions
from tokenmill.chat.resolve import chat_eos, field_names, template_sources, template_variables
from tokenmill.chat.samples import TrainOn
from tokenmill.core.errors import require_choice
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder, Template, Where
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.sources.find import Inputs
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import RejectionRules
from tokenmill.tokenizer import EngineChoice, Tokenizer
from tokenmill.tokenizer.core import TokenizerSource


@records_invocation
@with_shared_help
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
    ignore_field: Annotated[Sequence[str] | None, Flag("NAME")] = None,
    system: Template = None,
    user: Template = None,
    assistant: Template = None,
    chosen: bool = False,
    skip_media: bool = False,
    where: Where = None,
    val: float = 0.01,
    val_seed: int = 0,
    group_by: str | None = None,
    seed: int = 0,
    dedup: bool = False,
    exclude: Exclude = None,
    exclude_field: ExcludeFields = None,
    exclude_ngram: int = DEFAULT_NGRAM,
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

    Each chat is rendered with the chat template. By default, only the tokens that the model would
    generate have loss.

    >>> summary = sft("chats.jsonl", "Qwen/Qwen3-8B", "out", seq_len=4096, pack="best-fit")
    >>> summary.splits["train"].trained_tokens

    Args:
        inputs: Files, folders, globs, URLs, or - for standard input. They may be JSON Lines, JSON,
            Parquet, Arrow or CSV, compressed or not.
        pack: `none` puts each conversation in a padded row of its own. `best-fit` packs several
            whole conversations into a row.
        overlong: Whether to reject or truncate a conversation that is longer than a row.
    """
    require_choice("--pack", pack, ("none", "best-fit"))
    dataset_output = DatasetOutput(output, overwrite=overwrite)
    build_options = BuildOptions(
        rows=RowOptions(seq_len=seq_len, pack=pack, seed=seed),
        holdout=HoldoutOptions(val=val, val_seed=val_seed, dedup=dedup),
        exclude=ExcludeOptions(
            exclude=exclude, exclude_field=exclude_field, exclude_ngram=exclude_ngram
        ),
        rules=RejectionRules(strict=strict, max_rejected=max_rejected),
        workers=Workers(count=workers, executor=executor),
    )
    loaded = Tokenizer.load(tokenizer, engine)
    chat_options = ChatOptions(
        template=template_sources(template, loaded),
        template_given=template is not None,
        template_var=template_variables(template_var),
        eos=chat_eos(loaded, eos),
        rename=dict(rename or {}),
        ignore_field=field_names(ignore_field),
        system=system,
        user=user,
        assistant=assistant,
        chosen=chosen,
        train_on=train_on,
        per_turn=per_turn,
        skip_media=skip_media,
        parse_special=parse_special,
        group_by=group_by,
        overlong=overlong,
        seq_len=seq_len,
    )
    return build_chats(
        "sft",
        inputs,
        dataset_output,
        loaded,
        reading=ReadOptions(encoding=encoding, limit=limit, where=where),
        chat_options=chat_options,
        build_options=build_options,
        template=template,
    )
