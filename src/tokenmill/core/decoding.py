"""The one place where the bytes of a user's file become UTF-8."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from tokenmill.core.errors import TokenmillError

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


def _by_mark(head: bytes) -> tuple[int, str] | None:
    marks = _BYTE_ORDER_MARKS.items()
    return next(((len(mark), codec) for mark, codec in marks if head.startswith(mark)), None)


def find_encoding(head: bytes, encoding: str | None) -> tuple[int, str]:
    """The length of an input file's byte-order mark, and its codec. `encoding` is the user's."""
    if marked := _by_mark(head):
        return marked
    if encoding:
        codec = _WITHOUT_MARK.get(name := codecs.lookup(encoding).name, name)
        is_utf8 = not codec.startswith("utf") and _is_plainly_utf8(head, codec)
        return 0, "utf-8" if is_utf8 else codec
    # In UTF-16, the high bytes of ASCII are zero, and those of most alphabets are below 0x20.
    for high, low, codec in (
        (head[1::2], head[::2], "utf-16-le"),
        (head[::2], head[1::2], "utf-16-be"),
    ):
        zeros, small = high.count(0), len(high) - len(high.translate(None, bytes(range(0x20))))
        many = zeros > max(len(high) // 10, 2) or small > max(len(high) * 0.6, 2)
        if many and zeros > 4 * low.count(0):
            return 0, codec
    return 0, "utf-8"


def _is_plainly_utf8(head: bytes, other: str) -> bool:
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    # In a codec of several bytes a character, a few are valid UTF-8 by chance.
    has_one_byte = len(bytes(range(256)).decode(other, "replace")) == 256
    return len(text) - len(text.encode("ascii", "ignore")) >= (1 if has_one_byte else 3)


def transcoded(blocks: Iterator[bytes], codec: str) -> Iterator[bytes]:
    if codec == "utf-8":
        return blocks
    texts = codecs.iterdecode(blocks, codec, "tokenmill.mark")
    return (text.encode("utf-8", "surrogatepass") for text in texts)


def read_as_utf8(path: Path) -> bytes:
    """A tokenizer's file or a template. Without a byte-order mark, it comes as it is."""
    content = path.read_bytes()
    origin, codec = _by_mark(content) or (0, "utf-8")
    return b"".join(transcoded(iter([content[origin:]]), codec))


def check_encoding(name: str, head: bytes, encoding: str | None) -> None:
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
            f"{name} is not {encoding or 'UTF-8'}. "
            "Name its encoding, such as --encoding gb18030 or --encoding latin-1."
        )
