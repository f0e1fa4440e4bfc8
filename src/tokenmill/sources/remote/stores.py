"""Object stores and other file systems, through fsspec."""

import glob
from typing import Any

from tokenmill.core.errors import TokenmillError, require_extra
from tokenmill.sources.input_file import InputFile, Listing
from tokenmill.sources.remote.retry import retrying

_VERSION_KEYS = (
    *("ETag", "etag", "blob_id", "xet_hash", "md5Hash", "generation"),
    *("mtime", "LastModified", "Last-Modified"),
)


def locate(url: str) -> tuple[Any, str]:
    if url.startswith(("s3://", "s3a://")):
        require_extra("s3", "s3fs")
    import fsspec

    filesystem, path = retrying(url, lambda: fsspec.core.url_to_fs(url))
    return filesystem, path


def _version(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def list_files(url: str) -> Listing:
    filesystem, path = locate(url)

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

    how, found = retrying(url, look)
    files = []
    for name, info in found.items():
        if info["type"] == "file" and not name.endswith("/"):
            if info.get("size") is None:
                raise TokenmillError(f"The server gives no size for {name}. Download it first.")
            inner = name.removeprefix(path) if how == "folder" else name.rpartition("/")[2]
            whole = filesystem.unstrip_protocol(name)
            files.append((inner.lstrip("/"), InputFile(whole, whole, info["size"], _version(info))))
    return how, files


def fetch(file: InputFile, start: int, end: int) -> bytes:
    filesystem, path = locate(file.location)
    block: bytes = filesystem.cat_file(path, start=start, end=end)
    return block


def require_unchanged(file: InputFile) -> None:
    filesystem, path = locate(file.location)
    filesystem.invalidate_cache()
    info = retrying(file.name, lambda: filesystem.info(path))
    if (info["size"], _version(info)) != (file.size, file.version):
        raise file.changed()
