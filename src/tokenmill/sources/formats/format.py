"""What an input format provides, and the parts into which it divides a file."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import msgspec

from tokenmill.sources.limits import UnrecoverableRecordError
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.records import Record
from tokenmill.sources.streams import InputStream

# Yields the records of one part, and returns the number of lines or rows that the part covered.
# A faulty record is yielded too, with its `error` set.
RecordGenerator = Generator[Record, None, int]
# Given the text before and after a position, says whether a huge text may be cut there.
CanCut = Callable[[str, str], bool]

_MATCHES_NOTHING = b"(?!)"


def cut_anywhere(before: str, after: str) -> bool:
    """Allow every cut. This is the `CanCut` of a reader that has no tokenizer to ask."""
    return True


class PartStart(NamedTuple):
    """Where a part of a file begins.

    Attributes:
        position: The part's `start`.
        inside_document: Whether that lies inside a huge plain text.
    """

    position: int
    inside_document: bool = False


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """The records of one file that begin in a range. By default, that is the whole file.

    The range counts uncompressed bytes after any byte-order mark. For Parquet it counts rows, and
    for Arrow's file format it counts batches.

    Attributes:
        file: The index of the file among the input files.
        size: The part's share of the file's stored bytes, for estimates and progress.
        start: The start of the range.
        end: The end of the range, exclusive, or None for the end of the file.
        inside: Whether `start` lies inside a huge plain text.
        copy: The path of a temporary file with just its lines, while a compressed file is being
            shared among workers.
    """

    file: int
    size: int
    start: int = 0
    end: int | None = None
    inside: bool = False
    copy: str = ""


def _one_part(stream: InputStream, part_bytes: int, options: ReadOptions) -> Iterable[PartStart]:
    """Leave a file undivided. This is the default of `Format.part_starts`."""
    return [PartStart(0)]


class Format(NamedTuple):
    """An input format.

    Attributes:
        title: Its name in messages.
        suffixes: The suffixes of its files, in lower case and with the dot.
        read: Yields the records of one part, whose lines count from 1 at the part's start.
        part_starts: Divides a large, seekable file into parts of about the given number of bytes.
            The first part starts at 0.
        magic: A regular expression for the start of its files. It is tried on a file without a
            known suffix, and on every file if the format is `binary`.
        binary: Whether its bytes must not be decoded as text.
        is_line_delimited: Says whether the open file may be divided after any line.
    """

    title: str
    suffixes: tuple[str, ...]
    read: Callable[[InputStream, Part, ReadOptions, CanCut], RecordGenerator]
    part_starts: Callable[[InputStream, int, ReadOptions], Iterable[PartStart]] = _one_part
    magic: bytes = _MATCHES_NOTHING
    binary: bool = False
    is_line_delimited: Callable[[InputStream], bool] = lambda stream: False


def part_starts_by_scanning(
    stream: InputStream, records: Iterable[Record], part_bytes: int
) -> Iterator[PartStart]:
    """Yield byte positions at which to divide a file among workers, starting with 0.

    They lie between two records, about every `part_bytes` bytes. This serves formats whose records
    can be found only by reading them all. `records` are those of the whole `stream`, and each one's
    `size` must count all bytes since the end of the one before. A remote file gives only 0.
    """
    yield PartStart(0)
    if stream.file.is_remote:  # scanning would mean downloading it twice
        return
    last_start = 0
    position = 0
    for record in records:
        if isinstance(record.error, UnrecoverableRecordError):
            break
        position += record.size
        if position - last_start >= part_bytes and not record.error:
            last_start = position
            yield PartStart(position)
