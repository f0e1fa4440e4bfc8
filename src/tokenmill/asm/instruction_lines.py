"""`asm lines`: one instruction a line, as a SentencePiece trainer wants them."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tokenmill.atomic import atomic_file
from tokenmill.errors import RecordError, TokenmillError
from tokenmill.records import Record, RecordCounts, utf8
from tokenmill.sources import Corpus
from tokenmill.sources.files import Inputs

# A heading, or the bytes of a long instruction that objdump wrapped onto a line of their own.
_NOT_AN_INSTRUCTION = re.compile(
    r"(?:[0-9a-f]+ )?<.*>:|[0-9a-f]{2}(?: [0-9a-f]{2})*|\.\.\."
    r"|Disassembly of section .*|.*: +file format .*|"
)


class LinesSummary(msgspec.Struct):
    output: str
    records: RecordCounts
    instructions: int
    other_lines: int


def lines(
    inputs: Inputs,
    output: str | Path,
    *,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
) -> LinesSummary:
    """Write the instructions in records of `build`, of the baseline or of the benchmark.

    Headings, blank lines and wrapped bytes are left out, and counted as `other_lines`.
    """
    output = Path(output)
    if output.is_dir():
        raise TokenmillError(f"{output} is a folder. Give -o a file, such as lines.txt.")
    if output.exists() and not overwrite:
        raise TokenmillError(f"{output} exists. Choose another file, or pass --overwrite.")
    corpus = Corpus(inputs, encoding=encoding, strict=strict, max_rejected=max_rejected)
    instructions = other_lines = 0
    with atomic_file(output) as file:
        for record in corpus.records():
            try:
                found = [line.strip() for text in _listings(record) for line in text.splitlines()]
                kept = [line for line in found if not _NOT_AN_INSTRUCTION.fullmatch(line)]
                file.write(utf8("".join(f"{line}\n" for line in kept)))
            except RecordError as error:
                corpus.reject(record, error)
                continue
            instructions += len(kept)
            other_lines += len(found) - len(kept)
        if not instructions:
            raise TokenmillError(
                "The input has no instructions. Give records with `asm`, as `asm build` writes, "
                "or with an `output` object of listings."
            )
    return LinesSummary(str(output), corpus.counts, instructions, other_lines)


def _listings(record: Record) -> Iterator[str]:
    levels = record.fields.get(record.find("output") or "")
    if not isinstance(levels, dict):
        yield record.fields[record.text_field(("asm", "input_asm_prompt"))]
    elif all(isinstance(listing, str | None) for listing in levels.values()):
        yield from filter(None, levels.values())
    else:
        raise RecordError("text is not a string", "a listing in 'output' is not text")
