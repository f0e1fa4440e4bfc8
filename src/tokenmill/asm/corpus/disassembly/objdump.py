"""Run objdump, and recognize the lines of its output, which is called a dump.

SYMBOL TABLE:
0000000000000000 g     F .text  000000000000000e greet
Disassembly of section .text:
0000000000000000 <greet>:                                  a function's heading
   0:   lea    0x0(%rip),%rdi        # 7 <greet+0x7>       an instruction and a comment
                    3: R_X86_64_PC32    .LC0-0x4           a relocation in that instruction
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tokenmill.asm.corpus.programs import INSTALL_BINUTILS, require_program, run_checked

# Groups: the address and the name.
HEADING_LINE = re.compile(r"([0-9a-f]+) <(.+)>:$")
# Groups: the address and the instruction.
INSTRUCTION_LINE = re.compile(r" *([0-9a-f]+):\t(.+)")
# The comment after an instruction. On Arm, a `#` with no space after it starts a number instead.
TRAILING_COMMENT = re.compile(r"\s+(?:#|//|;|@)(?: .*)?$")

# The time limit for a whole program or library, which may be large.
WHOLE_BINARY_SECONDS = 600

# The C runtime's functions, which the linker adds to every program.
STARTUP_FUNCTIONS = {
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

_OPTIONS = ("--disassemble", "--disassemble-zeroes", "--syms", "--reloc", "--no-show-raw-insn")


class DisassembledFunction(NamedTuple):
    """A function's listing, and where its code is.

    Attributes:
        listing: Its assembly text, in either form.
        addresses: The addresses of its code, and then of each part such as `f.cold`. In an object
            file they count from the start of the section, as objdump and nm show them.
    """

    listing: str
    addresses: tuple[range, ...]


def listings_of(functions: Mapping[str, DisassembledFunction]) -> dict[str, str]:
    """Map the name of each of `functions` to its assembly text, without its addresses."""
    return {name: function.listing for name, function in functions.items()}


def run_objdump(path: str | Path, timeout: float, objdump: str) -> str:
    """Disassemble a file, and return objdump's text: symbols, instructions and relocations.

    `objdump` is the program to run, and `timeout` is in seconds.

    Raises:
        RecordError: objdump cannot read the file, or took too long.
        TokenmillError: objdump is not installed.
    """
    require_program(objdump, INSTALL_BINUTILS)
    command = [objdump, *_OPTIONS, os.path.abspath(path)]
    output = run_checked(command, timeout=timeout, failure_reason="not disassembled")
    # Listings are written as UTF-8, so any other bytes are replaced.
    return os.fsencode(output.stdout).decode(errors="replace")
