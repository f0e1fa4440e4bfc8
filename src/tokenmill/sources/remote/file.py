"""A remote file that is read by byte range, so that a retry carries on where the error came."""

import io
from typing import Any

from tokenmill.sources.input_file import InputFile
from tokenmill.sources.remote import hub, stores, web
from tokenmill.sources.remote.retry import retrying

_LARGEST_READ_AHEAD = 8 * 2**20


class RemoteFile(io.RawIOBase):
    """Fetches no more than it is asked for, except up to where `expect` says that reading goes."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._position, self._until = file, 0, 0
        self._block, self._block_start = b"", 0
        self._fetch = stores.fetch
        if hub.is_repository(file.location):
            self._fetch = hub.fetch
        elif web.is_web(file.location):
            self._fetch = web.fetch

    def expect(self, until: int) -> None:
        self._until = until

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        first, end = self._position, min(self._position + len(buffer), self._file.size)
        while (start := self._position) < end:
            if not 0 <= start - self._block_start < len(self._block):
                ahead = min(self._until, start + _LARGEST_READ_AHEAD, self._file.size)
                self._block, self._block_start = self._download(start, max(end, ahead)), start
            held = memoryview(self._block)[start - self._block_start : end - self._block_start]
            self._position += len(held)
            buffer[start - first : self._position - first] = held
        return self._position - first

    def _download(self, start: int, end: int) -> bytes:
        def fetch() -> bytes:
            if len(block := self._fetch(self._file, start, end)) != end - start:
                raise OSError(f"asked for {end - start} bytes and got {len(block)}")
            return block

        return retrying(self._file.name, fetch)

    def require_unchanged(self) -> None:
        """A web server says so with each range, and a commit of the hub cannot change."""
        if self._fetch is stores.fetch:
            stores.require_unchanged(self._file)
