"""Records, and the accounts kept of them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tokenmill.core.errors import RecordError, TokenmillError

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
    """A record that was not kept, with its place in the input and the reason."""

    file: str
    line: int
    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {RecordError(self.reason, self.detail)}"


class RecordCounts(msgspec.Struct):
    """The account of the records: `read` is `kept` plus `rejected`, which `reasons` adds up to."""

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

    def describe(self) -> str:
        line = f"{self.read:,} read, {self.kept:,} kept, {self.rejected:,} rejected"
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
        return f"{line} ({reasons})" if reasons else line


def content_hash(text: str) -> bytes:
    """The 16 bytes that stand for a document in the validation split and in deduplication."""
    return xxhash.xxh3_128_digest(utf8(text))


def utf8(text: str) -> bytes:
    """The bytes of a text. JSON can spell half of a surrogate pair, which rejects the record."""
    try:
        if 256 < len(text) < 2**22 and not text.isascii():
            # This leaves the UTF-8 cached in the string, for the engine too.
            msgspec.msgpack.encode(text)
        return text.encode()
    except UnicodeEncodeError as error:
        raise RecordError("broken Unicode", f"lone surrogate at character {error.start}") from None


def read_rejections(listing: Path) -> Iterator[Rejection]:
    """The entries of a file that lists rejected records."""
    with listing.open("rb") as lines:
        try:
            yield from map(msgspec.json.Decoder(Rejection).decode, lines)
        except ValueError:
            raise TokenmillError(f"{listing} is damaged. Build it again.") from None
