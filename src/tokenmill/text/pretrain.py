"""`tokenmill pretrain`: turn raw text into shuffled, packed rows."""

from collections.abc import Sequence
from typing import Annotated, Literal

from tokenmill.build.decontamination.options import (
    DEFAULT_NGRAM,
    Exclude,
    ExcludeFields,
    ExcludeOptions,
)
from tokenmill.build.invocation import records_invocation
from tokenmill.build.options import BuildOptions, HoldoutOptions, RowOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.pipeline import DatasetBuild
from tokenmill.build.summary import DatasetSummary, warn_of_joining
from tokenmill.core.errors import require_choice
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder, Separator, Template, Where
from tokenmill.core.progress import warn
from tokenmill.dataset.manifest import read_manifest
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.sources.find import Inputs
from tokenmill.sources.formats.stored import is_plain_text
from tokenmill.sources.records import PIECE_FIELDS
from tokenmill.sources.rules import RejectionRules
from tokenmill.text.code.encoder import DEFAULT_PATH_FIELD
from tokenmill.text.code.resolve import code_options
from tokenmill.text.encoder import TextOptions
from tokenmill.text.fields import TextExtractor
from tokenmill.text.resolve import (
    choose_eos,
    field_paths,
    load_for_text,
    reading_for_text,
    stopping_at,
)
from tokenmill.text.warnings import warn_of_texts, warn_of_undivided_text
from tokenmill.tokenizer import EngineChoice
from tokenmill.tokenizer.core import TokenizerSource


@records_invocation
@with_shared_help
def pretrain(
    inputs: Inputs,
    tokenizer: TokenizerSource,
    output: OutputFolder,
    *,
    seq_len: int = 2048,
    pack: Literal["concat", "best-fit"] = "concat",
    val: float = 0.01,
    val_seed: int = 0,
    group_by: str | None = None,
    seed: int = 0,
    dedup: bool = False,
    exclude: Exclude = None,
    exclude_field: ExcludeFields = None,
    exclude_ngram: int = DEFAULT_NGRAM,
    bos: Annotated[str | None, Flag("TOKEN|none")] = None,
    eos: Annotated[str | None, Flag("TOKEN")] = None,
    parse_special: bool = False,
    join_by: Annotated[str | None, Flag("FIELD")] = None,
    path_field: Annotated[str | None, Flag("FIELD")] = None,
    fim: Annotated[float, Flag("RATE")] = 0.0,
    fim_spm: Annotated[float, Flag("SHARE")] = 0.0,
    fim_tokens: Annotated[str | Sequence[str] | None, Flag("PREFIX,SUFFIX,MIDDLE")] = None,
    field: Annotated[str | Sequence[str] | None, Flag("PATH")] = None,
    text: Template = None,
    where: Where = None,
    separator: Separator = None,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    engine: EngineChoice = "auto",
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> DatasetSummary:
    """Tokenize, shuffle and pack text into pretraining rows.

    Running it again with the same arguments resumes an interrupted run, and does nothing after a
    finished one. With `overwrite`, it tokenizes again only what your changes affect.

    >>> summary = pretrain("corpus/*.jsonl.zst", "openai-community/gpt2", "out", seq_len=1024)
    >>> summary.splits["train"].tokens

    Args:
        pack: How documents are packed into rows. `concat` cuts a document wherever a row ends.
            `best-fit` cuts only documents that are longer than a row, but may cut those into many
            small pieces to fill other rows. --fim always uses it.
        seed: The seed of the shuffle, and of the random choices of --join-by and --fim.
        join_by: Join the records that have the same value of this field into one document, such as
            the files of one repository. The files are in random order, and each is preceded by its
            path.
        path_field: With --join-by, the field that contains a file's path. Default: path.
        fim: The share of texts to rearrange for fill-in-the-middle (FIM), from 0 to 1. A text that
            is longer than a row is first divided into parts that fit, and each part counts
            separately.
        fim_spm: The share of the rearranged texts that put the suffix before the prefix (SPM
            order).
        fim_tokens: The three FIM marker tokens, as text or ids. Default: the tokenizer's own.
        field: The field that contains the text. It may be a dotted path. The texts of several
            fields are joined by an empty line. Default: text or content.
    """
    require_choice("--pack", pack, ("concat", "best-fit"))
    if fim:
        pack = "best-fit"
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
    loaded = load_for_text(tokenizer, engine, bos)
    text_options = TextOptions(
        field=field_paths(field),
        text=text,
        group_by=group_by,
        eos=choose_eos(loaded, eos),
        parse_special=parse_special,
    )
    for_code = code_options(
        loaded,
        text_options,
        build_options.rows,
        fim=fim,
        fim_spm=fim_spm,
        fim_tokens=fim_tokens,
        join_by=join_by,
        path_field=path_field,
    )
    other_fields = [group_by] if group_by else list(PIECE_FIELDS)
    if for_code:
        other_fields += for_code.joining_fields
    reading = reading_for_text(
        loaded,
        TextExtractor(text_options.field, text),
        other_fields=other_fields,
        separator=separator,
        encoding=encoding,
        limit=limit,
        where=where,
    )
    build = DatasetBuild(
        command="pretrain",
        output=dataset_output,
        tokenizer=loaded,
        reading=reading,
        encoder_options=for_code or text_options,
        options=build_options,
        tokenizer_to_store=lambda _, eos_id: stopping_at(loaded, text_options.eos, eos_id or 0),
        fim_markers=for_code.fim_marker_ids(loaded) if for_code else (),
        joins_repositories=bool(join_by),
    )
    summary, _ = build.run(inputs)
    manifest = read_manifest(dataset_output.path)
    warn_of_texts(
        summary.counters,
        text_options.eos,
        has_plain_text=any(is_plain_text(file, manifest.guesses) for file in manifest.job.inputs),
        can_parse_special=not for_code,
    )
    warn_of_undivided_text(dataset_output.path, manifest)
    if join_by:
        warn_of_joining(summary, join_by, path_field or DEFAULT_PATH_FIELD)
    longest = max(split.longest_document for split in summary.splits.values())
    if pack == "best-fit" and not join_by and longest == seq_len + 1:
        warn(
            "Some documents are one token too long for a row once the EOS is added. To leave "
            "room for it, run `tokenmill split` with --reserve 1."
        )
    return summary
