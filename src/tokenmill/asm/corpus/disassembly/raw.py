"""Raw listings: objdump's instructions for each function, as LLM4Decompile's models expect them.

    <greet>:
    lea    0xef0(%rip),%rdi
    jmp    1030 <puts@plt>

`puts@plt` is a stub in the procedure linkage table (PLT), through which code calls a function of
another library. The address column, comments and the padding after a function are left out.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokenmill.asm.corpus.disassembly.elf import ElfSymbol
from tokenmill.asm.corpus.disassembly.objdump import (
    HEADING_LINE,
    INSTRUCTION_LINE,
    STARTUP_FUNCTIONS,
    TRAILING_COMMENT,
    DisassembledFunction,
)
from tokenmill.asm.corpus.disassembly.split_functions import group_split_parts
from tokenmill.asm.corpus.disassembly.stripped import dump_with_function_names
from tokenmill.asm.corpus.names import renamed_to_func0

# A line of the symbol table. Groups: the address, the section, the size and the name.
_SYMBOL_LINE = re.compile(r"([0-9a-f]+) .{7} (\S+)\t([0-9a-f]+) +(?:\S+ +)*(\S+)$")
# `3: R_X86_64_PLT32 puts-0x4`. Groups: the symbol, and the addend (an offset from it) if any.
_RELOCATION_LINE = re.compile(r"\t+ *[0-9a-f]+: R_\w+\t(.+?)(?:([-+]0x[0-9a-f]+))?$")
# The operand of a call or a jump: `1139 <f+0x10>`.
_BRANCH_TARGET = re.compile(r"[0-9a-f]+ <[^<>]+>$")
# The same anywhere in a listing. Groups: the address, the name and the offset, if any.
_TARGET = re.compile(r"([0-9a-f]+) <([^\s<>+@]+)(?:\+(0x[0-9a-f]+))?")
# objdump also prints headings for sections, for PLT stubs and for offsets from another symbol.
_NOT_A_FUNCTION = re.compile(r"^\.|@plt|[-+]0x")

# What objdump gives as the section of a symbol that another file defines.
_UNDEFINED_SECTION = "*UND*"
# The size of the distance in an x86 call or jump. The distance counts from its own end.
_DISPLACEMENT_BYTES = 4


class _DumpSymbol(NamedTuple):
    """An entry of the symbol table that objdump prints."""

    section: str
    address: int
    size: int


_UNDEFINED_SYMBOL = _DumpSymbol(_UNDEFINED_SECTION, 0, 0)


@dataclass
class _DumpPart:
    """The heading and instructions of a function or of a part such as `f.cold`, and its bounds."""

    lines: list[str]
    start: int
    end: int


def raw_functions(
    path: str | Path,
    *,
    func0: bool = False,
    timeout: float = 60,
    objdump: str = "objdump",
    warn_of_missed_code: bool = False,
) -> dict[str, DisassembledFunction]:
    """Disassemble an object file or a binary, and map each name to its listing and addresses.

    The listing is `<name>:` and then one of objdump's instructions a line, without the address
    column. Startup code and PLT stubs are left out. A second function of the same name has the key
    `name@address`, and one whose name was stripped is called `sub_ADDRESS`. `func0` renames each
    function to `func0` within its own text, but not in the keys.
    `warn_of_missed_code` warns if some of a stripped file's code is in no function that was found.

    Raises:
        RecordError: objdump cannot read the file, or took over `timeout` seconds.
    """
    dump = dump_with_function_names(path, timeout, objdump, warn_of_missed_code)
    if dump.recovered == []:
        return {}
    return raw_functions_in_dump(dump.text, func0=func0, recovered=dump.recovered or ())


def raw_functions_in_dump(
    dump: str, *, func0: bool = False, recovered: Sequence[ElfSymbol] = ()
) -> dict[str, DisassembledFunction]:
    """Map each function's name to its listing and addresses, given the text that objdump printed.

    Each listing is `<name>:` and then one instruction a line, followed by any parts such as
    `f.cold`. Startup code and PLT stubs are left out. A second function of the same name has the
    key `name@address`. Text that is not a dump gives an empty result.

    Args:
        dump: objdump's output, with no column of bytes, as with `--no-show-raw-insn`.
        func0: Whether to rename each function to `func0` within its own text, but not in the keys.
        recovered: The functions of a stripped file, whose sizes the dump lacks.
    """
    parts = _parse_dump(dump, recovered)
    names = {key: key.partition("@")[0] for key in parts}
    key_at = {(names[key], part.start): key for key, part in parts.items()}
    first_key_of = {name: key for key, name in reversed(names.items())}

    def references_of(key: str) -> set[str]:
        """Return the keys of the functions and parts that the code of the part `key` refers to."""
        keys = set()
        for address, name, offset in _TARGET.findall("\n".join(parts[key].lines)):
            if name in first_key_of:
                start = int(address, 16) - int(offset or "0", 16)
                keys.add(key_at.get((name, start), first_key_of[name]))
        return keys

    functions = {}
    for key, part_keys in group_split_parts(names, references_of).items():
        own_parts = [parts[part_key] for part_key in part_keys]
        listing = "".join(f"{line}\n" for part in own_parts for line in part.lines)
        if func0:
            listing = renamed_to_func0(listing)
        addresses = tuple(range(part.start, part.end) for part in own_parts)
        functions[key] = DisassembledFunction(listing, addresses)
    return functions


def _parse_dump(dump: str, recovered: Sequence[ElfSymbol]) -> dict[str, _DumpPart]:
    """Map each function in objdump's output to its lines. Parts such as `f.cold` stay separate.

    Startup code and PLT stubs are left out. A repeated name has the key `name@address`. A function
    ends where the dump's symbol table or `recovered` says, or else at the next heading.
    """
    symbols: dict[str, _DumpSymbol] = {}
    sizes = {(function.name, function.start): function.size for function in recovered}
    parts: dict[str, _DumpPart] = {}
    # The function that is being read, and its size in bytes, or 0 if that is unknown.
    part = _DumpPart([], 0, 0)
    size = 0
    for line in dump.split("\n"):
        if match := INSTRUCTION_LINE.match(line):
            address = int(match[1], 16)
            if not size:
                part.end = address + 1
            # Past the function's end there is only the padding before the next one.
            if address < part.end:
                part.lines.append(TRAILING_COMMENT.sub("", match[2]).rstrip())
        elif match := HEADING_LINE.match(line):
            start = int(match[1], 16)
            name = match[2].partition("@@")[0]  # A symbol's version follows `@@`.
            size = sizes.get((name, start), 0)
            part = _DumpPart([f"<{name}>:"], start, start + size)
            if name not in STARTUP_FUNCTIONS and not _NOT_A_FUNCTION.search(match[2]):
                # Static functions of different source files may share a name.
                key = f"{name}@{start:x}" if name in parts else name
                parts[key] = part
        elif match := _RELOCATION_LINE.match(line):
            if part.lines:
                addend = int(match[2] or "0", 16)
                part.lines[-1] = _with_relocated_target(part.lines[-1], match[1], addend, symbols)
        elif match := _SYMBOL_LINE.match(line):
            name = match[4]
            symbol = _DumpSymbol(match[2], int(match[1], 16), int(match[3], 16))
            symbols[name] = symbol
            if symbol.size:
                sizes[name, symbol.address] = symbol.size
    return parts


def _with_relocated_target(
    instruction: str, symbol_name: str, addend: int, symbols: dict[str, _DumpSymbol]
) -> str:
    """Return a call or jump of an object file with its real target, as if the file were linked.

    Before linking, objdump shows the next instruction as the target, and only the relocation, which
    is `symbol_name` plus `addend`, has the real one. Other instructions are left unchanged.

    `symbols` is the dump's symbol table, by name. A target that is absent from it, or undefined, is
    shown as `<name@plt>`.
    """
    target = _BRANCH_TARGET.search(instruction)
    if not target:
        return instruction
    mnemonic = instruction[: target.start()]
    symbol = symbols.get(symbol_name, _UNDEFINED_SYMBOL)
    if symbol.section == _UNDEFINED_SECTION:
        shown_address = target[0].split()[0]
        return f"{mnemonic}{shown_address} <{symbol_name}@plt>"
    if symbol_name != symbol.section:
        return f"{mnemonic}{symbol.address:x} <{symbol_name}>"
    # The relocation names only a section, so look for the function at that offset in it.
    address = addend + _DISPLACEMENT_BYTES
    for name, (section, start, size) in symbols.items():
        if section == symbol.section and start <= address < start + size:
            offset = f"+{address - start:#x}" if address > start else ""
            return f"{mnemonic}{address:x} <{name}{offset}>"
    return instruction
