"""Standard input, pipes and open files."""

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
from tokenmill.sources.spool import BLOCK, Spool

_STANDARD_INPUT = ("-", "/dev/stdin")
# Where `cat` has joined two files, which would read as only one of them.
_PARQUET_JOINT = b"PAR1PAR1\x15"


def _format_and_path(typed: str) -> tuple[str, str]:
    """A pipe has no suffix, so `csv:-` stands for one."""
    before, colon, path = typed.partition(":")
    if colon and any(f".{before}" in each.suffixes for each in FORMATS):
        return f".{before}", path
    return typed, typed


def is_pipe(typed: str) -> bool:
    """Or a file whose suffix is overruled, which is read in the same way."""
    path = _format_and_path(typed)[1]
    if path != typed and os.path.isfile(path) and not os.path.exists(typed):
        return True
    with suppress(OSError, ValueError):
        if path in _STANDARD_INPUT or stat.S_ISFIFO(os.stat(path).st_mode):
            return True
    return path.startswith(("/dev/fd/", "/proc/self/fd/")) and os.path.isfile(path)


def copy_pipe(typed: str, spool: Spool) -> InputFile:
    like, path = _format_and_path(typed)
    if path not in _STANDARD_INPUT:
        with open(path, "rb") as pipe:
            file = copy_open_file(pipe, path, like, spool)
    elif sys.stdin is None or sys.stdin.isatty():
        raise TokenmillError("Nothing is piped to standard input. Pipe the data in, or name files.")
    else:
        file = copy_open_file(getattr(sys.stdin, "buffer", sys.stdin), "<stdin>", like, spool)
    with open_input(file, spool.reading.encoding) as (format, stream):
        if format is parquet.FORMAT:
            block = b""
            while more := stream.reader.read(BLOCK):
                if _PARQUET_JOINT in (block := block[-len(_PARQUET_JOINT) :] + more):
                    raise TokenmillError(f"{file.name} has several Parquet files. Name each.")
        elif format is text.FORMAT and not (format_by_name(file) or spool.reading.separator):
            warn(
                f"{file.name} is read as one plain text. If it is not, give jsonl:{path} or "
                f"csv:{path}, or a --separator. txt:{path} needs no warning."
            )
    return file


def copy_open_file(file: IO[Any], name: str, like: str, spool: Spool) -> InputFile:
    def blocks() -> Iterator[bytes]:
        while block := file.read(BLOCK):
            yield block.encode("utf-8", "surrogatepass") if isinstance(block, str) else block

    return spool.keep(name, blocks(), like)
