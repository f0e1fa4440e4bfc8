"""The account of the records' fields: which were used, and which were not."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tokenmill.sources.records import Record

# Some records have ids for keys.
_MOST_UNREAD = 200
_OTHERS = "(other fields)"
_LONGEST_NAME = 80
_MOST_SHOWN = 12


class UnreadField(msgspec.Struct):
    """A key that changed no sample. `file` and `line` give one of the `records` that have it.

    `may_matter` says that it holds text or a flag, and is not an id, a date or a source.
    """

    name: str
    records: int
    file: str
    line: int
    may_matter: bool

    def __str__(self) -> str:
        return f"{self.name!r} in {self.records:,} record(s), such as {self.file}, line {self.line}"


class FieldReport(msgspec.Struct):
    """How many records had each of the `shapes`, and each field that was `used`.

    Keys inside a record are named as in `message.weight`. `renamed` has the names that `--rename`
    found.
    """

    shapes: dict[str, int] = {}
    used: dict[str, int] = {}
    unread: list[UnreadField] = []
    renamed: list[str] = []

    def lines(self) -> list[tuple[str, str]]:
        """Headings with their text, for a summary."""
        lines = []
        if self.shapes:
            lines.append(("Shape", "; ".join(f"{name} ({n:,})" for name, n in self.shapes.items())))
        if self.used:
            lines.append(("Fields", ", ".join(map(repr, self.used))))
        unread = sorted(self.unread, key=lambda field: not field.may_matter)
        lines += [("" if n else "Unread", str(each)) for n, each in enumerate(unread[:_MOST_SHOWN])]
        if rest := unread[_MOST_SHOWN:]:
            lines.append(("", "also " + ", ".join(repr(field.name) for field in rest)))
        return lines


class _Sighting(msgspec.Struct):
    records: int
    file: int
    line: int
    may_matter: bool


class FieldTally(msgspec.Struct):
    """One shard's part of the report. Files count from `first_file`, and lines from its start."""

    first_file: int = 0
    shapes: dict[str, int] = {}
    used: dict[str, int] = {}
    unread: dict[str, _Sighting] = {}
    renamed: dict[str, int] = {}

    def add(
        self,
        record: Record,
        shape: str | None,
        used: Iterable[str],
        unread: Mapping[str, bool],
        count: int = 1,
    ) -> None:
        """`record` is the first of `count` alike. `unread` says of each key if it may matter."""
        if shape:
            self.shapes[shape] = self.shapes.get(shape, 0) + count
        for name in used:
            self.used[name] = self.used.get(name, 0) + count
        for name, may_matter in unread.items():
            sighting = _Sighting(count, record.file - self.first_file, record.line, may_matter)
            _merge(self.unread, name, sighting)

    def count_as_used(self, names: Iterable[str]) -> None:
        """For the fields that options name, which no encoder has looked at."""
        folded = [f"{name.casefold()}." for name in names]
        for name in list(self.unread):
            if any(path.startswith(f"{name.strip().casefold()}.") for path in folded):
                self.used[name] = self.used.get(name, 0) + self.unread.pop(name).records


def _merge(unread: dict[str, _Sighting], name: str, new: _Sighting) -> None:
    if name not in unread:
        name = name[:_LONGEST_NAME].encode("utf-8", "backslashreplace").decode()
        if name not in unread and len(unread) >= _MOST_UNREAD:
            name = _OTHERS
    if (old := unread.setdefault(name, new)) is not new:
        old.records += new.records
        if new.may_matter and not old.may_matter:
            old.file, old.line, old.may_matter = new.file, new.line, True


def report_fields(
    tallies: Iterable[tuple[FieldTally, int, int]], file_name: Callable[[int], str]
) -> FieldReport:
    """Add up the shards' tallies, each given with its first file and the lines before it."""
    shapes, used, renamed = Counter[str](), Counter[str](), set[str]()
    unread: dict[str, _Sighting] = {}
    for tally, first_file, lines_before in tallies:
        shapes.update(tally.shapes)
        used.update(tally.used)
        renamed.update(tally.renamed)
        for name, seen in tally.unread.items():
            place = first_file + seen.file, lines_before + seen.line
            _merge(unread, name, _Sighting(seen.records, *place, seen.may_matter))
    fields = [
        UnreadField(name, seen.records, file_name(seen.file), seen.line, seen.may_matter)
        for name, seen in sorted(unread.items())
    ]
    return FieldReport(
        dict(sorted(shapes.items())), dict(sorted(used.items())), fields, sorted(renamed)
    )
