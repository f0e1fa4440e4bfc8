"""`manifest.json`: what a dataset holds and how it was made.

The structs here, and those that they contain, are part of the format. A new field needs a default,
and any other change needs a new format version. `tests/datasets/test_manifest.py` lists every
stored key, so that a change to a struct of another package cannot move the format unnoticed.
"""

from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tokenmill.core.atomic import write_atomically
from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import FileInfo
from tokenmill.dataset.checksum import manifest_checksum
from tokenmill.dataset.field_report import FieldReport
from tokenmill.dataset.tables import shard_file, shard_suffixes
from tokenmill.listings.counters import FUNC0_COUNTER, LISTING_COUNTERS
from tokenmill.runner.job import Job, JobInput
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.formats.format import Part
from tokenmill.sources.guesses import Guess
from tokenmill.sources.options import ReadOptions
from tokenmill.tokenizer.fast.report import EngineReport

FORMAT = "tokenmill"
# Only preference datasets have the latest version, so that earlier releases open all others.
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
REJECTED_FILE = "rejected.jsonl"
TOKENIZER_FOLDER = "tokenizer"
SPLITS = ("train", "val")
# In a later stage of a run: the spans that the earlier stages used, with how often in `copy`.
USED_FILE = "used.spans"


class StoredReading(msgspec.Struct, frozen=True):
    """The `ReadOptions` of a build, as plain values.

    `ReadOptions` checks its encoding and compiles its condition, which opening a dataset must
    neither wait for nor depend on.
    """

    text_field: str
    separator: str | None
    encoding: str | None
    columns: tuple[str, ...] | None
    limit: int | None
    huge_document: int
    where: str | None = None

    @classmethod
    def of(cls, reading: ReadOptions) -> "StoredReading":
        return msgspec.convert(reading, cls, from_attributes=True)

    def as_options(self) -> ReadOptions:
        return msgspec.convert(self, ReadOptions, from_attributes=True)


class StoredCounts(msgspec.Struct):
    """The `RecordCounts` of a build, as format version 1 defined them.

    Here `rejected` counts every line of `rejected.jsonl`, including the records that were left out
    without a fault.
    """

    read: int
    kept: int
    rejected: int
    reasons: dict[str, int]

    @classmethod
    def of(cls, counts: RecordCounts) -> "StoredCounts":
        return cls(counts.read, counts.kept, counts.read - counts.kept, counts.reasons)

    def as_counts(self) -> RecordCounts:
        return RecordCounts.of(self.read, self.reasons)


class SourceName(msgspec.Struct, frozen=True):
    """A dataset that was given to `mix`: its `name` as typed, and its resolved `location`."""

    name: str
    location: str


class Origin(msgspec.Struct):
    """The build that tokenized some of a dataset's shards. A mix has one for each source.

    Attributes:
        job: Its command, options and input files.
        reading: How those files were read.
        tokenizer_name: The tokenizer as the user named it.
        test_sets: The files that were given to `--exclude`.
        source: In a mix, the source that these shards came from. Earlier releases did not store it.
    """

    job: Job
    reading: StoredReading
    tokenizer_name: str
    test_sets: list[JobInput] = []
    source: SourceName | None = None


class ShardInfo(msgspec.Struct):
    """One shard of a dataset.

    Attributes:
        origin: An index into the manifest's `origins`.
        parts: The ranges of the input files that it was made from. A joined shard has none.
        lines_before: What to add to a document's `line` to get its line in the input file.
        documents: How many documents it stores, including any that are in neither split.
        tokens: How many tokens those have.
        masked: Whether it has a loss mask.
        paired: Whether its documents are preference pairs.
        compacted: Whether `repack --compact` has removed the documents that no row used.
        hashed: Whether it has a table of token hashes. Those of earlier releases have none.
        side_tables: The suffixes of the `SIDE_TABLES` that it has.
        fim_markers: If it was built with `--fim`, the ids of the prefix, suffix and middle markers,
            and of any token that ends the middle. None of its documents may then be cut.
        may_be_cut: Whether rows may cut its documents despite a loss mask, which is so after
            `import --pack concat`.
    """

    origin: int
    parts: list[Part]
    lines_before: int
    documents: int
    tokens: int
    masked: bool
    paired: bool = False
    hashed: bool = False
    compacted: bool = False
    side_tables: list[str] = []
    fim_markers: list[int] = []
    may_be_cut: bool = False

    @property
    def joined(self) -> bool:
        """Whether its documents were joined from several records, by `--join-by`."""
        return "files" in self.side_tables

    @property
    def is_never_cut(self) -> bool:
        """Whether each of its documents must fit one row: conversations, pairs and FIM samples."""
        return (self.masked and not self.may_be_cut) or bool(self.fim_markers)

    def files(self, number: int) -> list[str]:
        """Return the paths of this shard's files, if it is shard `number` of a dataset."""
        suffixes = shard_suffixes(masked=self.masked, paired=self.paired, hashed=self.hashed)
        return [shard_file(number, suffix) for suffix in (*suffixes, *self.side_tables)]


