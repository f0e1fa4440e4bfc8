"""Tell a file's format from its name and its first bytes."""

import json
import re
from typing import Literal

from tokenmill.errors import TokenmillError
from tokenmill.sources.files import FORMAT_OF_SUFFIX, InputFile
from tokenmill.sources.streams import Stream

Format = Literal["text", "json-lines", "json-stream", "csv", "parquet"]

_LINES_SNIFFED = 50
_UNREAD_MAGIC = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def sniff(file: InputFile, stream: Stream) -> Format:
    head, named = stream.head, FORMAT_OF_SUFFIX.get(file.suffix)
    if named == "parquet" or head.startswith(b"PAR1\x15"):
        return "parquet"
    other = next((what for magic, what in _UNREAD_MAGIC.items() if head.startswith(magic)), None)
    if head[257:263] in (b"ustar\0", b"ustar "):
        other = "a tar archive"
    if other or (named is None and b"\0" in head):
        raise TokenmillError(
            f"{file.name} is {other or 'a binary file'}. "
            "Give plain text, JSON Lines, JSON, Parquet or CSV, bare or in gzip or zstd."
        )
    if named == "json" or (named is None and re.match(rb'\s*(\[\s*)?\{\s*"', head)):
        return _json_layout(head.decode("utf-8", "replace").lstrip())
    return "csv" if named == "csv" else "text"


def _value_end(text: str, start: int = 0) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def _json_layout(head: str) -> Format:
    first, _, rest = head.partition("\n")
    if first.startswith("["):
        one_of_many = _value_end(first) and rest.strip()
        return "json-lines" if one_of_many else "json-stream"
    if first.strip() == "{" and rest.lstrip().startswith('"'):
        return "json-stream"
    for _, opening in zip(range(_LINES_SNIFFED), re.finditer(r"(?m)^\{", head), strict=False):
        end = _value_end(head, opening.start())
        if end and "\n" in head[opening.start() : end]:
            return "json-stream"
    return "json-lines"


def check_encoding(file: InputFile, head: bytes, encoding: str | None) -> None:
    """Refuse a file that is mostly undecodable: its other records may decode wrongly by chance."""
    text = head[: head.rfind(b"\n") + 1 or None].decode("utf-8", "surrogateescape")
    broken = re.compile("[\udc80-\udcff]")
    broken_bytes = len(broken.findall(text))
    if broken_bytes < 8 or 2 * broken_bytes < len(re.findall("[^\0-\x7f]", text)):
        return
    lines = [line for line in text.split("\n") if line.strip()]
    broken_lines = sum(1 for line in lines if broken.search(line))
    if broken_lines > len(lines) / 2 or broken_lines > max(20, len(lines) / 10):
        raise TokenmillError(
            f"{file.name} is not {encoding or 'UTF-8'}. "
            "Name its encoding, such as --encoding gb18030 or --encoding latin-1."
        )
