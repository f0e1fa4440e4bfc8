"""What `asm build` keeps on disk: finished parts while it runs, and a receipt afterwards."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import filelock
import msgspec
import xxhash

from tokenmill.atomic import PARTIAL_SUFFIX, atomic_file, write_atomically
from tokenmill.errors import TokenmillError

Stored = TypeVar("Stored")

_FAILURES_SHOWN = 20


class Failure(msgspec.Struct):
    source_file: str
    reason: str
    detail: str


class BuildSummary(msgspec.Struct):
    """`files` is `compiled` plus `failed`. `failures` has the first few; `failures_file`, all."""

    output: str
    files: int
    compiled: int
    failed: int
    without_functions: int
    records: int
    records_with_c: int
    instructions: int
    failures: list[Failure]
    failures_file: str | None
    files_resumed: int


class Part(msgspec.Struct):
    records: bytes
    counts: dict[str, int]
    failures: list[Failure]


class _Receipt(msgspec.Struct):
    output_hash: str
    summary: BuildSummary


class BuildState:
    """The hidden folder beside the output: the plan, the finished parts, and at last a receipt."""

    def __init__(self, output: Path, plan: dict[str, Any]) -> None:
        self._output, self._plan = output, plan
        self._failures = output.with_name(f"{output.stem}.failed.jsonl")
        self._folder = output.resolve().with_name(f".{output.name}.build")
        self._plan_file, self._receipt = self._folder / "plan.json", self._folder / "receipt.json"
        # In each part's name, so that a worker left from another run cannot slip one in.
        self._plan_hash = xxhash.xxh3_64_hexdigest(msgspec.json.encode(plan))

    def part(self, first_file: int) -> Path:
        return self._folder / f"{self._plan_hash}-{first_file}.part"

    def lock(self) -> AbstractContextManager[object]:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self._folder / "lock").acquire(timeout=0)
        except filelock.Timeout:
            raise TokenmillError(
                f"Another run is writing {self._output}. Wait for it, or choose another file."
            ) from None

    def prepare(self, overwrite: bool) -> BuildSummary | None:
        """Return the summary if the work is done; else make the folder ready for this plan."""
        earlier = _read(self._plan_file, dict[str, Any])
        receipt = _read(self._receipt, _Receipt) if earlier == self._plan else None
        if receipt and self._output.exists() and receipt.output_hash == _file_hash(self._output):
            self._remove_parts()
            return receipt.summary
        changed = [key for key in self._plan if earlier and earlier.get(key) != self._plan[key]]
        in_the_way = [self._output] + ([] if earlier else [self._failures])
        taken = next((path for path in in_the_way if path.exists()), None)
        if changed and not overwrite and (taken or any(self._folder.glob("*.part"))):
            raise TokenmillError(
                f"Since {self._output} was started, these have changed: {', '.join(changed)}. "
                "Choose another file, or pass --overwrite."
            )
        if taken and not overwrite:
            raise TokenmillError(f"{taken} exists. Choose another file, or pass --overwrite.")
        if earlier != self._plan:
            self._receipt.unlink(missing_ok=True)
            self._remove_parts()
            write_atomically(self._plan_file, msgspec.json.encode(self._plan))
        return None

    def finish(self, parts: Sequence[Path], files: int, resumed: int) -> BuildSummary:
        counts, failures, digest = Counter[str](), [], xxhash.xxh3_128()
        for stale in self._output.parent.iterdir():
            if stale.name.startswith(f".{self._output.name}.") and stale.suffix == PARTIAL_SUFFIX:
                stale.unlink()
        with atomic_file(self._output) as file:
            for path in parts:
                if (part := _read(path, Part)) is None:
                    path.unlink(missing_ok=True)
                    raise TokenmillError(
                        f"{path} is damaged or missing. Run the same command again to redo it. "
                        "With Ray, every node must see this folder."
                    )
                file.write(part.records)
                digest.update(part.records)
                counts.update(part.counts)
                failures += part.failures
            if failures:
                write_atomically(self._failures, msgspec.json.Encoder().encode_lines(failures))
            else:
                self._failures.unlink(missing_ok=True)
            if not counts["records"]:
                self._remove_parts()
                raise TokenmillError(self._why_empty(failures, files))
            summary = BuildSummary(
                output=str(self._output),
                files=files,
                compiled=files - len(failures),
                failed=len(failures),
                failures=failures[:_FAILURES_SHOWN],
                failures_file=str(self._failures) if failures else None,
                files_resumed=resumed,
                **counts,
            )
            write_atomically(
                self._receipt, msgspec.json.encode(_Receipt(digest.hexdigest(), summary))
            )
        self._remove_parts()
        return summary

    def _why_empty(self, failures: Sequence[Failure], files: int) -> str:
        if not failures:
            return "None of the C files defines a function, so there is nothing to write."
        first = failures[0]
        return (
            f"{len(failures):,} of {files:,} files failed, and no function was found. The first: "
            f"{first.source_file} {first.reason} ({first.detail}). All are in {self._failures}. "
            "Pass include folders and definitions with --cflags, or more time with --timeout."
        )

    def _remove_parts(self) -> None:
        for path in self._folder.iterdir():
            if path.suffix in (".part", PARTIAL_SUFFIX):
                path.unlink(missing_ok=True)


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    """What the file holds, or None if it is missing or damaged."""
    decode = msgspec.json.decode if path.suffix == ".json" else msgspec.msgpack.decode
    try:
        return decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _file_hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
