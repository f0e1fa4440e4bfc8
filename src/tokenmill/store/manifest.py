"""`manifest.json`: what a dataset holds and how it was made. It is written last."""

import json
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tokenmill.atomic import write_atomically
from tokenmill.checksums import FileInfo
from tokenmill.errors import TokenmillError
from tokenmill.records import EngineReport, RecordCounts
from tokenmill.sources.files import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.plan import Part
from tokenmill.store.tables import shard_files

FORMAT = "tokenmill"
FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
REJECTED_FILE = "rejected.jsonl"
TOKENIZER_FOLDER = "tokenizer"
SPLITS = ("train", "val")


class Job(msgspec.Struct):
    """Everything that decides a run's output. `tokenizer` is a hash of the tokenizer's files."""

    command: str
    options: dict[str, Any]
    tokenizer: str
    inputs: list[InputFile]

    def differences(self, earlier: "Job") -> list[str]:
        if self.command != earlier.command:
            return [f"the command was {earlier.command}"]
        found = []
        for name, value in msgspec.json.decode(msgspec.json.encode(self.options)).items():
            if (before := earlier.options.get(name)) != value:
                shown = "not given" if before is None else json.dumps(before, ensure_ascii=False)
                change = f"was {shown}" if len(shown) < 60 else "has changed"
                found.append(f"--{name.replace('_', '-')} {change}")
        if self.tokenizer != earlier.tokenizer:
            found.append("the tokenizer has changed")
        return found + self._input_differences(earlier)

    def _input_differences(self, earlier: "Job") -> list[str]:
        def same_file(now: InputFile, then: InputFile) -> bool:
            return now.name == then.name or now.location == then.location

        for now, then in zip(self.inputs, earlier.inputs, strict=False):
            if not same_file(now, then):
                return [f"the input had {then.name} where it has {now.name}"]
            if (now.size, now.version) != (then.size, then.version):
                return [f"the input {now.name} has changed"]
        shared = min(len(self.inputs), len(earlier.inputs))
        added = [f"the input {file.name} is new" for file in self.inputs[shared:][:1]]
        return added + [f"the input {file.name} is gone" for file in earlier.inputs[shared:][:1]]


class Origin(msgspec.Struct):
    """A run that tokenized some of the shards."""

    job: Job
    reading: ReadOptions
    tokenizer_name: str


class ShardInfo(msgspec.Struct):
    """A document's line in its file is `lines_before` plus the line in the shard's table."""

    origin: int
    parts: list[Part]
    lines_before: int
    documents: int
    tokens: int
    masked: bool

    def files(self, number: int) -> list[str]:
        return shard_files(number, masked=self.masked)


class SplitInfo(msgspec.Struct):
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    rows: int = 0
    padding: int = 0
    longest_document: int = 0


class SourceShare(msgspec.Struct):
    """One source of a mix. `withheld` counts training documents that validation also had."""

    name: str
    weight: float
    tokens: int
    share: float
    epochs: float
    withheld: int


class Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = FORMAT_VERSION
    job: Job
    seq_len: int
    pack: str
    seed: int
    dtype: str
    vocab_size: int
    pad_id: int
    eos_id: int | None
    tokenizer_name: str
    records: RecordCounts
    engine: EngineReport
    counters: dict[str, int]
    splits: dict[str, SplitInfo] = {}
    sources: list[SourceShare] = []
    origins: list[Origin]
    shards: list[ShardInfo]
    files: dict[str, FileInfo]
    checksum: str = ""

    @property
    def masked(self) -> bool:
        return any(shard.masked for shard in self.shards)


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(
        json.dumps({**fields, "checksum": ""}, sort_keys=True).encode()
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest.checksum = _checksum(json.loads(msgspec.json.encode(manifest)))
    write_atomically(folder / MANIFEST_FILE, msgspec.json.format(msgspec.json.encode(manifest)))


def is_manifest(path: Path) -> bool:
    """Whether tokenmill wrote this file, even if it has been damaged since."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"".join(file.read(64).split()).startswith(b'{"format":"%b"' % FORMAT.encode())


def read_manifest(folder: Path) -> Manifest:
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
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if fields["version"] > FORMAT_VERSION:
            raise TokenmillError(
                f"{path} has format version {fields['version']}, and this tokenmill reads up to "
                f"{FORMAT_VERSION}. Upgrade tokenmill."
            )
        if fields["checksum"] != _checksum(fields):
            raise ValueError("it does not match its checksum")
        return msgspec.convert(fields, Manifest)
    except (ValueError, KeyError, TypeError) as error:
        raise TokenmillError(
            f"{path} is damaged or not tokenmill's ({error}). Build the dataset again."
        ) from None
