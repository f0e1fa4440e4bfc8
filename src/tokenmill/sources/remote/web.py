"""Files on web servers.

A file is read by range where the server allows that and says when the file changes. Otherwise it
is downloaded once and hashed. So is one whose URL has a query or a password: a signature expires,
and this way it is never stored, nor sent to a worker.
"""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.input_file import InputFile, Listing
from tokenmill.sources.remote.retry import retrying
from tokenmill.sources.remote.stores import locate

_TIMEOUT = 60
_BLOCK = 2**20

# Writes a copy, given its name, its bytes, a name that shows its format, and its location.
Keep = Callable[[str, Iterator[bytes], str, str], InputFile]


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def bare(url: str) -> str:
    """Without its query, fragment and password."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0], count=1)


def _get(url: str, byte_range: str = "") -> Any:
    from urllib.request import Request, urlopen

    parts = urlsplit(url)
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = Request(quote(address, safe="%/:=&?~#+!$,;'@()*[]|"))
    request.add_header("User-Agent", "tokenmill")
    if byte_range:
        request.add_header("Range", f"bytes={byte_range}")
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(login).decode()}"
        )
    return urlopen(request, timeout=_TIMEOUT)


def _size_and_version(response: Any) -> tuple[int, str] | None:
    """Those of the whole file, if this is a range of it."""
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    version = headers.get("ETag") or headers.get("Last-Modified")
    as_stored = headers.get("Content-Encoding", "identity") == "identity"
    if response.status == 206 and size.isdigit() and version and as_stored:
        return int(size), version
    return None


def list_files(url: str, keep: Keep) -> Listing:
    if "*" not in bare(url):
        return "file", [("", _find(url, keep))]
    filesystem, pattern = locate(url)  # it follows the links of the server's index pages
    links = retrying(bare(url), lambda: filesystem.glob(pattern))
    return "glob", [(bare(link).rpartition("/")[2], _find(link, keep)) for link in links]


def _find(url: str, keep: Keep) -> InputFile:
    name = bare(url)
    is_public = name == url

    def download(response: Any) -> InputFile:
        like = response.headers.get_filename() or unquote(urlsplit(url).path)
        return keep(name, _blocks(response), like, name if is_public else "")

    def look() -> InputFile:
        with _get(url, "0-0" if is_public else "") as response:
            if known := _size_and_version(response):
                return InputFile(name, name, *known)
            if response.status != 206:
                return download(response)
        with _get(url) as response:
            return download(response)

    return retrying(name, look)


def _blocks(response: Any) -> Iterator[bytes]:
    while block := response.read(_BLOCK):
        yield block
    if response.length:  # urllib takes a broken connection for the end
        raise OSError(f"the connection closed {response.length:,} bytes early")


def fetch(file: InputFile, start: int, end: int) -> bytes:
    with _get(file.location, f"{start}-{end - 1}") as response:
        if response.status != 206:
            raise TokenmillError(f"{file.name} is no longer served by range. Run again.")
        if _size_and_version(response) != (file.size, file.version):
            raise file.changed()
        block: bytes = response.read()
    return block
