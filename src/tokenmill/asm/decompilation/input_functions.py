"""Read the functions to decompile, and get their assembly in the form that a model expects.

The input may be:

- an object file, a program or a library, stripped or not, which is disassembled in either form;
- a benchmark, whose tasks can be compiled again from their C to get the other form;
- the records of `asm build`, which have the form that they were built with;
- text: objdump's output, or listings that each start with a line such as `<func0>:`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.asm.corpus.compiler import ALL_LEVELS
from tokenmill.asm.corpus.disassembly.elf import ELF_MAGIC
from tokenmill.asm.corpus.disassembly.labelled import labelled_functions
from tokenmill.asm.corpus.disassembly.objdump import WHOLE_BINARY_SECONDS, DisassembledFunction
from tokenmill.asm.corpus.disassembly.raw import raw_functions, raw_functions_in_dump
from tokenmill.asm.corpus.names import renamed_to_func0
from tokenmill.asm.decompilation.records import (
    BENCHMARK_KEY_FIELDS,
    CORPUS_KEY_FIELDS,
    read_all_records,
)
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.progress import warn
from tokenmill.listings.forms import Form, form_of
from tokenmill.sources.guesses import Guess
from tokenmill.sources.records import Record

# The first bytes of an ELF file, a static library, a Windows program and a macOS one.
_BINARY_SIGNATURES = (ELF_MAGIC, b"!<arch>\n", b"MZ\x90", b"\xcf\xfa\xed\xfe")
# Where a record may have its listing, in order of preference. A plain text file gives `text`.
_INPUT_FIELDS = ("input_asm_prompt", "asm", "text")

# Unlike `HEADING`, this allows any name, such as one of C++ with spaces in it.
_ANY_HEADING = re.compile(r"^<(.+)>:$", re.MULTILINE)
# An instruction's address (the group), and then objdump's column of bytes: `1139:\t55 48 89\t`.
_ADDRESS_AND_BYTES = re.compile(r"^([0-9a-f]+:\t)(?:[0-9a-f]{2,8}\b *)+(?:\t|$)", re.MULTILINE)
_OBJDUMP_HEADING = re.compile(r"^(?:Disassembly of section .*|[0-9a-f]+ <.*>):$", re.MULTILINE)
_INTEL_SYNTAX = re.compile(r"\b(?:BYTE|[DQ]?WORD) PTR ")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class BenchmarkSource(NamedTuple):
    """A benchmark task's C, and the optimization level to compile it at."""

    c: str
    level: str


class InputFunction(NamedTuple):
    """One function to decompile.

    Attributes:
        key_fields: The fields that identify it, such as `name`. Its answer repeats them.
        asm: Its listing, as the input has it.
        to_compile: If that listing is not in the wanted form, the C from which to make one that is.
        addresses: The addresses of its code, and then of each part such as `f.cold`. Only a binary
            and objdump's output give them.
    """

    key_fields: dict[str, Any]
    asm: str
    to_compile: BenchmarkSource | None = None
    addresses: tuple[range, ...] = ()

    @property
    def name(self) -> str | None:
        """Its name in the input, whatever the model is shown. A benchmark's task has none."""
        name = self.key_fields.get("name")
        return None if name is None else str(name)

    def contains(self, address: int) -> bool:
        """Return True if `address` is known to be within the function's code."""
        return any(address in addresses for addresses in self.addresses)


def read_functions(
    path: str | Path, func0: bool, form: Form | None = None, guesses: set[Guess] | None = None
) -> Iterator[InputFunction]:
    """Yield the identifying fields and the assembly of each function in a file, to decompile.

    Args:
        path: A binary, a benchmark, the records of `asm build`, or a text file of assembly. A
            binary is recognized by its first bytes.
        func0: Whether to rename each function to `func0` in its own listing. A task that comes with
            `to_compile` is not renamed.
        form: The form of assembly that is wanted: `raw` or `labelled`. A binary is disassembled in
            it (raw for None). Text is never converted, but a benchmark's task in the other form
            comes with its C in `to_compile`, for the caller to compile.
        guesses: If given, this set gets each guess that was needed to read the file.

    Raises:
        TokenmillError: A binary cannot be disassembled, objdump's output names no function, or a
            record is unreadable or has no assembly.
    """
    if is_binary(Path(path)):
        yield from _functions_in_binary(path, func0, form)
        return
    for record in read_all_records(path, guesses):
        try:
            asm = record.fields[record.text_field(_INPUT_FIELDS)]
        except RecordError as error:
            raise TokenmillError(
                f"{path}, line {record.line}: {error}. "
                f"Each record needs its assembly in one of {', '.join(_INPUT_FIELDS)}."
            ) from None
        key_fields = _key_fields_of(record)
        c = record.fields.get(record.find("c_func") or "")
        level = key_fields.get("type")
        can_compile = isinstance(c, str) and level in ALL_LEVELS
        if form and can_compile and (form_of(asm) or "raw") != form:
            yield InputFunction(key_fields, asm, BenchmarkSource(str(c), str(level)))
        elif key_fields:
            yield InputFunction(key_fields, renamed_to_func0(asm) if func0 else asm)
        else:
            yield from _functions_in_text(asm, func0, path)


