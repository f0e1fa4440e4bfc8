"""Remote files through fsspec, with retries on passing errors."""

import glob
import io
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tokenmill.core.errors import TokenmillError, TransientError, require_extra

Result = TypeVar("Result")

_PAUSES = (0.5, 1, 2, 4, 8)
_FINAL_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, ValueError, ImportError)
_VERSION_KEYS = (
    *("ETag", "etag", "blob_id", "md5Hash", "generation"),
    *("mtime", "LastModified", "Last-Modified"),
)


def is_url(text: str) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9+]*://", text))


def _retrying(url: str, action: Callable[[], Result]) -> Result:
    pauses = list(_PAUSES)
    while True:
        try:
            return action()
        except Exception as error:  # each storage client has error types of its own
            final = isinstance(error, _FINAL_ERRORS) or "Credentials" in type(error).__name__
            if final or not pauses:
                raise TransientError(
                    f"Cannot read {url} ({type(error).__name__}: {error}). "
                    "Check the address and your credentials, then run the same command again."
                ) from None
            time.sleep(pauses.pop(0))


def _locate(url: str) -> tuple[Any, str]:
    if url.startswith(("s3://", "s3a://")):
        require_extra("s3", "s3fs")
    import fsspec

    filesystem, path = _retrying(url, lambda: fsspec.core.url_to_fs(url))
    return filesystem, path


def _version(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def list_files(url: str) -> tuple[str, list[tuple[str, str, int, str]]]:
    """Say whether `url` is a file, a folder or a glob, and list (inner path, URL, size, ETag)."""
    filesystem, path = _locate(url)

    def look() -> tuple[str, dict[str, dict[str, Any]]]:
        filesystem.invalidate_cache()
        try:
            info = filesystem.info(path)
        except FileNotFoundError:
            if not glob.has_magic(path):
                raise
            return "glob", filesystem.glob(path, detail=True)
        if info["type"] == "file":
            return "file", {path: info}
        return "folder", filesystem.find(path, detail=True)

    how, found = _retrying(url, look)
    files = []
    for name, info in found.items():
        if info["type"] == "file" and not name.endswith("/"):
            if info.get("size") is None:
                raise TokenmillError(f"The server gives no size for {name}. Download it first.")
            inner = name.removeprefix(path) if how == "folder" else name.rpartition("/")[2]
            files.append((inner, filesystem.unstrip_protocol(name), info["size"], _version(info)))
    return how, files


class RemoteFile(io.RawIOBase):
    """Reads by byte range, so that a retry carries on where the error came."""

    def __init__(self, url: str, size: int, version: str) -> None:
        self._url, self._size, self._version = url, size, version
        self._filesystem, self._path = _locate(url)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        if start >= end:
            return 0

        def fetch() -> bytes:
            block: bytes = self._filesystem.cat_file(self._path, start=start, end=end)
            if len(block) != end - start:
                raise OSError(f"asked for {end - start} bytes and got {len(block)}")
            return block

        buffer[: end - start] = _retrying(self._url, fetch)
        self._position = end
        return end - start

    def check_unchanged(self) -> None:
        self._filesystem.invalidate_cache()
        info = _retrying(self._url, lambda: self._filesystem.info(self._path))
        if (info["size"], _version(info)) != (self._size, self._version):
            raise TokenmillError(f"{self._url} changed while it was read. Run again.")
