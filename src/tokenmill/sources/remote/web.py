"""List and read files on web servers.

A file is read by range if the server allows that and reports a version. Otherwise it is downloaded
once and hashed. So is one whose URL has a query or a password: a signature expires, and this way
it is never stored, nor sent to a worker.
"""

import base64
import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.input_file import FileList, InputFile, ListedFile
from tokenmill.sources.remote.retry import retrying
from tokenmill.sources.remote.stores import SaveCopy, filesystem_and_path

_TIMEOUT_SECONDS = 60
_BLOCK_BYTES = 2**20
# The characters that are not percent-encoded. With `%` among them, an encoded URL stays as it is.
_URL_SAFE_CHARACTERS = "%/:=&?~#+!$,;'@()*[]|"


def is_web(url: str) -> bool:
    """Return True for an HTTP or HTTPS URL."""
    return url.startswith(("http://", "https://"))


def _bare_url(url: str) -> str:
    """Return `url` without its query, fragment, user name and password."""
    before_query = re.split("[?#]", url)[0]
    return re.sub(r"(?<=://)[^/]*@", "", before_query, count=1)


def _get(url: str, byte_range: str = "") -> Any:
    """Send a GET request, and return urllib's open response, which the caller must close.

    `byte_range` is inclusive, such as `0-99`, or empty for the whole file. A user name and password
    in the URL are sent as Basic authentication, but not after a redirect.
    """
    from urllib.request import Request, urlopen

    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    address = parts._replace(netloc=host).geturl()
    request = Request(quote(address, safe=_URL_SAFE_CHARACTERS))
    request.add_header("User-Agent", "tokenmill")
    if byte_range:
        request.add_header("Range", f"bytes={byte_range}")
    if parts.username:
        request.add_unredirected_header("Authorization", f"Basic {basic_credentials(parts)}")
    return urlopen(request, timeout=_TIMEOUT_SECONDS)


def basic_credentials(url: SplitResult) -> str:
    """Return the login of a URL that has one, in base64 for HTTP's Basic authentication."""
    login = unquote(f"{url.username}:{url.password or ''}")
    return base64.b64encode(login.encode()).decode()


def _size_and_version(response: Any) -> tuple[int, str] | None:
    """Return the whole file's size and its ETag or date, from the response to a range request.

    Return None if the response is no range of the file as stored, or lacks either value.
    """
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    version = headers.get("ETag") or headers.get("Last-Modified")
    is_range = response.status == HTTPStatus.PARTIAL_CONTENT
    is_as_stored = headers.get("Content-Encoding", "identity") == "identity"
    if is_range and is_as_stored and size.isdigit() and version:
        return int(size), version
    return None


def list_files(url: str, save_copy: SaveCopy) -> FileList:
    """List the file at a web URL, or the matching links if the URL has a `*` in its path.

    A file that cannot be read by range is downloaded now, as is one whose URL has a query or a
    password. `save_copy(name, blocks, format hint, location)` must store it and return an input
    file, as `Spool.save_copy` does. Raises a TokenmillError if the URL cannot be read.
    """
    if "*" not in _bare_url(url):
        return FileList.of_one(_probe_or_download(url, save_copy))
    # fsspec expands a glob by following the links on the server's index pages.
    filesystem, pattern = filesystem_and_path(url)
    links = retrying(_bare_url(url), lambda: filesystem.glob(pattern))
    files = [
        ListedFile(_bare_url(link).rpartition("/")[2], _probe_or_download(link, save_copy))
        for link in links
    ]
    return FileList("glob", files)


def _probe_or_download(url: str, save_copy: SaveCopy) -> InputFile:
    """Return the file at `url` as a remote file if it can be read by range, or else download it.

    A URL with a query or a password is always downloaded, and the file's name has neither.
    `save_copy(name, blocks, format hint, location)` stores a download and returns its input file.
    Temporary errors are retried, and others raise a TokenmillError.
    """
    from urllib.error import HTTPError

    name = _bare_url(url)
    is_public = name == url

    def download(response: Any) -> InputFile:
        format_hint = response.headers.get_filename() or unquote(urlsplit(url).path)
        location = name if is_public else ""
        return save_copy(name, _body_blocks(response), format_hint, location)

    def attempt() -> InputFile:
        """Make one attempt to return the enclosing `url` as an input file.

        A URL without secrets is asked for its first byte. If the answer has the size and a version,
        the result is a remote file. Otherwise the whole file is downloaded to a temporary copy.
        HTTP errors pass through.
        """
        try:
            with _get(url, "0-0" if is_public else "") as response:
                size_and_version = _size_and_version(response)
                if size_and_version:
                    return InputFile(name, name, *size_and_version)
                if response.status != HTTPStatus.PARTIAL_CONTENT:  # the whole file is coming
                    return download(response)
        except HTTPError as error:
            # An empty file has no first byte.
            if error.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
        with _get(url) as response:
            return download(response)

    return retrying(name, attempt)


def _body_blocks(response: Any) -> Iterator[bytes]:
    """Yield the body of a response in blocks, and raise an OSError if it is cut short."""
    while block := response.read(_BLOCK_BYTES):
        yield block
    if response.length:  # urllib takes a broken connection for the end
        raise OSError(f"the connection closed {response.length:,} bytes early")


def require_range_start(headers: Any, start: int) -> None:
    """Raise an OSError unless the response with these `headers` has the bytes from `start` on."""
    # A response without the header holds the whole file.
    content_range = headers.get("Content-Range", "bytes 0-")
    if not re.match(rf"\D*{start}-", content_range):
        raise OSError(f"asked for the bytes from {start} on, and got {content_range}")


def fetch(file: InputFile, start: int, end: int) -> bytes:
    """Download the bytes from `start` up to `end` of a file on a web server, without retrying.

    `end` is excluded. The server may send only the beginning of that range, so check the result's
    length. HTTP and network errors pass through.

    Raises:
        TokenmillError: The file has changed, or the server has stopped serving ranges.
    """
    with _get(file.location, f"{start}-{end - 1}") as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            raise TokenmillError(f"{file.name} is no longer served by range. Run again.")
        if _size_and_version(response) != (file.size, file.version):
            raise file.changed_error()
        require_range_start(response.headers, start)
        block: bytes = response.read()
    return block


def read_from(url: str, start: int) -> Iterator[bytes]:
    """Yield the file at `url` in blocks, from the byte `start` to its end, with one request.

    If the server does not serve ranges, the bytes before `start` are read and dropped, so the first
    blocks may be empty. Nothing is retried, and HTTP and network errors pass through.
    """
    from urllib.error import HTTPError

    try:
        response = _get(url, f"{start}-" if start else "")
    except HTTPError as error:
        if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing follows `start`
            return
        raise
    with response:
        bytes_to_drop = start
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            require_range_start(response.headers, start)
            bytes_to_drop = 0
        for block in _body_blocks(response):
            yield block[bytes_to_drop:]
            bytes_to_drop = max(bytes_to_drop - len(block), 0)
