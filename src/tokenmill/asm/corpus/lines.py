"""`asm lines`: one instruction a line, as a SentencePiece trainer wants them."""

import re
from collections.abc import Iterator
from typing import Annotated

import msgspec

from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.options import Flag, OutputFile, Where
from tokenmill.runner.output import FileOutput
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.records import Record, RecordCounts, utf8

# A heading, or the bytes of a long instruction that objdump wrapped onto a line of their own.
_NOT_AN_INSTRUCTION = re.compile(
    r"(?:[0-9a-f]+ )?<.*>:|[0-9a-f]{2}(?: [0-9a-f]{2})*|\.\.\."
    r"|Disassembly of section .*|.*: +file format .*|"
)


class LinesSummary(msgspec.Struct):
    """What `lines` wrote. `other_lines` counts the headings, blank lines and wrapped bytes."""

    output: str
    records: RecordCounts
    instructions: int
    other_lines: int

    def describe(self) -> str:
        return (
            f"Wrote {self.output}: {self.instructions:,} instructions from "
            f"{self.records.kept:,} records ({self.records.rejected:,} rejected). Left out "
            f"{self.other_lines:,} headings, blank lines and wrapped bytes."
        )


def lines(
    inputs: Annotated[Inputs, Flag("FILE")],
    output: OutputFile,
    *,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
) -> LinesSummary:
    """Write one instruction a line, as a SentencePiece trainer wants them.

    >>> lines("asm.jsonl", "lines.txt").instructions

    Args:
        inputs: Records of `asm build`, or of LLM4Decompile's corpus or benchmark.
        output: The file to write.
        where: Keep only records that meet this Jinja condition, such as 'score >= 3'.
        encoding: The input's encoding, if not UTF-8 or UTF-16.
        strict: Stop at the first bad record.
        max_rejected: Fail when more than 20 records and more than this share are rejected.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    out = FileOutput(output, overwrite=overwrite)
    corpus = Corpus(
        inputs,
        CorpusOptions(encoding=encoding, where=where, strict=strict, max_rejected=max_rejected),
    )
    instructions = other_lines = 0
    with out.open(inputs=corpus.locations), out.staged_file.open("wb") as file:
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
        file.close()
        out.publish()
    return LinesSummary(str(out.path), corpus.counts, instructions, other_lines)


def _listings(record: Record) -> Iterator[str]:
    levels = record.fields.get(record.find("output") or "")
    if not isinstance(levels, dict):
        yield record.fields[record.text_field(("asm", "input_asm_prompt"))]
    elif all(isinstance(listing, str | None) for listing in levels.values()):
        yield from filter(None, levels.values())
    else:
        raise RecordError("text is not a string", "a listing in 'output' is not text")
