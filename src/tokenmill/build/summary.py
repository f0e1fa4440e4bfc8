"""The summary that a command returns after writing a dataset, and warnings about its splits."""

import shlex
from pathlib import Path

import msgspec

from tokenmill.core.progress import warn
from tokenmill.core.table import reused_suffix, table
from tokenmill.dataset.field_report import FieldReport
from tokenmill.dataset.manifest import FoundShare, Manifest, SourceShare, SplitInfo, StageInfo
from tokenmill.listings.counters import LISTING_COUNTERS
from tokenmill.sources.accounting import DUPLICATE, RecordCounts
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.tokenizer.fast.report import engine_lines

# The name of the counter of training documents that equal a validation document.
LEAKS = "training_documents_also_in_validation"
# The name of the counter of input files that were taken as the validation split.
VALIDATION_FILES = "files_taken_as_the_validation_split"
# The names of the counters of `--join-by`.
REPOSITORIES = "repositories"
UNGROUPED = "repositories_not_grouped_in_the_input"
LEAKED_FILES = "training_files_also_in_validation"
# The name of the counter of documents that changed their split to prevent a leak.
MOVED = "documents_moved_to_the_split_of_an_equal_one"
# The name of the counter of documents that were dropped from records that are kept.
DUPLICATE_TURNS = "duplicate_turns"
# The encoders make all other counters, before it is known which documents are duplicates.
_COUNTED_AFTER_DEDUP = (
    LEAKS,
    VALIDATION_FILES,
    REPOSITORIES,
    UNGROUPED,
    LEAKED_FILES,
    MOVED,
    DUPLICATE_TURNS,
)

# A few large documents or groups can put this much more of the tokens in validation by chance.
_TOLERATED_EXTRA_VALIDATION = 0.2
# A smaller excess is reported if it is both this share of what was asked for, and this many tokens.
_NOTABLE_EXCESS_SHARE = 0.5
_NOTABLE_EXCESS_TOKENS = 100_000
_MOST_FIELDS_SHOWN = 4

# A heading, and then a row of cells for each entry.
SummaryTable = list[tuple[object, ...]]