def require_form(
    functions: list[InputFunction], form: Form, path: str | Path, wanted_by: str
) -> None:
    """Raise a TokenmillError if a function's assembly is not in `form` (`raw` or `labelled`).

    A function passes if it has C to compile into that form, or if its form cannot be told. The
    message names `path` as the input, and starts with `wanted_by`, such as `--listing asks for`.
    """
    for function in functions:
        if function.to_compile:
            continue
        found = form_of(function.asm)
        if found not in (None, form):
            raise TokenmillError(
                f"{wanted_by} {form} listings, and {path} has {found} ones. Give the binary "
                "itself, a benchmark with c_func and type, or the records of "
                f"`asm build --listing {form}`. --listing {found} uses these as they are."
            )


def _key_fields_of(record: Record) -> dict[str, Any]:
    """Return the record's `task_id`, `type`, `name`, `source_file` and `opt`, where it has them.

    These identify a function to decompile. The result uses these lower-case names, however the
    record spells them.
    """
    key_fields = {}
    for name in (*BENCHMARK_KEY_FIELDS, *CORPUS_KEY_FIELDS):
        if own_name := record.find(name):
            key_fields[name] = record.fields[own_name]
    return key_fields


def is_binary(path: Path) -> bool:
    """Return True if `path` is a regular file that starts like compiled code."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8).startswith(_BINARY_SIGNATURES)


def _functions_in_binary(path: str | Path, func0: bool, form: Form | None) -> list[InputFunction]:
    """Disassemble a binary, and return each function's name, assembly and addresses.

    A `form` of None means `raw`. `func0` renames each function to `func0` within its own assembly.
    A file that cannot be disassembled raises a TokenmillError.
    """
    disassemble = labelled_functions if form == "labelled" else raw_functions
    try:
        functions = disassemble(
            path, func0=func0, timeout=WHOLE_BINARY_SECONDS, warn_of_missed_code=True
        )
    except RecordError as error:
        if error.reason == "not labelled":
            fix = "Give a whole x86-64 ELF file (`ar x` unpacks an archive), or --listing raw."
        else:
            fix = "Give a whole file, for a processor that objdump knows."
        raise TokenmillError(f"{path} was {error}. {fix}") from None
    return _as_input_functions(functions)


def _as_input_functions(functions: dict[str, DisassembledFunction]) -> list[InputFunction]:
    """Return disassembled functions, given by name, with `name` and `address` as their keys."""
    return [
        InputFunction({"name": name, "address": hex(addresses[0].start)}, asm, addresses=addresses)
        for name, (asm, addresses) in functions.items()
    ]


def _functions_in_text(text: str, func0: bool, path: str | Path) -> list[InputFunction]:
    """Return the functions in objdump's output, or in listings that each start with `<name>:`.

    `func0` renames each to `func0` in its own listing. `path` names the input in warnings, and in
    the TokenmillError for a dump that has no function.
    """
    # Text that was copied from a terminal or a web page has colours, hard spaces and indents.
    lines = _TERMINAL_COLOUR.sub("", text).replace("\xa0", " ").splitlines()
    text = "".join(line.strip(" ").rstrip() + "\n" for line in lines if line.strip())

    in_dump = raw_functions_in_dump(_ADDRESS_AND_BYTES.sub(r"\1", text), func0=func0)
    if not in_dump and _OBJDUMP_HEADING.search(text):
        raise TokenmillError(
            f"{path} is a dump that names no function, as that of a stripped binary. Give the "
            "binary itself, or put a line such as <func0>: above each function's code."
        )
    if _INTEL_SYNTAX.search(text):
        warn(f"{path} has Intel syntax, and `asm build` writes AT&T. Dump it without -M intel.")
    if not in_dump:
        functions = _split_at_headings(text)
        if func0:
            return [each._replace(asm=renamed_to_func0(each.asm)) for each in functions]
        return functions
    # objdump writes `<name@@Base>:` where it knows only the names that a library exports.
    if "@@Base>:" in text:
        warn(
            f"{path} is the dump of a stripped binary, so each listing runs on to the next "
            "exported function. Give the binary itself, which says where they end."
        )
    return _as_input_functions(in_dump)


def _split_at_headings(text: str) -> list[InputFunction]:
    """Split assembly text into functions, each of which starts at a line `<name>:`.

    Text before the first such line is dropped, and text with no such line is one nameless function,
    unless it is empty. A part such as `f.cold` is joined to the function `f` before it.
    """
    _, *names_and_bodies = _ANY_HEADING.split(text)
    if text and not names_and_bodies:
        return [InputFunction({}, text)]
    functions: list[InputFunction] = []
    for name, body in zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True):
        asm = f"<{name}>:{body}"
        if functions and name.startswith(f"{functions[-1].key_fields['name']}."):
            functions[-1] = functions[-1]._replace(asm=functions[-1].asm + asm)
        else:
            functions.append(InputFunction({"name": name}, asm))
    return functions
