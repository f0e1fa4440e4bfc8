"""Copy standard input, pipes and open files to the spool.

A pipe has no suffix, so the user may name its format with a prefix, as in `csv:-`. The prefix also
overrules the suffix of a regular file, which is then copied in the same way.
"""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.sources.formats import FORMATS, format_by_name, open_input, parquet, text
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.spool import Spool
from tokenmill.sources.streams import InputStream

_BLOCK_BYTES = 2**20
_STANDARD_INPUT = ("-", "/dev/stdin")
# The end of one Parquet file and the start of another, as `cat` joins them. Such a stream would
# silently be read as only one of the files.
_PARQUET_JOINT = b"PAR1PAR1\x15"


def _split_format_prefix(typed: str) -> tuple[str | None, str]:
    """Return (suffix, path): `(".csv", "-")` for `csv:-`, or `(None, typed)` without a prefix."""
    prefix, colon, path = typed.partition(":")
    suffix = f".{prefix}"
    if colon and any(suffix in each.suffixes for each in FORMATS):
        return suffix, path
    return None, typed


def is_pipe(typed: str) -> bool:
    """Return True for stdin, a FIFO, a path in /dev/fd, or a file with a prefix such as `csv:`."""
    suffix, path = _split_format_prefix(typed)
    if suffix and os.path.isfile(path) and not os.path.exists(typed):
        return True
    with suppress(OSError, ValueError):
        if path in _STANDARD_INPUT or stat.S_ISFIFO(os.stat(path).st_mode):
            return True
    return path.startswith(("/dev/fd/", "/proc/self/fd/")) and os.path.isfile(path)


def copy_pipe(typed: str, spool: Spool) -> InputFile:
    """Read an input for which `is_pipe` is true into `spool`, and return the copy.

    `typed` is such as `-`, a FIFO's path, or either with a format's prefix, as in `csv:-`. It warns
    if the copy will be read as one plain text only because no format was recognized.

    Raises:
        TokenmillError: Nothing is piped in, or the data is in no format that can be read.
    """
    suffix, path = _split_format_prefix(typed)
    format_hint = suffix or path
    if path in _STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise TokenmillError(
                "Nothing is piped to standard input. Pipe the data in, or name files."
            )
        stdin = getattr(sys.stdin, "buffer", sys.stdin)
        file = copy_open_file(stdin, "<stdin>", format_hint, spool)
    else:
        with open(path, "rb") as pipe:
            file = copy_open_file(pipe, path, format_hint, spool)
    with open_input(file, spool.reading.encoding) as (format, stream):
        if format is parquet.FORMAT:
            _refuse_joined_parquet(stream)
        elif format is text.FORMAT and not (format_by_name(file) or spool.reading.separator):
            warn(
                f"{file.name} is read as one plain text. If it holds records, give jsonl:{path} "
                f"or csv:{path}. To silence this warning, give txt:{path}."
            )
    return file


def _refuse_joined_parquet(stream: InputStream) -> None:
    """Read all of `stream`, and raise a TokenmillError if it holds several Parquet files."""
    window = b""
    while block := stream.reader.read(_BLOCK_BYTES):
        # The joint may straddle two blocks.
        window = window[-len(_PARQUET_JOINT) :] + block
        if _PARQUET_JOINT in window:
            raise TokenmillError(f"{stream.file.name} has several Parquet files. Name each.")


def copy_open_file(file: IO[Any], name: str, format_hint: str, spool: Spool) -> InputFile:
    """Read the rest of an open text or binary `file` into `spool`, and return the copy.

    Text is stored as UTF-8, and `file` is left open. The copy is called `name` in messages, and
    gets the suffixes of the file name `format_hint`. Raises a TokenmillError if nothing is left to
    read.
    """

    def blocks() -> Iterator[bytes]:
        while block := file.read(_BLOCK_BYTES):
            yield block.encode("utf-8", "surrogatepass") if isinstance(block, str) else block

    return spool.save_copy(name, blocks(), format_hint)