class DatasetSummary(msgspec.Struct, kw_only=True):
    """What a dataset holds, and how it was made.

    Attributes:
        output: The dataset's folder.
        command: The command that built it.
        tokenizer: The tokenizer's name.
        seq_len: The number of tokens in each row.
        pack: How documents are packed into rows.
        dtype: The integer type of the stored ids.
        records: How many records were read, kept and rejected, and for which reasons.
        splits: For `train` and `val`, the numbers of documents, tokens, trained tokens and rows.
        engine: The library that encoded the text.
        checked_share: The share of the text's bytes that the tokenizer's own library encoded too.
        engine_fault: Why a fast library was abandoned for the tokenizer's own, if it was.
        counters: The command's own findings, such as unknown tokens. Those about the documents'
            content include the duplicates that `--dedup` dropped.
        sources: For a mix, each source's tokens, share and epochs.
        reused: Whether the dataset was already finished, so that this run did nothing.
        resumed_shards: How many shards an earlier run had already done.
        fields: Which fields of the input records were read, and which were not.
        paired: Whether each document is a preference pair.
        test_sets: What `--exclude` found of each test set.
        guesses: What had to be guessed about the input, such as a CSV delimiter.
        stage: For `mix --after`, this stage's number and the stage that it follows.
        asked_tokens: For a mix, the value of `--tokens`, if it was passed.
    """

    output: str
    command: str
    tokenizer: str
    seq_len: int
    pack: str
    dtype: str
    records: RecordCounts
    splits: dict[str, SplitInfo]
    engine: str
    checked_share: float
    engine_fault: str | None
    counters: dict[str, int]
    sources: list[SourceShare]
    reused: bool = False
    resumed_shards: int = 0
    fields: FieldReport = msgspec.field(default_factory=FieldReport)
    paired: bool = False
    test_sets: list[FoundShare] = []
    guesses: list[Guess] = []
    stage: StageInfo | None = None
    asked_tokens: int | None = None

    def split_table(self) -> SummaryTable:
        """Return a table of each split's size. Its first row has the column names."""
        unit = "pairs" if self.paired else "documents"
        rows: SummaryTable = [("split", unit, "tokens", "trained", "rows", "padding")]
        for name, split in sorted(self.splits.items()):
            padding = f"{split.padding / max(split.tokens + split.padding, 1):.2%}"
            rows.append(
                (name, split.documents, split.tokens, split.trained_tokens, split.rows, padding)
            )
        return rows

    def source_table(self) -> SummaryTable:
        """Return a table of what each source of a mix contributes, under a row of column names."""
        stage_headings = ["total epochs", "repeated", "unused"] if self.stage else []
        rows: SummaryTable = [
            (
                "source",
                "weight",
                "tokens",
                "share",
                "epochs",
                *stage_headings,
                "withheld",
                "left out",
            )
        ]
        for source in self.sources:
            asked = f"{source.asked_epochs:g}x" if source.asked_epochs else f"{source.weight:g}"
            share = f"{source.share:.2%}"
            stage_cells: list[object] = []
            if source.total_epochs is not None:
                total_epochs = format_epochs(source.total_epochs)
                stage_cells = [total_epochs, source.repeated_tokens, source.unused_tokens]
            rows.append(
                (
                    source.name,
                    asked,
                    source.tokens,
                    share,
                    format_epochs(source.epochs),
                    *stage_cells,
                    source.withheld,
                    source.left_out,
                )
            )
        return rows

    def test_set_table(self) -> SummaryTable:
        """Return a table of what was found of each test set, under a row of column names."""
        rows: SummaryTable = [
            ("test set", "items", "found", "share", "records", "unusable", "fields")
        ]
        for each in self.test_sets:
            fields = ", ".join(each.fields[:_MOST_FIELDS_SHOWN])
            if len(each.fields) > _MOST_FIELDS_SHOWN:
                fields += ", …"
            share = f"{each.share:.2%}"
            rows.append(
                (each.name, each.items, each.found, share, each.records, each.unusable, fields)
            )
        return rows

    def has_dropped_duplicates(self) -> bool:
        """Return True if `--dedup` dropped a record, or some turns of one."""
        return bool(self.records.reasons.get(DUPLICATE) or self.counters.get(DUPLICATE_TURNS))

    def findings(self) -> list[str]:
        """Return a phrase such as "unknown tokens: 3" for each of the `counters` that is not 0.

        The counters of preference pairs make one phrase. Those that are reported elsewhere are
        skipped: `chats`, `completions`, and any with a colon in its name. A phrase says so if its
        count includes duplicates that were dropped.
        """
        dedup_note = " (before --dedup)" if self.has_dropped_duplicates() else ""
        counters = dict(self.counters)
        # The line of shapes already says how many there are.
        counters.pop("chats", None)
        counters.pop("completions", None)
        phrases = []
        if pairs := counters.pop("pairs", 0):
            chosen = counters.pop("longer_chosen", 0)
            rejected = counters.pop("longer_rejected", 0)
            phrases.append(
                f"the chosen answer is the longer in {chosen:,} of {pairs:,} pairs "
                f"({chosen / pairs:.1%}), the rejected in {rejected:,}{dedup_note}"
            )
        for name, count in counters.items():
            # A name with a colon is a detail of another counter, and a warning reports it.
            if count and ":" not in name:
                note = "" if name in _COUNTED_AFTER_DEDUP else dedup_note
                phrases.append(f"{name.replace('_', ' ')}: {count:,}{note}")
        return phrases

    def _mix_lines(self) -> list[str]:
        """Return the summary's lines that only a mix has. The list may be empty.

        One names the earlier stage, if there is one. Another gives the number of training tokens,
        if a different total was asked for.
        """
        lines = []
        if stage := self.stage:
            rows = "all" if stage.position is None else f"{stage.position:,} rows"
            line = f"Stage      {stage.number}, after {rows} of {stage.after}"
            if stage.tokens_left is not None:
                line += f", with {stage.tokens_left:,} of its tokens left untrained"
            lines.append(line)
        tokens = self.splits["train"].tokens
        if self.asked_tokens not in (None, tokens):
            lines.append(f"Total      {tokens:,} training tokens, for {self.asked_tokens:,} asked")
        return lines

    def describe(self) -> str:
        """Return the summary as the command prints it."""
        engine = engine_lines(self.engine, self.checked_share, self.engine_fault)
        if self.command == "import":  # which encodes nothing
            engine = []
        lines = [
            f"Dataset    {self.output}{reused_suffix(self.reused)}",
            *self._mix_lines(),
            f"Each row   {self.seq_len:,} tokens, packing {self.pack}, {self.dtype} ids",
            f"Tokenizer  {self.tokenizer}",
            *engine,
            f"Records    {self.records.describe()}",
            *(f"           {finding}" for finding in self.findings()),
            *(f"{heading:<11}{text}" for heading, text in self.fields.lines()),
            *guess_lines(self.guesses),
            "",
            table(self.split_table()),
        ]
        if self.sources:
            lines += ["", table(self.source_table())]
        if self.test_sets:
            lines += ["", table(self.test_set_table())]
        return "\n".join(lines)


def format_epochs(epochs: float) -> str:
    """Format `epochs` with two decimals, or with more if it would otherwise look like exactly 1."""
    decimals = 2
    while epochs != 1 and round(epochs, decimals) == 1:
        decimals += 1
    return f"{epochs:.{decimals}f}"


