"""The account of a run's records: how many were kept, and why each of the others was not.

A record that is not kept is either *rejected*, because it has a fault, or *left out*, because the
user or the data asks for that. Its reason decides which.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from tokenmill.core.errors import RecordError, TokenmillError

# The suffixes of the binary files of ids that `import` reads. They have documents, but no lines.
TOKEN_SUFFIXES = (".bin", ".ds", ".npy")

# The reasons for which a record is left out. Any other reason is a fault.
DUPLICATE = "duplicate"
FILTERED = "not selected by --where"
EXCLUDED = "in a test set"
LABELLED_BAD = "labelled bad"
NO_TURN_FLAGGED = "every turn is flagged as not to train"
EQUAL_ANSWERS = "equal answers"
NO_C = "assembly without its C"
EMPTY_DOCUMENT = "empty document"
HAS_MEDIA = "has an image, audio, a video or a file"
LEFT_OUT = frozenset(
    (
        DUPLICATE,
        FILTERED,
        EXCLUDED,
        LABELLED_BAD,
        NO_TURN_FLAGGED,
        EQUAL_ANSWERS,
        NO_C,
        EMPTY_DOCUMENT,
        HAS_MEDIA,
    )
)
# So are the files of a source tree that hold no text.
BINARY_FILE = "binary file"
NOT_UTF8 = "file not in UTF-8"
EMPTY_FILE = "empty file"
UNREADABLE_FILE = "unreadable file or folder"
SYMBOLIC_LINK = "symbolic link"
NAME_NOT_UTF8 = "name not in UTF-8"
NOT_CHECKED_OUT = "not checked out"
LFS_POINTER = "Git LFS pointer"
LEFT_OUT |= {
    BINARY_FILE,
    NOT_UTF8,
    EMPTY_FILE,
    UNREADABLE_FILE,
    SYMBOLIC_LINK,
    NAME_NOT_UTF8,
    NOT_CHECKED_OUT,
    LFS_POINTER,
}


def record_place(file: str, line: int) -> str:
    """Return a record's place for a message: `a.jsonl, line 7`, or `a.bin, document 7`."""
    unit = "document" if file.lower().endswith(TOKEN_SUFFIXES) else "line"
    return f"{file}, {unit} {line}"


class Rejection(msgspec.Struct):
    """A record that was not kept, with its place in the input and the reason.

    Attributes:
        file: The name of the input file.
        line: The line on which the record starts, or its row in a table, counted from 1.
        reason: A short fixed phrase, by which summaries count.
        detail: What is wrong with this particular record.
        left_out: True if the record has no fault, and the user or the data asked to go without it.
            Otherwise it is unset, which is false and is not stored.
    """

    file: str
    line: int
    reason: str
    detail: str = ""
    left_out: bool | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        """Set `left_out` if the reason is not a fault."""
        if self.reason in LEFT_OUT:
            self.left_out = True

    def __str__(self) -> str:
        return f"{record_place(self.file, self.line)}: {RecordError(self.reason, self.detail)}"


class RecordCounts(msgspec.Struct):
    """How many records were read, and what became of them: `read = kept + rejected + left_out`.

    Attributes:
        read: All records of the input.
        kept: Records that reached the output.
        rejected: Records that have a fault.
        reasons: The number of records for each reason. They add up to `rejected + left_out`.
        left_out: Records without a fault that the user or the data asked to go without.
    """

    read: int = 0
    kept: int = 0
    rejected: int = 0
    reasons: dict[str, int] = {}
    left_out: int = 0

    def reject(self, reason: str, count: int = 1) -> None:
        """Count `count` records, which were counted as kept so far, as dropped for `reason`.

        They become `left_out` if the reason is a deliberate one in `LEFT_OUT`, such as a duplicate.
        Otherwise they become `rejected`, which counts towards `--max-rejected`.
        """
        self.kept -= count
        if reason in LEFT_OUT:
            self.left_out += count
        else:
            self.rejected += count
        self.reasons[reason] = self.reasons.get(reason, 0) + count

    @classmethod
    def of(cls, read: int, reasons: Mapping[str, int]) -> "RecordCounts":
        """Return the counts for `read` records, all kept except those that `reasons` counts."""
        counts = cls(read=read, kept=read)
        for reason, count in reasons.items():
            counts.reject(reason, count)
        return counts

    @classmethod
    def total(cls, parts: Iterable["RecordCounts"]) -> "RecordCounts":
        """Return the sum of several counts, with the reasons in alphabetical order."""
        read = 0
        reasons = Counter[str]()
        for part in parts:
            read += part.read
            reasons.update(part.reasons)
        return cls.of(read, dict(sorted(reasons.items())))

    def by_reason(self, *, left_out: bool = False) -> dict[str, int]:
        """Count the rejected records by reason. With `left_out`, count those left out instead."""
        return {
            reason: count
            for reason, count in self.reasons.items()
            if (reason in LEFT_OUT) == left_out
        }

    def commonest_reason(self) -> str:
        """Return the reason for which the most records were rejected, or "" if none was.

        Records that were left out do not count. A tie goes to the first in alphabetical order.
        """
        return max(sorted(self.by_reason()), key=lambda reason: self.reasons[reason], default="")

    def tally(self, *, left_out: bool = False) -> str:
        """Return `by_reason` as a phrase, such as `3 empty text, 1 malformed JSON`."""
        counts = self.by_reason(left_out=left_out)
        return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())

    def describe(self) -> str:
        """Return a line for a summary, such as `9 read, 8 kept, 1 rejected (1 empty text)`."""
        line = f"{self.read:,} read, {self.kept:,} kept, {self.rejected:,} rejected"
        if self.rejected:
            line += f" ({self.tally()})"
        if self.left_out:
            line += f", {self.left_out:,} left out ({self.tally(left_out=True)})"
        return line


def read_rejections(rejected_file: Path) -> Iterator[Rejection]:
    """Yield the entries of a file such as `rejected.jsonl`. Damage raises a TokenmillError."""
    decoder = msgspec.json.Decoder(Rejection)
    with rejected_file.open("rb") as lines:
        try:
            yield from map(decoder.decode, lines)
        except ValueError:
            raise TokenmillError(f"{rejected_file} is damaged. Build it again.") from None
