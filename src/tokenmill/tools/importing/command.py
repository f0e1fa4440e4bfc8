"""`tokenmill import`: the public function, its choice of packing, and its warnings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, ClassVar, Literal, get_args

from tokenmill.build.context_limit import context_limit_note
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
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.build.summary import DatasetSummary
from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder, Where
from tokenmill.core.progress import warn
from tokenmill.dataset.manifest import read_manifest
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.find import Inputs, find_files
from tokenmill.sources.guesses import Guess
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import RejectionRules
from tokenmill.sources.spool import Spool
from tokenmill.sources.versions import with_versions
from tokenmill.text.resolve import stopping_at, with_chosen_bos
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import TokenizerSource
from tokenmill.tools.importing.columns import NO_IDS, OTHER_COLUMNS, OTHER_LABELS, SHIFTED_LABELS
from tokenmill.tools.importing.encoder import IdType, ImportCounters, ImportOptions
from tokenmill.tools.importing.eos_check import warn_of_another_eos
from tokenmill.tools.importing.finding import ImportFinder, validation_files
from tokenmill.tools.importing.layouts import with_layouts
from tokenmill.tools.importing.sample_check import warn_of_foreign_ids

ImportPacking = Literal["auto", "concat", "best-fit", "none"]

_ADVICE_BY_REASON = {
    NO_IDS: "Name the field of the ids with --field. For text, use `tokenmill pretrain`.",
    SHIFTED_LABELS: "The model shifts labels itself. Write each label at its own id's position.",
    OTHER_LABELS: "A dataset stores only whether each id is trained, so a label must be its id or "
    "-100. Correct the labels, or remove that field.",
}


class _ImportRowOptions(RowOptions, frozen=True, kw_only=True):
    """Row options whose packing may be `auto`, since only reading shows whether there are masks."""

    PACKINGS: ClassVar[tuple[str, ...]] = get_args(ImportPacking)


@records_invocation
@with_shared_help
def import_tokens(
    inputs: Inputs,
    tokenizer: TokenizerSource,
    output: OutputFolder,
    *,
    seq_len: int = 2048,
    pack: ImportPacking = "auto",
    val: float = 0.01,
    val_seed: int = 0,
    group_by: str | None = None,
    seed: int = 0,
    dedup: bool = False,
    exclude: Exclude = None,
    exclude_field: ExcludeFields = None,
    exclude_ngram: int = DEFAULT_NGRAM,
    dtype: IdType | None = None,
    bos: Annotated[str | None, Flag("TOKEN|none")] = None,
    eos: Annotated[str | None, Flag("TOKEN")] = None,
    field: Annotated[str, Flag("PATH")] = "input_ids",
    where: Where = None,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> DatasetSummary:
    """Make a dataset from token ids that another tool wrote, without changing the ids.

    An id outside the vocabulary is an error. Ids that seem to come from another tokenizer cause a
    warning. Running it again with the same arguments resumes an interrupted run, and does nothing
    after a finished one.

    >>> summary = import_tokens("corpus_text_document", "openai-community/gpt2", "out")
    >>> summary.splits["train"].tokens

    Args:
        inputs: Files, folders, globs or URLs. They may be Megatron's .bin and .idx files or their
            common prefix, the .bin files of nanoGPT or llm.c, OLMo's .npy, datatrove's .ds, or
            records with an input_ids field.
        tokenizer: The tokenizer that made the ids: a hub name, a folder, or one tokenizer file.
        pack: How documents are packed into rows. `auto` is `best-fit` if the input has loss masks,
            and `concat` otherwise.
        val: The share of documents held out for validation. It is not used if the input has both
            training and validation files, which keep their splits.
        dedup: Drop documents that have the same tokens as an earlier one.
        dtype: The type of the ids in files that do not record it. Default: uint16 if the vocabulary
            fits, else uint32.
        bos: The token that starts each document, if any. Files without a document index are then
            divided before this token, instead of after the EOS.
        eos: The token that ends each document. Default: the tokenizer's EOS.
        field: The field that contains a record's ids. It may be a dotted path.
    """
    dataset_output = DatasetOutput(output, overwrite=overwrite)
    build_options = BuildOptions(
        rows=_ImportRowOptions(seq_len=seq_len, pack=pack, seed=seed),
        holdout=HoldoutOptions(val=val, val_seed=val_seed, dedup=dedup),
        exclude=ExcludeOptions(
            exclude=exclude, exclude_field=exclude_field, exclude_ngram=exclude_ngram
        ),
        rules=RejectionRules(strict=strict, max_rejected=max_rejected),
        workers=Workers(count=workers, executor=executor),
    )
    loaded = with_chosen_bos(Tokenizer.load(tokenizer, "reference"), bos)
    options = ImportOptions(
        dtype=dtype,
        bos=bos,
        eos=loaded.role_token("eos") if eos is None else loaded.find_token("--eos", eos),
        field=field,
        group_by=group_by,
    )
    columns = (field, *OTHER_COLUMNS, *([group_by] if group_by else []))
    build = DatasetBuild(
        command="import",
        output=dataset_output,
        tokenizer=loaded,
        reading=ReadOptions(encoding=encoding, columns=columns, limit=limit, where=where),
        encoder_options=options,
        options=build_options,
        tokenizer_to_store=lambda _, eos_id: _tokenizer_to_store(loaded, options.eos, eos_id),
        advise=_advise,
        find_inputs=partial(_input_files, options, loaded),
        validation_files=validation_files,
        settle_rows=partial(_settle_packing, tokenizer=loaded),
    )
    summary, counters = build.run(inputs)
    manifest = read_manifest(dataset_output.path)
    warn_of_foreign_ids(dataset_output.path, manifest, loaded)
    warn_of_another_eos(dataset_output.path, manifest, loaded, counters.documents_without_eos)
    _warn_of_missing_delimiters(counters)
    return summary


@contextmanager
def _input_files(
    options: ImportOptions,
    tokenizer: Tokenizer,
    inputs: Inputs,
    output: DatasetOutput,
    reading: ReadOptions,
    guesses: set[Guess],
) -> Iterator[list[InputFile]]:
    """Give a `with` block the files to import, each with its `version` set.

    A version is a checksum or another value that changes when the file does. A binary file of ids
    is a `TokenFile`, which includes its index and mask. `options` and `tokenizer` give the type of
    its ids and its delimiter, where the file does not.

    A folder or glob never gives files from the folder of `output`. Input from a pipe is copied to a
    temporary file that lasts for the block, and a `reading.limit` ends that copy early. Guesses
    made in finding the files are added to `guesses`. Raises `TokenmillError` if a file is missing
    or damaged.
    """
    with Spool(output.spool_folder(), reading) as spool:
        finder = ImportFinder(output.path, guesses)
        found = find_files(inputs, output.path, spool, guesses=guesses, expand=finder)
        versioned = with_versions(found, preview=reading.limit is not None)
        yield with_layouts(versioned, options, tokenizer)


def _tokenizer_to_store(tokenizer: Tokenizer, eos: str | None, eos_id: int | None) -> Tokenizer:
    if eos is None or eos_id is None:
        return tokenizer
    return stopping_at(tokenizer, eos, eos_id)


def _advise(counts: RecordCounts, counters: ImportCounters) -> str:
    """Return the fix for the commonest reason for rejecting records, or "" for the usual one."""
    return _ADVICE_BY_REASON.get(counts.commonest_reason(), "")


def _settle_packing(documents: StoredDocuments, tokenizer: Tokenizer) -> None:
    """Decide the packing in the documents' manifest, and check that masked documents fit a row.

    `auto` becomes `best-fit` if there are loss masks, and otherwise `concat`. With loss masks,
    `concat` marks the shards as `may_be_cut`. Any other packing raises `TokenmillError` if a masked
    document is longer than a row, since a cut would part an answer from its prompt.
    """
    manifest = documents.manifest
    if manifest.pack == "auto":
        manifest.pack = "best-fit" if manifest.masked else "concat"
    if not manifest.masked:
        return
    if manifest.pack == "concat":
        for shard in manifest.shards:
            shard.may_be_cut = True
        return
    chunks = (chunk for chunk in documents.entries() if manifest.shards[chunk.shard].masked)
    longest = max(int(chunk.table["length"].max()) for chunk in chunks)
    if longest > manifest.seq_len:
        raise TokenmillError(
            f"The input has a loss mask, and a document of {longest:,} tokens, which does not fit "
            f"a row. Use --seq-len {longest} or more, or --pack concat to cut documents anywhere."
            + context_limit_note(tokenizer, longest)
        )


def _warn_of_missing_delimiters(counters: ImportCounters) -> None:
    """Warn of files without an index in which the delimiter is absent, or very rare."""
    advice = "If another token divides the documents, name it with --eos or --bos."
    if count := counters.files_without_a_delimiter:
        warn(f"{count:,} file(s) have no delimiter, so each is a single document. {advice}")
    if count := counters.cuts_in_huge_documents:
        warn(f"Documents of millions of tokens were cut in {count:,} place(s). {advice}")