def summarise(
    folder: str | Path, manifest: Manifest, *, reused: bool = False, resumed_shards: int = 0
) -> DatasetSummary:
    """Return the summary of the dataset in `folder`, from its manifest.

    `reused` says that the dataset was already finished before this run. `resumed_shards` is the
    number of shards that this run took over from an earlier one.
    """
    return DatasetSummary(
        output=str(folder),
        command=manifest.job.command,
        tokenizer=manifest.tokenizer_name,
        seq_len=manifest.seq_len,
        pack=manifest.pack,
        dtype=manifest.dtype,
        records=manifest.records.as_counts(),
        splits=manifest.splits,
        engine=manifest.engine.name,
        checked_share=manifest.engine.checked_share,
        engine_fault=manifest.engine.fault,
        counters=manifest.counters,
        sources=manifest.sources,
        reused=reused,
        resumed_shards=resumed_shards,
        fields=manifest.fields,
        paired=manifest.paired,
        test_sets=manifest.test_sets,
        guesses=manifest.guesses,
        stage=manifest.stage,
        asked_tokens=manifest.job.options.get("tokens"),
    )


def describe_leaks(count: int, *, paired: bool) -> str:
    """Return a clause that says how many training documents, or pairs, validation has too."""
    leak = "have the prompt of one" if paired else "equal one"
    return f"{count:,} training document(s) {leak} in validation"


def warn_of_stored_leaks(folder: str | Path, count: int, *, paired: bool) -> None:
    """Warn that `count` training documents are also in validation, unless `count` is 0.

    The warning gives the command that removes them from the finished dataset in `folder`. `paired`
    says that the documents are preference pairs.
    """
    if count:
        source = shlex.quote(f"{folder}=1x")
        warn(
            f"{describe_leaks(count, paired=paired)}. To withhold them from training, run: "
            f"tokenmill mix {source} -o DIR"
        )


def warn_of_splits(summary: DatasetSummary, val: float, group_by: str | None) -> None:
    """Warn of leaks, of an empty split, and of a validation split far larger than was asked for.

    `val` is the validation share, from 0 to 1, and `group_by` the field that the dataset was built
    with. If whole input files were taken as the validation split, only leaks are warned of.
    """
    leaks = summary.counters.get(LEAKS, 0)
    if VALIDATION_FILES in summary.counters:
        warn_of_stored_leaks(Path(summary.output), leaks, paired=False)
        return
    if "fim_samples" in summary.counters:  # --dedup keeps the equal pieces of different texts
        warn_of_stored_leaks(Path(summary.output), leaks, paired=False)
    elif leaks:
        fix = "--dedup keeps one of each."
        if summary.paired:
            fix = "Without --group-by, the pairs of each prompt stay in one split."
        warn(f"{describe_leaks(leaks, paired=summary.paired)}, since their groups differ. {fix}")
    grouping = ""
    if group_by:
        grouping = f" Records with the same {group_by!r} stay together."
    elif REPOSITORIES in summary.counters:
        grouping = " The files of one repository stay together."
    elif any(summary.counters.get(name) for name in LISTING_COUNTERS):
        grouping = " The functions of one C file stay together, unless you pass --group-by name."

    training = summary.splits["train"]
    validation = summary.splits["val"]
    if val and not validation.documents:
        warn(
            f"Validation came out empty: --val {val:g} chose none of "
            f"{training.documents:,} document(s).{grouping} "
            "Raise --val, or pass --val 0 if you need none."
        )
    if not training.documents:
        warn(
            f"Training came out empty.{grouping} "
            "Lower --val, or divide the input into more documents."
        )
        return
    tokens = validation.tokens + training.tokens
    share = validation.tokens / tokens
    asked_tokens = val * tokens
    notable_excess = max(_NOTABLE_EXCESS_SHARE * asked_tokens, _NOTABLE_EXCESS_TOKENS)
    has_notable_excess = validation.tokens - asked_tokens > notable_excess
    if has_notable_excess or share > 2 * val + _TOLERATED_EXTRA_VALIDATION:
        warn(
            f"Validation has {100 * share:.3g}% of the tokens, for --val {val:g}.{grouping} To "
            "draw a different split, pass another --val-seed."
        )


def warn_of_joining(summary: DatasetSummary, join_by: str, path_field: str) -> None:
    """Warn of ungrouped input, of files without a path, and of files that both splits have.

    The input is ungrouped if a repository's records are not consecutive. `join_by` and `path_field`
    are the fields that named the repositories and the paths.
    """
    counters = summary.counters
    if count := counters.get(UNGROUPED):
        warn(
            f"The input is not grouped by {join_by!r}: the records of {count:,} value(s) are not "
            "consecutive. They were joined all the same, so check that no two repositories have "
            "the same name."
        )
    if count := counters.get("files_without_a_path"):
        warn(
            f"{count:,} record(s) have no {path_field!r}, and were joined with an empty path. "
            "If another field has the path, name it with --path-field."
        )
    if count := counters.get(LEAKED_FILES):
        warn(
            f"{count:,} training file(s) equal one in validation, since their repositories differ. "
            "--dedup keeps one of each."
        )
