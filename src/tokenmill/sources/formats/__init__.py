"""The table of input formats, and the choice of one from a file's name and first bytes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats import arrow, csv, json, parquet, text
from tokenmill.sources.formats.format import Format
from tokenmill.sources.input_file import InputFile, is_url
from tokenmill.sources.streams import Stream, open_stream

FORMATS = [text.FORMAT, json.FORMAT, parquet.FORMAT, arrow.FORMAT, csv.FORMAT]

_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype )?html")
_UNREAD_MAGIC = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer",
}


def format_by_name(file: InputFile) -> Format | None:
    suffix = file.suffix
    return next((each for each in FORMATS if suffix in each.suffixes), None)


def _binary_format(file: InputFile, head: bytes) -> Format | None:
    binary = (each for each in FORMATS if each.binary)
    return next((f for f in binary if re.match(f.magic, head) or file.suffix in f.suffixes), None)


def _choose(file: InputFile, head: bytes) -> Format:
    if _WEB_PAGE.match(head) and is_url(file.name) and file.suffix not in (".html", ".htm"):
        raise TokenmillError(
            f"{file.name} is a web page, such as a login or an index. Give the file's own address."
        )
    if binary := _binary_format(file, head):
        return binary
    named = format_by_name(file)
    other = next((what for magic, what in _UNREAD_MAGIC.items() if head.startswith(magic)), None)
    if head[257:263] in (b"ustar\0", b"ustar "):
        other = "a tar archive"
    if other or (named is None and b"\0" in head):
        raise TokenmillError(
            f"{file.name} is {other or 'a binary file'}. Leave it out, as by a narrower "
            f"glob, or give {', '.join(each.title for each in FORMATS)}, bare or in gzip or zstd."
        )
    found = named or next((each for each in FORMATS if re.match(each.magic, head)), None)
    if not found and (is_url(file.name) or not file.suffix) and csv.looks_like_a_table(file, head):
        return csv.FORMAT
    return found or text.FORMAT


@contextmanager
def open_input(file: InputFile, encoding: str | None) -> Iterator[tuple[Format, Stream]]:
    with open_stream(file, encoding, lambda head: bool(_binary_format(file, head))) as stream:
        yield _choose(file, stream.head), stream