class SplitInfo(msgspec.Struct):
    """The size of the training or validation split. The last two fields are in tokens."""

    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    rows: int = 0
    padding: int = 0
    longest_document: int = 0


class SourceShare(msgspec.Struct):
    """What one source contributes to the training split of a mix.

    Attributes:
        name: The source's folder, as it was given.
        weight: The weight that was asked for, or 0 if it was given in epochs.
        tokens: The tokens that it contributes.
        share: Those as a share of all training tokens.
        epochs: Those as a multiple of the tokens that it has.
        withheld: Its training documents that were not used, because validation has them too.
        left_out: Its documents that `--dedup`, `--exclude` and the limits on length removed.
        asked_epochs: The epochs that were asked for, if it was given in epochs.
        total_epochs: With `--after`, its epochs in this stage and all earlier ones together.
        repeated_tokens: With `--after`, how many of its `tokens` go into a further epoch.
        unused_tokens: With `--after`, how many tokens it has left that no stage has used.
    """

    name: str
    weight: float
    tokens: int
    share: float
    epochs: float
    withheld: int
    left_out: int = 0
    asked_epochs: float | None = None
    total_epochs: float | None = None
    repeated_tokens: int | None = None
    unused_tokens: int | None = None


class StageInfo(msgspec.Struct):
    """Where a dataset that `mix --after` wrote stands in its training run.

    Attributes:
        number: Which stage it is. The first stage, which has no `StageInfo`, is number 1.
        after: The earlier stage's folder, as it was given.
        position: How many of that stage's rows had been given out, or None for exactly all.
        most_tokens_without_repeats: The largest `--tokens` at which no source with a weight is
            repeated. None if no source has a weight, or if one of those has no unused tokens.
        tokens_left: The tokens in the earlier stage's rows that had not been given out. None if
            `position` is None.
    """

    number: int
    after: str
    position: int | None
    most_tokens_without_repeats: int | None = None
    tokens_left: int | None = None


class FoundShare(msgspec.Struct):
    """What decontamination found of one test set.

    Attributes:
        name: The test set's file.
        items: How many test items it has.
        found: How many of them occur in the input.
        share: `found` as a share of `items`.
        records: How many records were left out because of it.
        unusable: How many items had no text that could be searched for.
        fields: The test set's fields from which the texts came.
    """

    name: str
    items: int
    found: int
    share: float
    records: int
    unusable: int
    fields: list[str]


class Invocation(msgspec.Struct):
    """The command line that builds a dataset, whether it was typed or called from Python.

    Attributes:
        words: The words after the command's name, without the output and the number of workers.
        directory: The folder in which it ran, if a path in `words` is relative.
        listed: The inputs in `words` that stand for other files, such as folders and globs.
        files: The local files that its options name, such as the tokenizer's and a template.
        unrepeatable: If no command line can build it, a phrase that says why. The rest is empty.
    """

    words: list[str] = []
    directory: str = ""
    listed: list[str] = []
    files: dict[str, FileInfo] = {}
    unrepeatable: str = ""


