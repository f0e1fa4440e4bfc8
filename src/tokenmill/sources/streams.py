"""Open a file as UTF-8 bytes, whatever its compression and encoding."""

import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from tokenmill.core.decoding import find_encoding, transcoded
from tokenmill.core.errors import TokenmillError
from tokenmill.sources.input_file import InputFile, stamp_of
from tokenmill.sources.remote.file import RemoteFile

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEAD_BYTES = 2**16
_LOCAL_BUFFER = 2**18
_LARGEST_ZSTD_WINDOW_LOG = 31  # what `zstd --long=31` writes, as some public dumps use


class Stream(NamedTuple):
    """An open input file. `head` is its first bytes.

    `reader` starts after any byte-order mark, at `origin`. Only a `plain` stream can seek.
    `expect` says up to which stored byte it will be read, so that a remote file can fetch ahead.
    """

    file: InputFile
    reader: BinaryIO
    head: bytes
    origin: int
    plain: bool
    stored_position: Callable[[], int]
    expect: Callable[[int], None] = lambda until: None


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
def open_stream(
    file: InputFile, encoding: str | None, is_binary: Callable[[bytes], bool]
) -> Iterator[Stream]:
    """`is_binary` says, from a file's first bytes, that it is no text and must not be decoded."""
    if file.is_remote:
        remote = RemoteFile(file)
        with io.BufferedReader(remote, HEAD_BYTES) as stored:
            yield _decode(stored, file, encoding, is_binary)._replace(expect=remote.expect)
            remote.require_unchanged()
        return
    stamp = file.require_unchanged()
    with io.BufferedReader(io.FileIO(file.path), _LOCAL_BUFFER) as stored:
        try:
            yield _decode(stored, file, encoding, is_binary)
        finally:  # also after an error, which a change may have caused
            if stamp_of(stored.fileno()) != stamp:
                raise file.changed()


def _decode(
    stored: "io.BufferedReader[Any]",
    file: InputFile,
    encoding: str | None,
    is_binary: Callable[[bytes], bool],
) -> Stream:
    blocks = _decompressed(stored, file)
    head = stored.read(HEAD_BYTES) if blocks is None else next(blocks, b"")
    origin, codec = (0, "utf-8") if is_binary(head) else find_encoding(head, encoding)
    if blocks is None and codec == "utf-8":
        stored.seek(origin)
        return Stream(file, stored, head[origin:], origin, True, stored.tell)
    rest = blocks or iter(lambda: stored.read(_LOCAL_BUFFER), b"")
    blocks = transcoded(chain([head[origin:]], rest), codec)
    head = next(blocks, b"")
    decoded = io.BufferedReader(_Pulled(chain([head], blocks)), _LOCAL_BUFFER)
    return Stream(file, decoded, head[:HEAD_BYTES], 0, False, stored.tell)


def _decompressed(stored: "io.BufferedReader[Any]", file: InputFile) -> Iterator[bytes] | None:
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
