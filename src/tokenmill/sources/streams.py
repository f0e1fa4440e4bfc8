"""Open a file as UTF-8 bytes, whatever its compression and encoding."""

import codecs
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.sources.files import InputFile
from tokenmill.sources.remote import RemoteFile

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEAD_BYTES = 2**16
_LOCAL_BUFFER, _REMOTE_BUFFER = 2**18, 2**22
_LARGEST_ZSTD_WINDOW_LOG = 31  # what `zstd --long=31` writes, as some public dumps use
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# Undecodable input becomes invalid UTF-8, so that it costs only the record that holds it.
codecs.register_error("tokenmill.mark", lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009


class Stream(NamedTuple):
    """`reader` starts after any byte-order mark, at `origin`. Only a `plain` stream can seek."""

    reader: BinaryIO
    head: bytes
    origin: int
    plain: bool
    stored_position: Callable[[], int]


class _Pulled(io.RawIOBase):
    """A readable file over an iterator of blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


@contextmanager
def open_stream(file: InputFile, encoding: str | None) -> Iterator[Stream]:
    raw: Any
    if file.is_remote:
        raw, buffer = RemoteFile(file.location, file.size, file.version), _REMOTE_BUFFER
    else:
        raw, buffer = io.FileIO(file.location), _LOCAL_BUFFER
    with io.BufferedReader(raw, buffer) as stored:
        yield _decode(stored, file, encoding)
        if file.is_remote:
            raw.check_unchanged()
        elif raw.seek(0, io.SEEK_END) != file.size:
            raise TokenmillError(f"{file.name} changed while it was read. Run again.")


def _decode(stored: io.BufferedReader, file: InputFile, encoding: str | None) -> Stream:
    blocks = _decompressed(stored, file)
    if blocks is None:
        head = stored.read(HEAD_BYTES)
        origin, codec = _detect_encoding(head, encoding)
        if codec == "utf-8" or (head.startswith(b"PAR1") and file.suffix != ".txt"):
            stored.seek(origin)
            return Stream(stored, head[origin:], origin, True, stored.tell)
        blocks = iter(lambda: stored.read(_LOCAL_BUFFER), b"")
    else:
        head = next(blocks, b"")
        origin, codec = _detect_encoding(head, encoding)
    blocks = _prepended(head[origin:], blocks)
    if codec != "utf-8":
        texts = codecs.iterdecode(blocks, codec, "tokenmill.mark")
        blocks = (text.encode("utf-8", "surrogatepass") for text in texts)
    head = next(blocks, b"")
    decoded = io.BufferedReader(_Pulled(_prepended(head, blocks)), _LOCAL_BUFFER)
    return Stream(decoded, head[:HEAD_BYTES], 0, False, stored.tell)


def _prepended(first: bytes, blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield first
    yield from blocks


def _detect_encoding(head: bytes, encoding: str | None) -> tuple[int, str]:
    for mark, codec in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return len(mark), codec
    if encoding:
        codec = _WITHOUT_MARK.get(name := codecs.lookup(encoding).name, name)
        return 0, "utf-8" if not codec.startswith("utf") and _is_plainly_utf8(head) else codec
    # In UTF-16, the high bytes of ASCII are zero, and those of most alphabets are below 0x20.
    for high, low, codec in (
        (head[1::2], head[::2], "utf-16-le"),
        (head[::2], head[1::2], "utf-16-be"),
    ):
        zeros, small = high.count(0), len(high) - len(high.translate(None, bytes(range(0x20))))
        many = zeros > max(len(high) // 10, 2) or small > max(len(high) * 0.6, 2)
        if many and zeros > 4 * low.count(0) and not head.startswith(b"PAR1"):
            return 0, codec
    return 0, "utf-8"


def _is_plainly_utf8(head: bytes) -> bool:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return len(text) - len(text.encode("ascii", "ignore")) >= 3


def _decompressed(stored: io.BufferedReader, file: InputFile) -> Iterator[bytes] | None:
    import bz2
    import gzip
    import lzma

    magic = stored.peek(10)[:10]
    archive: Any
    if magic.startswith(b"\x1f\x8b"):
        archive = gzip.GzipFile(fileobj=stored)
    elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        window: dict[int, int] = {
            zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW_LOG
        }
        archive = zstd.ZstdFile(stored, options=window)
    elif magic.startswith(b"\xfd7zXZ"):
        archive = lzma.LZMAFile(stored)  # noqa: SIM115
    elif magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        archive = bz2.BZ2File(stored)
    elif file.is_named_compressed and len(magic) < 10:
        raise TokenmillError(f"{file.name} is a truncated archive. Fetch or write it again.")
    else:
        return None

    def blocks() -> Iterator[bytes]:
        try:
            while block := archive.read(_LOCAL_BUFFER):
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise TokenmillError(
                f"{file.name} is a truncated or damaged archive ({error}). Fetch or write it again."
            ) from None

    return blocks()
