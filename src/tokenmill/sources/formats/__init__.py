"""The table of input formats, and the choice of one from a file's name and first bytes.

`open_input` opens a file and chooses its `Format` (`format`). The format's `read` then yields the
records of one part of the file, and its `part_starts` tells the plan where parts may begin.

- `text` reads plain text.
- `stored` tells, from a finished job, which of its files were read as plain text or as code.
- `code` reads the files of a source tree. Only `code:DIR` chooses it.
- `json` detects the layout, and calls `json_lines`, `json_stream` (arrays and pretty-printed
  records) or `json_wrapped` (an array inside one object). They parse with `json_values`.
- `csv` reads tables of text, whose delimiter and header `csv_layout` detects.
- `parquet` and `arrow` read batches of rows, which `arrow_rows` turns into records.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats import arrow, code, csv, json, parquet, text
from tokenmill.sources.formats.csv_layout import looks_like_a_table
from tokenmill.sources.formats.format import Format
from tokenmill.sources.guesses import FORMAT_DETECTED
from tokenmill.sources.input_file import InputFile, is_url
from tokenmill.sources.streams import InputStream, open_stored, open_stream

FORMATS = [text.FORMAT, json.FORMAT, parquet.FORMAT, arrow.FORMAT, csv.FORMAT]

_WEB_PAGE = re.compile(rb"(?i)\s*<(!doctype )?html")
_UNSUPPORTED_BY_MAGIC = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer",
}
_TAR_MAGIC = (b"ustar\0", b"ustar ")
_TAR_MAGIC_OFFSET = 257


@contextmanager
def open_input(file: InputFile, encoding: str | None) -> Iterator[tuple[Format, InputStream]]:
    """Open `file` for the block, and yield (its detected format, a stream of its content).

    The stream is decompressed, and is UTF-8 unless the format is binary. `encoding` is the user's
    `--encoding`, or None to detect it.

    A file of a source tree, or of token ids, has a fixed format and is given as it is stored.

    Raises:
        TokenmillError: The file is of a kind that cannot be read, or it has changed.
    """

    def is_binary(head: bytes) -> bool:
        return _binary_format(file, head) is not None

    if file.preset_format:
        with open_stored(file) as stream:
            yield file.preset_format, stream
        return
    with open_stream(file, encoding, is_binary) as stream:
        if file.tree:
            yield code.FORMAT, stream
            return
        format = _choose_format(file, stream.head)
        # A binary format's first bytes leave no doubt, and plain text is the default.
        if not (format.binary or format is text.FORMAT or format_by_name(file)):
            stream.guesses.add((FORMAT_DETECTED, format.title))
        yield format, stream


def format_by_name(file: InputFile) -> Format | None:
    """Return the format that the file's suffix names, or None if it names none."""
    suffix = file.suffix
    return next((format for format in FORMATS if suffix in format.suffixes), None)


def _binary_format(file: InputFile, head: bytes) -> Format | None:
    """Return the binary format that the first bytes `head` or the file's suffix show, or None."""
    for format in FORMATS:
        if format.binary and (re.match(format.magic, head) or file.suffix in format.suffixes):
            return format
    return None


def _unsupported_kind(head: bytes) -> str | None:
    """Return a phrase such as `a PDF` if the first bytes show a kind of file that is not read.

    The others are tar and zip archives, Office files and Git LFS pointers. Anything else gives
    None.
    """
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        return "a tar archive"
    for magic, kind in _UNSUPPORTED_BY_MAGIC.items():
        if head.startswith(magic):
            return kind
    return None


def _choose_format(file: InputFile, head: bytes) -> Format:
    """Return the format of `file`, from its name and its first bytes, `head`.

    `head` is decompressed, and any text in it is converted to UTF-8. A binary format comes first,
    then the suffix, then what the content looks like, and then plain text.

    Raises:
        TokenmillError: It is a web page in place of data, or a binary file of another kind.
    """
    if _WEB_PAGE.match(head) and is_url(file.name) and file.suffix not in (".html", ".htm"):
        raise TokenmillError(
            f"{file.name} is a web page, such as a login or an index. Give the file's own address."
        )
    binary_format = _binary_format(file, head)
    if binary_format:
        return binary_format

    named_format = format_by_name(file)
    unsupported = _unsupported_kind(head)
    if not unsupported and named_format is None and b"\0" in head:
        unsupported = "a binary file"
    if unsupported:
        titles = ", ".join(format.title for format in FORMATS)
        raise TokenmillError(
            f"{file.name} is {unsupported}. Leave it out, as by a narrower "
            f"glob, or give {titles}, bare or in gzip or zstd. "
            "For a source tree, give code:FOLDER."
        )
    if named_format:
        return named_format

    for format in FORMATS:
        if re.match(format.magic, head):
            return format
    # The suffix of a URL, such as `.php`, says nothing about the content.
    has_no_telling_suffix = is_url(file.name) or not file.suffix
    if has_no_telling_suffix and looks_like_a_table(file, head):
        return csv.FORMAT
    return text.FORMAT