class Manifest(msgspec.Struct, kw_only=True):
    """The content of `manifest.json`.

    `job` is the command that wrote this dataset, and `origins` are the builds that tokenized its
    shards; they differ after `mix` or `repack`. `files` has every other file's size and checksum.
    `receipts` let a rebuild reuse shards. They are not part of the format, and may be ignored.
    `loader_fingerprints` has, for each split of a compacted dataset, what `loader_fingerprint` gave
    for the same rows before they were compacted. `hybrid_model` says that the tokenizer came from a
    model whose recurrent or convolutional layers mix the documents of a packed row.
    """

    format: str = FORMAT
    version: int = 1
    job: Job
    seq_len: int
    pack: str
    seed: int
    dtype: str
    vocab_size: int
    pad_id: int
    eos_id: int | None
    tokenizer_name: str
    hybrid_model: bool = False
    records: StoredCounts
    engine: EngineReport
    counters: dict[str, int]
    fields: FieldReport = msgspec.field(default_factory=FieldReport)
    guesses: list[Guess] = []
    splits: dict[str, SplitInfo] = {}
    sources: list[SourceShare] = []
    stage: StageInfo | None = None
    loader_fingerprints: dict[str, str] = {}
    test_sets: list[FoundShare] = []
    invocation: Invocation | None = None
    origins: list[Origin]
    shards: list[ShardInfo]
    files: dict[str, FileInfo]
    receipts: list[Any] = []
    checksum: str = ""

    @property
    def masked(self) -> bool:
        """Whether any document has a loss mask."""
        return any(shard.masked for shard in self.shards)

    @property
    def paired(self) -> bool:
        """Whether each document is a chosen and a rejected answer, each after the prompt."""
        return any(shard.paired for shard in self.shards)

    @property
    def has_fim(self) -> bool:
        """Whether any document may be a fill-in-the-middle sample."""
        return any(shard.fim_markers for shard in self.shards)

    @property
    def listing(self) -> str | None:
        """The commoner form of its assembly listings, "raw" or "labelled"; None if it has none."""
        raw, labelled, plain = (self.counters.get(name, 0) for name in LISTING_COUNTERS)
        if labelled > raw:
            return "labelled"
        return "raw" if raw or plain else None

    @property
    def func0(self) -> bool:
        """Whether most of its assembly listings call their function `func0`."""
        listings = sum(self.counters.get(name, 0) for name in LISTING_COUNTERS)
        return self.counters.get(FUNC0_COUNTER, 0) > listings / 2

    @property
    def row_tokens(self) -> int:
        """The most tokens that the spans of one row may hold: `seq_len` for each side of a pair."""
        return 2 * self.seq_len if self.paired else self.seq_len

    def loader_fingerprint(self, split: str) -> str:
        """Return the hash by which a loader's state knows the rows of `split`.

        It covers the rows alone, so a dataset that was moved, rebuilt or compacted still resumes.
        """
        if split in self.loader_fingerprints:
            return self.loader_fingerprints[split]
        endings = (f"{split}.spans", f"{split}.rows", ".ids", ".mask")
        checksums = [
            info.checksum for name, info in sorted(self.files.items()) if name.endswith(endings)
        ]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode([self.seq_len, checksums]))

    def origin_sources(self) -> list[SourceName | None]:
        """Return, for each of the `origins`, the dataset given to `mix` that it came from.

        Each item is None if this dataset is not a mix. An earlier release did not record which
        source had which origins if one was itself a mix. Each origin is then named after its first
        input file. A source's `location` is "" where it is not known.
        """
        if not self.sources or all(origin.source for origin in self.origins):
            return [origin.source for origin in self.origins]
        if len(self.sources) != len(self.origins):
            return [SourceName(origin.job.inputs[0].name, "") for origin in self.origins]
        locations = [""] * len(self.sources)
        if self.job.command == "mix":
            locations = [each.location for each in self.job.inputs]
        return [
            SourceName(source.name, location)
            for source, location in zip(self.sources, locations, strict=True)
        ]

    def tokenizer_folder(self, job: Job) -> str:
        """Return the subfolder with the tokenizer that `job`, one of the origins' jobs, used."""
        if job.tokenizer == self.job.tokenizer:
            return TOKENIZER_FOLDER
        return f"{TOKENIZER_FOLDER}-{job.tokenizer}"


class _ManifestHeader(msgspec.Struct):
    """The fields that are checked before the rest of a manifest is parsed."""

    format: str
    version: int
    checksum: str = ""


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Set the manifest's `version` and `checksum`, and write it atomically into `folder`."""
    manifest.version = FORMAT_VERSION if manifest.paired else 1
    manifest.checksum = manifest_checksum(msgspec.json.encode(manifest))
    write_atomically(folder / MANIFEST_FILE, msgspec.json.format(msgspec.json.encode(manifest)))


def is_manifest(path: Path) -> bool:
    """Return True if the file at `path` starts as tokenmill's manifests do.

    The rest is not checked, so a damaged manifest can give True. A missing file gives False.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start_without_spaces = b"".join(file.read(64).split())
    return start_without_spaces.startswith(b'{"format":"%b"' % FORMAT.encode())


def read_manifest(folder: Path) -> Manifest:
    """Read and check the manifest of the dataset in `folder`.

    Raises `TokenmillError` if there is none, if it is damaged, or if its format is too new.
    """
    path = folder / MANIFEST_FILE
    if folder.is_file():
        raise TokenmillError(
            f"{folder} is a file, not a dataset. Make one with `tokenmill pretrain` or `sft`."
        )
    if not path.is_file():
        raise TokenmillError(
            f"{folder} is not a finished tokenmill dataset: it has no {MANIFEST_FILE}. "
            "Check the path, or run the command that builds it again."
        )
    return parse_manifest(path.read_bytes(), str(path))


def parse_manifest(stored: bytes, path: str) -> Manifest:
    """Check and return the manifest whose file has the bytes `stored`. Messages call it `path`.

    Raises `TokenmillError` if it is damaged, if its format is too new, or if it lists a file
    outside the dataset's folder.
    """
    try:
        header = msgspec.json.decode(stored, type=_ManifestHeader)
        if header.format != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if header.version > FORMAT_VERSION:
            raise TokenmillError(
                f"{path} has format version {header.version}, and this tokenmill reads up to "
                f"{FORMAT_VERSION}. Upgrade tokenmill."
            )
        if header.checksum != manifest_checksum(stored):
            raise ValueError("it does not match its checksum")
        manifest = msgspec.json.decode(stored, type=Manifest)
        # Anyone can write a manifest, and the names in it become paths that are read and written.
        if not all(map(_is_inner_path, manifest.files)):
            raise ValueError("it lists a file outside its folder")
        return manifest
    except (ValueError, RecursionError) as error:
        raise TokenmillError(
            f"{path} is damaged or not tokenmill's ({error}). Build the dataset again."
        ) from None


def _is_inner_path(name: str) -> bool:
    """Return True if `name` is a plain relative path, of a file other than the manifest."""
    has_plain_steps = {"", ".", ".."}.isdisjoint(name.split("/"))
    return has_plain_steps and "\0" not in name and name != MANIFEST_FILE
