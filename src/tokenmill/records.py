"""Records, and the accounts kept of them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
import xxhash

from tokenmill.errors import RecordError

TEXT_FIELDS = ("text", "content")


class Record(msgspec.Struct, gc=False):
    """One record of an input file.

    `line` counts from the start of the record's shard (for Parquet it is the row). A section of a
    huge text has the text just before it as `context`, and `unfinished` if more follows. `raw` is
    the record's own JSON, where it was one line of a file. `file` counts through the input files,
    `size` is the input bytes used up, and `error` is set if the record could not be read.
    """

    fields: dict[str, Any]
    line: int
    size: int = 0
    raw: bytes | None = None
    file: int = 0
    context: str = ""
    unfinished: bool = False
    error: RecordError | None = None

    def find(self, name: str) -> str | None:
        """The record's own spelling of a field's name, which may be in another letter case."""
        if name in self.fields:
            return name
        folded = name.casefold()
        return next((key for key in self.fields if key.strip().casefold() == folded), None)

    def text_field(self, names: Iterable[str] = TEXT_FIELDS) -> str:
        """The first of `names` that the record has, if it holds usable text."""
        found = None
        for name in names:
            if (key := self.find(name)) is not None:
                found = key
                if self.fields[key] is not None:
                    break
        if found is None:
            raise RecordError("no text field", self.describe_fields())
        text = self.fields[found]
        if text is None or text == "":
            raise RecordError("empty text")
        if not isinstance(text, str):
            raise RecordError("text is not a string", f"{found!r} holds {type(text).__name__}")
        return found

    def describe_fields(self) -> str:
        names = [repr(name[:40]) for name in list(self.fields)[:20]]
        return f"fields found: {', '.join(names) or 'none'}"


class Rejection(msgspec.Struct):
    file: str
    line: int
    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {RecordError(self.reason, self.detail)}"


class RecordCounts(msgspec.Struct):
    """`read` is `kept` plus `rejected`, and `reasons` adds up to `rejected`."""

    read: int = 0
    kept: int = 0
    rejected: int = 0
    reasons: dict[str, int] = {}

    def reject(self, reason: str, count: int = 1) -> None:
        """Move records that were counted as kept to the rejected."""
        self.kept -= count
        self.rejected += count
        self.reasons[reason] = self.reasons.get(reason, 0) + count

    @classmethod
    def total(cls, parts: Iterable["RecordCounts"]) -> "RecordCounts":
        read, reasons = 0, Counter[str]()
        for part in parts:
            read += part.read
            reasons.update(part.reasons)
        return cls(read, read - reasons.total(), reasons.total(), dict(sorted(reasons.items())))


class EngineReport(msgspec.Struct):
    """Which engine encoded the text, and how much of it the reference encoded too."""

    name: str
    text_bytes: int = 0
    checked_bytes: int = 0
    fault: str | None = None

    @classmethod
    def total(cls, parts: list["EngineReport"]) -> "EngineReport":
        return cls(
            " and ".join(sorted({part.name for part in parts if part.text_bytes})) or parts[0].name,
            sum(part.text_bytes for part in parts),
            sum(part.checked_bytes for part in parts),
            next((part.fault for part in parts if part.fault), None),
        )

    @property
    def checked_share(self) -> float:
        return min(self.checked_bytes / self.text_bytes, 1.0) if self.text_bytes else 1.0


def content_hash(text: str) -> bytes:
    """The 16 bytes that stand for a document in the validation split and in deduplication."""
    return xxhash.xxh3_128_digest(utf8(text))


def utf8(text: str) -> bytes:
    """JSON can spell half of a surrogate pair, which no tokenizer or file can hold."""
    try:
        if 256 < len(text) < 2**22 and not text.isascii():
            msgspec.msgpack.encode(
                text
            )  # leaves the UTF-8 cached in the string, for the engine too
        return text.encode()
    except UnicodeEncodeError as error:
        raise RecordError("broken Unicode", f"lone surrogate at character {error.start}") from None


def decompile_prompt(asm: str) -> str:
    """LLM4Decompile's prompt."""
    return f"# This is the assembly code:\n{asm.strip()}\n# What is the source code?\n"
