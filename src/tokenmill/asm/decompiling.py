"""`decompile run`: have a model turn assembly into C."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from tokenmill.asm.answers import every_record, require_free, write_answers
from tokenmill.asm.disassemble import disassemble, listings_in
from tokenmill.atomic import write_atomically
from tokenmill.errors import RecordError, TokenmillError, require_range
from tokenmill.progress import progress, warn
from tokenmill.records import decompile_prompt

_BINARY_STARTS = (b"\x7fELF", b"!<arch>\n", b"MZ\x90", b"\xcf\xfa\xed\xfe")
_LISTING_FIELDS = ("input_asm_prompt", "asm", "text")
_LABEL_FIELDS = ("task_id", "type", "name", "source_file", "opt")
_HEADING = re.compile(r"^<(.+)>:$", re.MULTILINE)
_MACHINE_CODE = re.compile(r"^([0-9a-f]+:\t)(?:[0-9a-f]{2,8}\b *)+(?:\t|$)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Decompiled(msgspec.Struct):
    output: str
    functions: int
    endings: dict[str, int]
    tokens: int
    seconds: float


class _Listing(NamedTuple):
    labels: dict[str, Any]
    asm: str


def decompile(
    model: str | Path,
    input: str | Path,
    output: str | Path,
    *,
    function: str | Sequence[str] | None = None,
    func0: bool = False,
    limit: int | None = None,
    max_new_tokens: int = 512,
    batch_size: int = 8,
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    overwrite: bool = False,
) -> Decompiled:
    """Decompile, greedily, each function of a benchmark, a listing, an object file or a binary.

    `function` picks functions by name. With `func0`, those of a binary or a dump are shown under
    that name. `output` is JSON Lines that `score` reads, or plain C if it ends in `.c`.
    """
    from tokenmill.model.generation import Generator
    from tokenmill.model.loading import require_training_libraries

    require_training_libraries()
    require_range("--max-new-tokens", max_new_tokens, 1)
    require_range("--batch-size", batch_size, 1)
    if limit is not None:
        require_range("--limit", limit, 1)
    require_free(output, overwrite, input)
    wanted = [function] if isinstance(function, str) else function
    listings = _select(list(_read_listings(input, func0)), wanted, input)[:limit]
    generator = Generator(model, precision)
    prompts = [decompile_prompt(listing.asm) for listing in listings]
    answers = [dict(listing.labels) for listing in listings]
    started = time.monotonic()
    with progress("decompile", len(prompts), "functions") as advance:
        for index, completion in generator.complete(
            prompts, max_new_tokens=max_new_tokens, batch_size=batch_size
        ):
            answers[index].update(
                c=completion.text, tokens=completion.tokens, ending=completion.ending
            )
            advance(1)
    if Path(output).suffix == ".c":
        source = "\n".join(answer["c"].strip() + "\n" for answer in answers)
        write_atomically(Path(output), source.encode())
    else:
        write_answers(Path(output), answers)
    endings = Counter(answer["ending"] for answer in answers)
    if too_long := endings["prompt too long"]:
        warn(f"{too_long:,} listings do not fit the model's context, and have an empty answer.")
    tokens = sum(answer["tokens"] for answer in answers)
    return Decompiled(str(output), len(answers), dict(endings), tokens, time.monotonic() - started)


def _read_listings(source: str | Path, func0: bool) -> Iterator[_Listing]:
    if _is_binary(Path(source)):
        try:
            listings = disassemble(source, func0=func0)
        except RecordError as error:
            raise TokenmillError(
                f"{source} was {error}. Give a whole file, for a processor that objdump knows."
            ) from None
        yield from (_Listing({"name": name}, asm) for name, asm in listings.items())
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
        yield from [_Listing(labels, asm)] if labels else _divide(asm, func0)


def _is_binary(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8).startswith(_BINARY_STARTS)


def _divide(text: str, func0: bool) -> Iterator[_Listing]:
    """The functions of objdump's own output, or of a listing where each starts at `<name>:`."""
    # Text copied from a terminal or a page has colours, hard spaces and indents.
    plain = _COLOUR.sub("", text).replace("\xa0", " ")
    text = "".join(line.strip(" ").rstrip() + "\n" for line in plain.splitlines() if line.strip())
    if dumped := listings_in(_MACHINE_CODE.sub(r"\1", text), func0=func0):
        yield from (_Listing({"name": name}, asm) for name, asm in dumped.items())
        return
    _, *parts = _HEADING.split(text)
    if text and not parts:
        yield _Listing({}, text)
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        yield _Listing({"name": name}, f"<{name}>:{body}")


def _select(
    listings: list[_Listing], wanted: Sequence[str] | None, source: str | Path
) -> list[_Listing]:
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
