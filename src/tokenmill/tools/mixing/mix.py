"""`tokenmill mix`: blend datasets by their share of tokens.

1. Link every source's shards into the new dataset.
2. With `--exclude` or `--dedup`, take records out of the splits.
3. Join the sources' validation splits. With `--after`, keep the earlier stage's instead.
4. Withhold each training document that is in that validation split.
5. Repeat or sample each source's other documents until it has its share, then shuffle and pack.
   With `--after`, the tokens that have been trained on least come first.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill.build.assignment import SplitAssignment
from tokenmill.build.decontamination.decontaminator import Decontaminator
from tokenmill.build.decontamination.options import (
    DEFAULT_NGRAM,
    Exclude,
    ExcludeFields,
    ExcludeIdentity,
    ExcludeOptions,
)
from tokenmill.build.dedup import drop_duplicates
from tokenmill.build.invocation import records_invocation
from tokenmill.build.options import Packing, RowOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.build.summary import LEAKS, DatasetSummary
from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import read_blocks
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OptionGroup, OutputFolder, TokenCount
from tokenmill.core.quantities import parse_count
from tokenmill.dataset.manifest import REJECTED_FILE, Manifest, StoredCounts
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import Table
from tokenmill.runner.executor import Workers
from tokenmill.tools.derived import DerivedDataset, TakenOrigin
from tokenmill.tools.length_limits import LengthLimits
from tokenmill.tools.mixing.exclusion import drop_contaminated, search_shards
from tokenmill.tools.mixing.matching import next_stage_origins
from tokenmill.tools.mixing.sampling import DocumentPool, write_training
from tokenmill.tools.mixing.shares import (
    Amounts,
    Share,
    read_shares,
    warn_if_one_source_limits_stage,
    warn_if_total_is_missed,
    warn_of_repeats,
    warn_of_shares,
)
from tokenmill.tools.mixing.sources import MixSource, check_tokenizers, place_shards
from tokenmill.tools.mixing.stage import EarlierStage, LoaderState, StageIdentity
from tokenmill.tools.mixing.validation import find_withheld, write_validation


class MixOptions(OptionGroup, frozen=True, kw_only=True):
    """The options that decide which documents a mix has, besides `--exclude`.

    Attributes:
        weights: Each source's weight, or its epochs as a text such as "2.0x".
        tokens: The total number of training tokens, if one was asked for.
        dedup: True to drop duplicates, or else None, which is how released jobs store "no".
    """

    weights: list[float | str]
    tokens: int | None
    dedup: bool | None


@records_invocation
@with_shared_help
def mix(
    datasets: Annotated[Amounts | Sequence[str], Flag("DIR=WEIGHT")],
    output: OutputFolder,
    *,
    tokens: TokenCount = None,
    after: Annotated[str | Path | None, Flag("DIR")] = None,
    state: Annotated[str | Path | LoaderState | None, Flag("FILE")] = None,
    min_tokens: TokenCount = None,
    max_tokens: TokenCount = None,
    seq_len: int | None = None,
    pack: Packing | None = None,
    seed: int = 0,
    dedup: bool = False,
    exclude: Exclude = None,
    exclude_field: ExcludeFields = None,
    exclude_ngram: int = DEFAULT_NGRAM,
    workers: int | None = None,
    overwrite: bool = False,
) -> DatasetSummary:
    """Blend datasets by their share of tokens, or by epochs.

    Each source's documents are repeated or sampled until the source has its share of the tokens.
    The validation split contains every source's validation documents once.

    With `after`, the mix is the next stage of a training run. Each source continues where the
    earlier stages stopped, and repeats no document until it has used them all. The validation split
    stays exactly as it was.

    >>> mix({"web": 0.7, "code": 0.3, "books": "2x"}, "main", tokens="1B")
    >>> mix({"web": 0.4, "maths": 0.6}, "annealing", tokens="100M", after="main")

    Args:
        datasets: Each dataset's folder with its weight, as in web=0.7, or with its number of
            epochs, as in books=2x.
        tokens: The total number of training tokens, such as 400k, 2.5B or 1e9. Sources that are
            given in epochs get their tokens first, and the weighted sources share the rest. By
            default, the weighted sources share as many tokens as they contain in total. With
            --after, they share by default as many as is possible without repeating a document.
        after: The dataset of the previous stage of training. The new mix prefers documents that no
            earlier stage has used.
        state: With --after, a JSON file with the `state_dict()` of your `Loader`. Pass it if the
            previous stage stopped early, so that its unread rows do not count as used.
        max_tokens: Leave out training documents that have more tokens than this.
        seq_len: The number of tokens in each row. Default: that of the previous stage, or else the
            longest among the sources.
        pack: How documents are packed into rows. Default: `none` for preference pairs, `concat` if
            every source uses it, and `best-fit` otherwise. With --after, the default is the
            previous stage's packing, unless that would cut conversations or texts that were
            rearranged for fill-in-the-middle.
        seed: The seed that chooses and shuffles the documents.
        dedup: Drop exact duplicates across the sources. If one copy is in a validation split, that
            copy is kept. Otherwise the first copy is kept.
        workers: The most cores to use, for shuffling and to search for the test sets of `exclude`.
            Default: all of them.
    """
    shares = read_shares(datasets)
    pool = Workers(count=workers)
    limits = LengthLimits.parse(min_tokens, max_tokens)
    exclude_options = ExcludeOptions(
        exclude=exclude, exclude_field=exclude_field, exclude_ngram=exclude_ngram
    )
    mix_options = MixOptions(
        weights=[share.weight or f"{share.epochs}x" for share in shares],
        tokens=None if tokens is None else parse_count("--tokens", tokens),
        dedup=dedup or None,
    )
    if tokens is not None and not any(share.weight for share in shares):
        raise TokenmillError("Every source is given in epochs, so leave out --tokens.")
    if state is not None and after is None:
        raise TokenmillError("--state needs --after, with the dataset that the loader was reading.")
    dataset_output = DatasetOutput(output, overwrite=overwrite)

    sources = [MixSource.open(share.name) for share in shares]
    earlier = None if after is None else EarlierStage(after, state)
    if earlier:
        check_tokenizers([*sources, earlier.source])
        origins = next_stage_origins(earlier.source, sources)
        earlier.warn_of_dropped_filters(dedup=dedup, exclude=exclude is not None)
    else:
        check_tokenizers(sources)
        origins = [origin for source in sources for origin in source.origins()]
    place_shards(sources, origins)
    rows = RowOptions(
        seq_len=_default_seq_len(sources, earlier) if seq_len is None else seq_len,
        pack=pack or _default_packing(sources, earlier),
        seed=seed,
    )
    decontaminator = Decontaminator.from_options(exclude_options, dataset_output.path)

    blend = _Blend(
        output=dataset_output,
        sources=sources,
        shares=shares,
        origins=origins,
        options=mix_options,
        limits=limits,
        earlier=earlier,
        decontaminator=decontaminator,
        workers=pool,
    )
    derived = DerivedDataset(
        command="mix",
        output=dataset_output,
        rows=rows,
        limits=limits,
        sources=[source.train for source in sources],
        origins=origins,
        earlier_stage=earlier.source.train if earlier else None,
        option_groups=[
            mix_options,
            earlier.identity if earlier else StageIdentity(),
            decontaminator.identity if decontaminator else ExcludeIdentity(),
        ],
        other_inputs=[file.location for file in decontaminator.files] if decontaminator else [],
    )
    summary = derived.write(blend.write_splits)
    if decontaminator:  # since a finished run, the test sets' folder may have gained a skipped file
        summary.guesses = sorted({*summary.guesses, *decontaminator.guesses})
    warn_of_shares(summary.sources)
    if summary.stage:
        warn_of_repeats(summary.sources, summary.stage)
        if mix_options.tokens is None:
            warn_if_one_source_limits_stage(summary.sources)
    warn_if_total_is_missed(summary.splits["train"].tokens, mix_options.tokens)
    return summary


def _has_uncut_documents(dataset: Dataset) -> bool:
    return any(shard.is_never_cut for shard in dataset.manifest.shards)


def _default_seq_len(sources: list[MixSource], earlier: EarlierStage | None) -> int:
    """Return the longest of the sources' rows, or for a later stage, the earlier stage's length.

    A later stage gets longer rows if a source's conversations or FIM samples may need them.
    """
    datasets = [source.train for source in sources]
    if earlier:
        datasets = [earlier.source.train, *filter(_has_uncut_documents, datasets)]
    return max(dataset.seq_len for dataset in datasets)


def _default_packing(sources: list[MixSource], earlier: EarlierStage | None) -> str:
    """Return `none` for pairs, `concat` if every source has it, and otherwise `best-fit`.

    A later stage packs like the earlier one, unless that would cut conversations or FIM samples.
    """
    manifests = [source.train.manifest for source in sources]
    if any(manifest.paired for manifest in manifests):
        return "none"
    if earlier:
        pack = earlier.source.train.manifest.pack
        must_not_cut = any(_has_uncut_documents(source.train) for source in sources)
        return "best-fit" if pack == "concat" and must_not_cut else pack
    return "concat" if all(manifest.pack == "concat" for manifest in manifests) else "best-fit"


class _Blend(msgspec.Struct, kw_only=True):
    """One run of `mix`. `shares` are in the order of `sources`, whose shards have been placed."""

    output: DatasetOutput
    sources: list[MixSource]
    shares: list[Share]
    origins: list[TakenOrigin]
    options: MixOptions
    limits: LengthLimits
    earlier: EarlierStage | None
    decontaminator: Decontaminator | None
    workers: Workers

    def write_splits(self, manifest: Manifest) -> None:
        """Choose the mix's training and validation documents, and write both splits' indexes.

        The shards that `manifest` lists must already be staged. Records are first left out as
        `--exclude` and `--dedup` ask. Then each source is sampled or repeated to its share, without
        the documents that validation has too. `manifest` is updated in place.
        """

        def spans_of(source: MixSource, split: str) -> Iterator[Table]:
            return source.spans(split, self.limits, manifest.seq_len)

        documents = StoredDocuments(
            self.output.staged, manifest, self.output.scratch(), cores=self.workers.count
        )
        assignment = SplitAssignment(documents)
        for source in self.sources:
            assignment.add("train", spans_of(source, "train"))
            if not self.earlier:
                assignment.add("val", spans_of(source, "val"))
        if self.decontaminator or self.options.dedup:
            self._leave_out_records(assignment)

        usage = None
        left_out_of_validation = [0] * len(self.sources)
        if self.earlier:
            # It is added only now, so that no filter can change it.
            assignment.add("val", self.earlier.validation_spans())
            write_validation(self.output, assignment, [self.earlier.validation_spans()])
            usage = self.earlier.write_usage(self.output, documents, self.origins)
            manifest.stage = self.earlier.next_stage(documents.scratch)
        else:
            chunks = (spans_of(source, "val") for source in self.sources)
            for index, kept in enumerate(write_validation(self.output, assignment, chunks)):
                offered = self.sources[index].train.manifest.splits["val"].documents
                left_out_of_validation[index] = offered - kept

        is_withheld = find_withheld(assignment)
        manifest.counters.pop(LEAKS, None)  # any that the source had are withheld now
        pools = [
            DocumentPool(source, self.limits, assignment, is_withheld, usage)
            for source in self.sources
        ]
        manifest.sources = write_training(
            self.output, manifest, pools, self.shares, self.options.tokens, self.workers.count
        )
        for source_share, count in zip(manifest.sources, left_out_of_validation, strict=True):
            source_share.left_out += count

    def _leave_out_records(self, assignment: SplitAssignment) -> None:
        """Take records out of both splits of `assignment`, as `--exclude` and then `--dedup` ask.

        They are appended to the staged `rejected.jsonl`, and counted in the manifest. Of
        duplicates, a copy in validation is the one that stays.
        """
        manifest = assignment.documents.manifest
        staged = self.output.staged
        counts = manifest.records.as_counts()
        with self.output.stage(REJECTED_FILE) as rejected_file:
            for block in read_blocks(staged / REJECTED_FILE):
                rejected_file.write(block)
            if decontaminator := self.decontaminator:
                found = search_shards(staged, manifest, self.sources, decontaminator, self.workers)
                overlaps = drop_contaminated(assignment, found, counts, rejected_file.write)
                manifest.test_sets = decontaminator.report([overlaps])
                manifest.guesses = sorted({*manifest.guesses, *decontaminator.guesses})
            if self.options.dedup:
                # The copy in validation stays, as it would without --dedup.
                drop_duplicates(assignment, counts, rejected_file.write, prefer_validation=True)
        manifest.records = StoredCounts.of(counts)
