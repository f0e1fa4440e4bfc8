"""Share one compressed file among workers.

An archive can be read only from its start. So the driver unpacks it, once, and copies each part's
lines to a file for the worker that is about to take it. Such a part is a range of unpacked bytes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokenmill.sources import options as limits
from tokenmill.sources.formats import open_input
from tokenmill.sources.formats.format import Part
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.streams import Stream

_BLOCK = 2**18


class Feed(ExitStack):
    """Makes the copies in `folder`. Ask for a file's parts in order."""

    def __init__(self, folder: Path, encoding: str | None) -> None:
        super().__init__()
        self._folder, self._encoding = folder, encoding
        self._open, self._file = self.enter_context(ExitStack()), -1
        self._position, self._in_line = 0, False

    def fed(self, file: InputFile, part: Part) -> Part:
        """The part as a worker can read it."""
        if not file.is_named_compressed or (part.start, part.end) == (0, None):
            return part
        if part.file != self._file:
            self._open.close()
            _, self._stream = self._open.enter_context(open_input(file, self._encoding))
            self._stream.expect(file.size)
            self._file, self._position, self._in_line = part.file, 0, False
        self._pass_lines(part.start, None)
        self.callback(self.release, part)
        with self._path(part).open("wb") as copy:
            copy.write(b"\n" if part.start else b"")  # as the end of the line before
            self._pass_lines(part.end, copy)
        return msgspec.structs.replace(part, copy=str(self._path(part)))

    def release(self, part: Part) -> None:
        self._path(part).unlink(missing_ok=True)

    def _path(self, part: Part) -> Path:
        return self._folder / f"{part.file}-{part.start}.lines"

    def _pass_lines(self, end: int | None, copy: BinaryIO | None) -> None:
        """Read the lines that begin before `end`, but no more of one than a record may have."""
        reader, run_on = self._stream.reader, 0
        while run_on <= limits.LARGEST_RECORD:
            if end is None or self._position < end:
                block = reader.read(_BLOCK if end is None else min(_BLOCK, end - self._position))
            else:
                block = reader.readline(_BLOCK) if self._in_line else b""
            if not block:
                return
            self._position, self._in_line = self._position + len(block), block[-1:] != b"\n"
            run_on = 0 if b"\n" in block else run_on + len(block)
            if copy:
                copy.write(block)


@contextmanager
def with_copy(stream: Stream, part: Part) -> Iterator[tuple[Stream, Part]]:
    """What to give a format's `read`. The file's own start still says how to read the copy."""
    if not part.copy:
        yield stream, part
        return
    with Path(part.copy).open("rb", _BLOCK) as copy:
        lines = stream._replace(reader=copy, origin=0, plain=True, expect=lambda until: None)
        yield lines, Part(part.file, part.size, min(part.start, 1))
