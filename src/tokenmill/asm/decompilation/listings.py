"""The functions to decompile, from a benchmark, a listing, an object file or a binary."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.asm.corpus.disassemble import disassemble, listings_in
from tokenmill.asm.decompilation.records import every_record
from tokenmill.core.errors import RecordError, TokenmillError

_BINARY_STARTS = (b"\x7fELF", b"!<arch>\n", b"MZ\x90", b"\xcf\xfa\xed\xfe")
_LISTING_FIELDS = ("input_asm_prompt", "asm", "text")
_LABEL_FIELDS = ("task_id", "type", "name", "source_file", "opt")
_HEADING = re.compile(r"^<(.+)>:$", re.MULTILINE)
_MACHINE_CODE = re.compile(r"^([0-9a-f]+:\t)(?:[0-9a-f]{2,8}\b *)+(?:\t|$)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Listing(NamedTuple):
    """One function's assembly. `labels` are the fields that name it, and its answer."""

    labels: dict[str, Any]
    asm: str


def read_listings(source: str | Path, func0: bool) -> Iterator[Listing]:
    if _is_binary(Path(source)):
        try:
            listings = disassemble(source, func0=func0)
        except RecordError as error:
            raise TokenmillError(
                f"{source} was {error}. Give a whole file, for a processor that objdump knows."
            ) from None
        yield from (Listing({"name": name}, asm) for name, asm in listings.items())
        return
    for record in every_record(source):
        try:
            asm = record.fields[record.text_field(_LISTING_FIELDS)]
        except RecordError as error:
            raise TokenmillError(
                f"{source}, line {record.line}: {error}. "
                f"Each record needs its assembly in one of {', '.join(_LISTING_FIELDS)}."
            ) from None
        labels = {name: record.fields[key] for name in _LABEL_FIELDS if (key := record.find(name))}
        yield from [Listing(labels, asm)] if labels else _divide(asm, func0)


def _is_binary(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8).startswith(_BINARY_STARTS)


def _divide(text: str, func0: bool) -> Iterator[Listing]:
    """The functions of objdump's own output, or of a listing where each starts at `<name>:`."""
    # Text copied from a terminal or a page has colours, hard spaces and indents.
    plain = _COLOUR.sub("", text).replace("\xa0", " ")
    text = "".join(line.strip(" ").rstrip() + "\n" for line in plain.splitlines() if line.strip())
    if dumped := listings_in(_MACHINE_CODE.sub(r"\1", text), func0=func0):
        yield from (Listing({"name": name}, asm) for name, asm in dumped.items())
        return
    _, *parts = _HEADING.split(text)
    if text and not parts:
        yield Listing({}, text)
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        yield Listing({"name": name}, f"<{name}>:{body}")


def select_functions(
    listings: list[Listing], wanted: Sequence[str] | None, source: str | Path
) -> list[Listing]:
    if not listings:
        raise TokenmillError(f"{source} has no functions. Give assembly, or a file with symbols.")
    if not wanted:
        return listings
    names = dict.fromkeys(str(item.labels["name"]) for item in listings if "name" in item.labels)
    if absent := [name for name in wanted if name not in names]:
        raise TokenmillError(
            f"{source} has no function {absent[0]!r}. "
            f"Give --function one of: {', '.join(list(names)[:20]) or '(none has a name)'}."
        )
    return [listing for listing in listings if listing.labels.get("name") in wanted]
