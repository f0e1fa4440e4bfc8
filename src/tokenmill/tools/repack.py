"""`tokenmill repack`: a new row length, packing or shuffle, without tokenizing again."""

from functools import partial
from pathlib import Path

from tokenmill.build.assignment import SplitAssignment
from tokenmill.build.indexing import SplitIndexer
from tokenmill.build.invocation import records_invocation
from tokenmill.build.leaks import count_leaks
from tokenmill.build.options import Packing, RowOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.build.summary import LEAKS, DatasetSummary, warn_of_stored_leaks
from tokenmill.core.atomic import link_or_copy
from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import DatasetFolder, OptionGroup, OutputFolder, TokenCount
from tokenmill.dataset.manifest import SPLITS, USED_FILE, Manifest
from tokenmill.dataset.reader import Dataset, open_dataset
from tokenmill.tools.compaction import Compaction
from tokenmill.tools.derived import DerivedDataset, origins_of, stage_file
from tokenmill.tools.length_limits import LengthLimits, selected_spans

# The name of the counter of documents that `--min-tokens` and `--max-tokens` left out.
_OUTSIDE_LIMITS = "documents_outside_the_length_limits"


class RepackOptions(OptionGroup, frozen=True, kw_only=True):
    """Whether the new dataset stores only the documents that its rows use."""

    compact: bool


@records_invocation
@with_shared_help
def repack(
    dataset: DatasetFolder,
    output: OutputFolder,
    *,
    seq_len: int | None = None,
    pack: Packing | None = None,
    seed: int | None = None,
    min_tokens: TokenCount = None,
    max_tokens: TokenCount = None,
    compact: bool = False,
    overwrite: bool = False,
) -> DatasetSummary:
    """Give a dataset a new row length, packing or shuffle, without tokenizing again.

    The rows are the same as if the dataset had been built with these options.

    >>> repack("out", "out-8k", seq_len=8192, pack="best-fit")

    Args:
        seq_len: The number of tokens in each row. Default: unchanged.
        pack: How documents are packed into rows. Default: unchanged.
        seed: The seed of the shuffle. Default: unchanged.
        max_tokens: Leave out training documents that have more tokens than this.
        compact: Copy only the documents that the new rows use. By default, the new dataset has hard
            links to all of the source's token files, or copies of them on another file system.
    """
    limits = LengthLimits.parse(min_tokens, max_tokens)
    dataset_output = DatasetOutput(output, overwrite=overwrite)
    source = open_dataset(dataset)
    rows = RowOptions(
        seq_len=source.seq_len if seq_len is None else seq_len,
        pack=pack or source.manifest.pack,
        seed=source.manifest.seed if seed is None else seed,
    )
    derived = DerivedDataset(
        command="repack",
        output=dataset_output,
        rows=rows,
        limits=limits,
        sources=[source],
        origins=origins_of(source),
        option_groups=[RepackOptions(compact=compact)],
        links_shards=not compact,
    )
    summary = derived.write(partial(_write_splits, source, dataset_output, limits, compact))
    warn_of_stored_leaks(Path(output), summary.counters.get(LEAKS, 0), paired=summary.paired)
    return summary


def _write_splits(
    source: Dataset, output: DatasetOutput, limits: LengthLimits, compact: bool, manifest: Manifest
) -> None:
    """Index the documents of `source` that `limits` select, in the layout of the new `manifest`.

    Both splits' indexes are staged in `output`, and with `compact` so are new shards. `manifest` is
    updated in place. Each document stays in its split, so any leaks remain, and are counted in the
    manifest. Raises `TokenmillError` if the limits remove every training document.
    """
    documents = StoredDocuments(source.folder, source.manifest, output.scratch())
    assignment = SplitAssignment(documents)
    outside_limits = 0
    for name in SPLITS:
        split = source.other_split(name)
        indexer = SplitIndexer(output, manifest, name, split.info.documents)
        for spans in selected_spans(split, limits, manifest.seq_len):
            indexer.add(spans, int(documents.trained_tokens(spans).sum()))
            assignment.add(name, [spans])
        if name == "train" and split.info.documents and not indexer.info.documents:
            raise TokenmillError(
                f"{source.folder} has no training document within --min-tokens and --max-tokens. "
                f"Its longest has {split.info.longest_document:,} tokens."
            )
        indexer.write()
        outside_limits += split.info.documents - indexer.info.documents

    for name, count in ((_OUTSIDE_LIMITS, outside_limits), (LEAKS, count_leaks(assignment))):
        manifest.counters.pop(name, None)
        if count:
            manifest.counters[name] = count
    if compact:
        Compaction(source, documents, output, manifest).run()
    elif USED_FILE in source.manifest.files:
        stage_file(source, USED_FILE, output, USED_FILE, link_or_copy)
