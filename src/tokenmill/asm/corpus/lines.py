"""`asm lines`: write a corpus as one instruction a line, for a SentencePiece trainer."""

import re
from collections.abc import Iterator
from typing import Annotated

import msgspec

from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFile, Where
from tokenmill.listings.prompt import LISTING_FIELDS
from tokenmill.runner.file_output import FileOutput
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.sources.records import Record, utf8

_NOT_AN_INSTRUCTION = re.compile(
    r"(?:[0-9a-f]+ )?<.*>:"  # a function's heading
    r"|[0-9a-f]{2}(?: [0-9a-f]{2})*"  # a long instruction's last bytes, wrapped by objdump
    r"|\..*"  # a label, a constant, or `...` for zeros that objdump has skipped
    r"|Disassembly of section .*|.*: +file format .*"  # objdump's own headings
    r"|"  # a blank line
)


class LinesSummary(msgspec.Struct):
    """What `asm.lines` wrote.

    Attributes:
        output: The path of the text file.
        records: How many input records were read, kept and rejected.
        instructions: The lines written.
        other_lines: The lines left out: headings, labels, constants, blanks and wrapped bytes.
        guesses: What reading had to guess about the input.
    """

    output: str
    records: RecordCounts
    instructions: int
    other_lines: int
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the report that the command line prints."""
        report = (
            f"Wrote {self.output}: {self.instructions:,} instructions from "
            f"{self.records.kept:,} records ({self.records.rejected:,} rejected). Left out "
            f"{self.other_lines:,} headings, labels, constants, blank lines and wrapped bytes."
        )
        return "\n".join([report, *guess_lines(self.guesses)])


@with_shared_help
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
    """Write assembly as plain text with one instruction per line, to train SentencePiece on.

    >>> lines("asm.jsonl", "lines.txt").instructions

    Args:
        inputs: Records of `asm build`, or of LLM4Decompile's corpus or benchmark.
        output: The file to write.
    """
    out = FileOutput(output, overwrite=overwrite)
    corpus = Corpus(
        inputs,
        CorpusOptions(encoding=encoding, where=where, strict=strict, max_rejected=max_rejected),
    )
    instruction_count = 0
    other_line_count = 0
    with out.open(inputs=corpus.locations), out.staged_file.open("wb") as file:
        for record in corpus.records():
            try:
                all_lines = [
                    line.strip()
                    for listing in _listings_of(record)
                    for line in listing.splitlines()
                ]
                kept = [line for line in all_lines if not _NOT_AN_INSTRUCTION.fullmatch(line)]
                file.write(utf8("".join(f"{line}\n" for line in kept)))
            except RecordError as error:
                corpus.reject(record, error)
                continue
            instruction_count += len(kept)
            other_line_count += len(all_lines) - len(kept)
        if not instruction_count:
            raise TokenmillError(
                "The input has no instructions. Give records with `asm`, as `asm build` writes, "
                "or with an `output` object of listings."
            )
        file.close()
        out.publish()
    return LinesSummary(
        output=str(out.path),
        records=corpus.counts,
        instructions=instruction_count,
        other_lines=other_line_count,
        guesses=corpus.guesses,
    )


def _listings_of(record: Record) -> Iterator[str]:
    """Yield the assembly texts in a record, or raise a RecordError if they are not text.

    A record of LLM4Decompile's corpus has one for each optimization level, in the object `output`.
    Any other record must have a single one, in a field such as `asm`.
    """
    listing_by_level = record.fields.get(record.find("output") or "")
    if not isinstance(listing_by_level, dict):
        yield record.fields[record.text_field(LISTING_FIELDS)]
    elif all(isinstance(listing, str | None) for listing in listing_by_level.values()):
        yield from filter(None, listing_by_level.values())
    else:
        raise RecordError("text is not a string", "a listing in 'output' is not text")
