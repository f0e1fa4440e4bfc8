"""The cleaned listing of each function in an object file or a binary."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import TypeVar

from tokenmill.asm.corpus.programs import capture, require_program, run_program

BENCHMARK_NAME = "func0"

# What the linker adds to every program.
STARTUP = {
    "_init",
    "_fini",
    "_start",
    "__do_global_dtors_aux",
    "_dl_relocate_static_pie",
    "call_weak_fn",
    "deregister_tm_clones",
    "frame_dummy",
    "register_tm_clones",
}
_COLD = r"\.cold(?:\.\d+)?"
_NAMED = re.compile(r" <([^\s<>+@]+)")
_SYMBOL = re.compile(r"([0-9a-f]+) .{7} (\S+)\t([0-9a-f]+) +(?:\S+ +)*(\S+)$")
HEADING = re.compile(r"([0-9a-f]+) <(.+)>:$")
INSTRUCTION = re.compile(r" *([0-9a-f]+):\t(.+)")
_RELOCATION = re.compile(r"\t+ *[0-9a-f]+: R_\w+\t(.+?)(?:([-+]0x[0-9a-f]+))?$")
_TARGET = re.compile(r"[0-9a-f]+ <[^<>]+>$")
# On Arm a `#` with no space after it starts a number, not a comment.
COMMENT = re.compile(r"\s+(?:#|//|;|@)(?: .*)?$")

Key = TypeVar("Key")
Symbols = dict[str, tuple[str, int, int]]


def disassemble(
    path: str | Path, *, func0: bool = False, timeout: float = 60, objdump: str = "objdump"
) -> dict[str, str]:
    """Map each function's name to its listing: `<name>:`, then one instruction a line.

    With `func0`, each listing calls its own function `func0`. A file that objdump cannot read
    raises a RecordError.
    """
    dump = dump_of(path, timeout, objdump)
    if "SYMBOL TABLE:\nno symbols" in dump:
        # A stripped library still says where the functions that it exports end.
        exported = capture([objdump, "--dynamic-syms", os.path.abspath(path)], timeout)[1]
        dump = exported.decode(errors="replace") + dump
    return listings_in(dump, func0=func0)


def dump_of(path: str | Path, timeout: float, objdump: str) -> str:
    require_program(objdump, "Install binutils (on Debian: apt install binutils).")
    options = ["--disassemble", "--disassemble-zeroes", "--syms", "--reloc", "--no-show-raw-insn"]
    command = [objdump, *options, os.path.abspath(path)]
    return run_program(command, timeout=timeout, failure="not disassembled")


def listings_in(dump: str, *, func0: bool = False) -> dict[str, str]:
    """The same from what `objdump --no-show-raw-insn` has printed."""
    parts = _parse(dump)
    names = {key: key.partition("@")[0] for key in parts}
    keys = {name: key for key, name in reversed(names.items())}

    def named_in(key: str) -> set[str]:
        return {keys[name] for name in _NAMED.findall(parts[key]) if name in keys}

    listings = {
        key: "".join(parts[half] for half in halves)
        for key, halves in with_halves(names, named_in).items()
    }
    if func0:
        return {key: _rename(listing, names[key]) for key, listing in listings.items()}
    return listings


def with_halves(
    names: Mapping[Key, str], reached_from: Callable[[Key], Set[Key]]
) -> dict[Key, list[Key]]:
    """For each function, itself and then the parts that the compiler has split off it.

    Those are named like `f.cold` or `f.part.0`. A part belongs to the function of its name that
    reaches it. Without one, it stands alone.
    """
    families = defaultdict(list)
    for key, name in names.items():
        families[name.partition(".")[0]].append(key)
    whole: dict[Key, list[Key]] = {}
    taken: set[Key] = set()
    for family in families.values():
        spellings = [names[key] for key in family]
        for key in sorted(family, key=lambda key: names[key].count(".")):
            if key in taken:
                continue
            whole[key] = parts = [key]
            for part in parts:  # which grows
                for other in family:
                    if other in parts or not names[other].startswith(f"{names[key]}."):
                        continue
                    # Only a jump table may lead to a cold half, so its name has to be enough.
                    is_cold = re.fullmatch(rf"{re.escape(names[part])}{_COLD}", names[other])
                    if (is_cold and spellings.count(names[part]) == 1) or other in reached_from(
                        part
                    ):
                        parts.append(other)
            taken.update(parts)
    return {key: whole[key] for key in names if key in whole}


def _rename(listing: str, name: str) -> str:
    own = "|".join(map(re.escape, (name, name.partition(".")[0])))
    return re.sub(rf"<(?:{own})(?=[>+@.-])", f"<{BENCHMARK_NAME}", listing)


def _parse(dump: str) -> dict[str, str]:
    symbols: Symbols = {}
    functions: dict[str, list[str]] = {}
    lines: list[str] = []
    end: int | None = None
    for line in dump.split("\n"):
        if found := INSTRUCTION.match(line):
            # Past the function's size there is only the padding before the next one.
            if end is None or int(found[1], 16) < end:
                lines.append(COMMENT.sub("", found[2]).rstrip())
        elif found := HEADING.match(line):
            start, name = int(found[1], 16), found[2].partition("@@")[0]
            _, address, size = symbols.get(name, ("", 0, 0))
            end = start + size if size and address == start else None
            lines = [f"<{name}>:"]
            if name not in STARTUP and not re.search(r"^\.|@plt|[-+]0x", found[2]):
                # Static functions of different source files may share a name.
                functions[f"{name}@{start:x}" if name in functions else name] = lines
        elif (found := _RELOCATION.match(line)) and lines:
            if target := _TARGET.search(lines[-1]):
                named = _name_target(found[1], int(found[2] or "0", 16), target[0], symbols)
                lines[-1] = lines[-1][: target.start()] + named
        elif found := _SYMBOL.match(line):
            symbols[found[4]] = (found[2], int(found[1], 16), int(found[3], 16))
    return {name: "\n".join(lines) + "\n" for name, lines in functions.items()}


def _name_target(symbol: str, addend: int, written: str, symbols: Symbols) -> str:
    """Name the target of a call in an object file, where its address is still blank."""
    section, address, _ = symbols.get(symbol, ("*UND*", 0, 0))
    if section == "*UND*":
        return f"{written.split()[0]} <{symbol}@plt>"
    if symbol != section:
        return f"{address:x} <{symbol}>"
    # An x86 displacement counts from its own end, four bytes on.
    address = addend + 4
    for name, (home, start, size) in symbols.items():
        if home == section and start <= address < start + size:
            return f"{address:x} <{name}{f'+{address - start:#x}' if address > start else ''}>"
    return written
