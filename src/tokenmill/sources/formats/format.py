"""What an input format provides."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import msgspec

from tokenmill.sources.options import ReadOptions, UnreadableRest
from tokenmill.sources.records import Record
from tokenmill.sources.streams import Stream

# A `Run` of fewer records would save nothing.
SHORTEST_RUN = 64

Records = Generator[Record, None, int]
# Whether a huge text may be cut between these two stretches of it.
CanCut = Callable[[str, str], bool]
# Where a part of a file begins, and whether that is inside a huge document.
PartStart = tuple[int, bool]


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """The records of one file that begin in a range of bytes, or of a table's own units.

    `size` is its share of the file's stored bytes; `inside` says that it begins in a huge document.
    `copy` is a file with just its lines, while a compressed file is being handed out.
    """

    file: int
    size: int
    start: int = 0
    end: int | None = None
    inside: bool = False
    copy: str = ""


def _whole(stream: Stream, step: int, options: ReadOptions) -> Iterable[PartStart]:
    return [(0, False)]


class Format(NamedTuple):
    """An input format.

    `read` yields the records of one part, with lines counted from the part's start, and returns
    how many lines it covered. `starts` divides a large file into parts about `step` bytes apart;
    without it, a file is one part. `magic` matches the start of a file that has no known suffix,
    and of any file if the format is `binary`. `is_lines` says that it may be cut after any line.
    """

    title: str
    suffixes: tuple[str, ...]
    read: Callable[[Stream, Part, ReadOptions, CanCut], Records]
    starts: Callable[[Stream, int, ReadOptions], Iterable[PartStart]] = _whole
    magic: bytes = b"(?!)"
    binary: bool = False
    is_lines: Callable[[Stream], bool] = lambda stream: False


def starts_between(stream: Stream, records: Iterable[Record], step: int) -> Iterator[PartStart]:
    """For a format whose records can be found only by reading them all."""
    yield (last := 0), False
    if stream.file.is_remote:  # that would mean downloading it twice
        return
    position = 0
    for record in records:
        if isinstance(record.error, UnreadableRest):
            break
        position += record.size
        if position - last >= step and not record.error:
            yield (last := position), False
