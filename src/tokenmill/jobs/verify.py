"""`tokenmill verify`: check a dataset's files and, if asked, its every id."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.jobs.building import Encoder, WriteShard
from tokenmill.jobs.deriving import tokenizer_folder
from tokenmill.jobs.pretrain import TextEncoder
from tokenmill.jobs.sft_encoder import SftEncoder
from tokenmill.progress import progress
from tokenmill.run.shards import ShardOutput, process_shards
from tokenmill.run.workspace import Workspace
from tokenmill.sources.files import InputFile, current_version
from tokenmill.sources.reader import ShardReader
from tokenmill.store.manifest import REJECTED_FILE, Manifest, read_manifest
from tokenmill.store.mapping import map_table
from tokenmill.store.tables import DOCUMENT, ROW_END, SPAN, read_chunks, shard_file
from tokenmill.tokenizer import Tokenizer

_ENCODERS: dict[str, type[Encoder]] = {"pretrain": TextEncoder, "sft": SftEncoder}
_MOST_NAMED = 10


class Verified(msgspec.Struct):
    """`retokenized` counts the documents whose ids the reference engine gave again."""

    dataset: str
    files: int
    bytes: int
    documents: int
    tokens: int
    retokenized: int


def verify(
    dataset: str | Path, *, retokenize: bool = False, workers: int | None = None
) -> Verified:
    """Raise TokenmillError, naming the file, if the dataset is not as it was written.

    `retokenize` reads the input again, and compares every document with the reference's ids.
    """
    folder = Path(dataset)
    manifest = read_manifest(folder)
    size = sum(info.size for info in manifest.files.values())
    damages: list[str] = []
    with progress("Checking", size) as advance:
        for name, info in manifest.files.items():
            damages += filter(None, [info.damage(folder / name)])
            advance(info.size)
    if damages := damages or _miscounts(folder, manifest):
        more = f", and {len(damages) - _MOST_NAMED} more" if len(damages) > _MOST_NAMED else ""
        raise TokenmillError(
            f"The dataset is damaged: {'; '.join(damages[:_MOST_NAMED])}{more}. "
            "Copy or build it again."
        )
    documents = sum(shard.documents for shard in manifest.shards)
    if retokenize:
        for origin in range(len(manifest.origins)):
            _retokenize(folder, manifest, origin, workers)
    tokens = sum(shard.tokens for shard in manifest.shards)
    return Verified(
        str(folder), len(manifest.files), size, documents, tokens, documents * retokenize
    )


def _miscounts(folder: Path, manifest: Manifest) -> list[str]:
    """Count the tables' contents afresh, and name those that the manifest has otherwise."""
    with (folder / REJECTED_FILE).open("rb") as lines:
        agrees = {REJECTED_FILE: sum(1 for _ in lines) == manifest.records.rejected}
    for split, info in manifest.splits.items():
        for name in (f"{split}.order", f"{split}.spans"):
            chunks = read_chunks(folder / name, SPAN)
            agrees[name] = sum(int(spans["length"].sum()) for spans in chunks) == info.tokens
        rows, fits = 0, True
        with (folder / f"{split}.spans").open("rb") as spans:
            first = 0
            for ends in read_chunks(folder / f"{split}.rows", ROW_END, 1024):
                lengths = np.fromfile(spans, SPAN, int(ends[-1]) - first)["length"]
                fill = np.diff(lengths.cumsum(dtype=np.int64)[ends - first - 1], prepend=0)
                rows, first = rows + len(ends), int(ends[-1])
                fits &= bool(fill.max() <= manifest.seq_len)
        agrees[f"{split}.rows"] = fits and rows == info.rows
    return [f"{folder / name} disagrees with the manifest" for name, ok in agrees.items() if not ok]


class _WriteAndCompare(msgspec.Struct):
    """Writes each shard again, and keeps it only if it differs from the stored one."""

    write: WriteShard
    checksums: list[list[str]]

    def __call__(
        self, tokenizer: Tokenizer, reader: ShardReader, number: int, folder: Path
    ) -> ShardOutput:
        files = self.write(tokenizer, reader, number, folder).files
        if sorted(info.checksum for info in files.values()) == self.checksums[number]:
            for name in files:
                (folder / name).unlink()
        return ShardOutput({}, {})


def _retokenize(folder: Path, manifest: Manifest, origin: int, workers: int | None) -> None:
    job, reading = manifest.origins[origin].job, manifest.origins[origin].reading
    tokenizer = Tokenizer.load(folder / tokenizer_folder(manifest, job), "reference")
    numbers = [number for number, shard in enumerate(manifest.shards) if shard.origin == origin]
    checksums = [
        sorted(manifest.files[name].checksum for name in manifest.shards[number].files(number))
        for number in numbers
    ]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        process_shards(
            _WriteAndCompare(WriteShard(_ENCODERS[job.command], job.options), checksums),
            tokenizer,
            [_find_again(file) for file in job.inputs],
            reading,
            Workspace(scratch),
            scratch,
            label="Tokenizing again",
            parse_special=job.options.get("parse_special", False),
            workers=workers,
            shards=[manifest.shards[number].parts for number in numbers],
        )
        for again, number in enumerate(numbers):
            if (scratch / shard_file(again, "ids")).exists():
                raise TokenmillError(
                    f"{folder / shard_file(number, 'ids')} does not have the reference's ids"
                    f"{_first_difference(folder, manifest, number, scratch, again)}. "
                    "Build the dataset again with --engine reference --overwrite."
                )


def _find_again(file: InputFile) -> InputFile:
    """Where it was, or under the name that was typed, in case its folder has moved."""
    for location in (file.location, file.name):
        moved = msgspec.structs.replace(file, location=location)
        if current_version(moved) == file.version:
            return moved
    raise TokenmillError(
        f"--retokenize needs the input as it was, and {file.name} is missing or has changed."
    )


def _first_difference(
    folder: Path, manifest: Manifest, number: int, scratch: Path, again: int
) -> str:
    stored = map_table(folder / shard_file(number, "ids"), manifest.dtype)
    fresh = map_table(scratch / shard_file(again, "ids"), manifest.dtype)
    shard = manifest.shards[number]
    for entry in map_table(folder / shard_file(number, "docs"), DOCUMENT):
        tokens = slice(int(entry["start"]), int(entry["start"] + entry["length"]))
        if not np.array_equal(stored[tokens], fresh[tokens]):
            name = manifest.origins[shard.origin].job.inputs[entry["file"]].name
            return f" for {name}, line {shard.lines_before + entry['line']}"
    return ""
