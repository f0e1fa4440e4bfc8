"""The cleaned listing of each function in an object file or a binary."""

import os
import re
from pathlib import Path

from tokenmill.asm.corpus.programs import require_program, run_program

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
COLD = re.compile(r"\.cold(?:\.\d+)?$")
_SYMBOL = re.compile(r"([0-9a-f]+) .{7} (\S+)\t([0-9a-f]+) +(?:\S+ +)*(\S+)$")
HEADING = re.compile(r"([0-9a-f]+) <(.+)>:$")
INSTRUCTION = re.compile(r" *([0-9a-f]+):\t(.+)")
_RELOCATION = re.compile(r"\t+ *[0-9a-f]+: R_\w+\t(.+?)(?:([-+]0x[0-9a-f]+))?$")
_TARGET = re.compile(r"[0-9a-f]+ <[^<>]+>$")
# On Arm a `#` with no space after it starts a number, not a comment.
COMMENT = re.compile(r"\s+(?:#|//|;|@)(?: .*)?$")

Symbols = dict[str, tuple[str, int, int]]


def require_objdump() -> None:
    require_program("objdump", "Install binutils (on Debian: apt install binutils).")


def disassemble(path: str | Path, *, func0: bool = False, timeout: float = 60) -> dict[str, str]:
    """Map each function's name to its listing: `<name>:`, then one instruction a line.

    With `func0`, each listing calls its own function `func0`. A file that objdump cannot read
    raises a RecordError.
    """
    return listings_in(dump_of(path, timeout), func0=func0)


def dump_of(path: str | Path, timeout: float, objdump: str = "objdump") -> str:
    require_objdump()
    options = ["--disassemble", "--disassemble-zeroes", "--syms", "--reloc", "--no-show-raw-insn"]
    return run_program(
        [objdump, *options, os.path.abspath(path)], timeout=timeout, failure="not disassembled"
    )


def listings_in(dump: str, *, func0: bool = False) -> dict[str, str]:
    """The same from what `objdump --no-show-raw-insn` has printed."""
    listings = _parse(dump)
    if func0:
        return {name: _rename(listing, name) for name, listing in listings.items()}
    return listings


def _rename(listing: str, name: str) -> str:
    return re.sub(rf"<{re.escape(name)}(?=[>+@-]|\.cold[>+])", f"<{BENCHMARK_NAME}", listing)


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
            if name not in STARTUP and not re.search(r"^\.|@plt|[-+]0x", name):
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
