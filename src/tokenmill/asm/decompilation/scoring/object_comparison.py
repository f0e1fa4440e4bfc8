"""Tell whether two object files have the same code for a function, and if not, how close it is.

Labelled listings are compared, since they show constants' values and do not depend on addresses.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from tokenmill.asm.corpus.disassembly.elf import ElfImage, ElfSymbol
from tokenmill.asm.corpus.disassembly.labelled import labelled_functions
from tokenmill.asm.corpus.disassembly.objdump import listings_of
from tokenmill.asm.corpus.disassembly.raw import raw_functions
from tokenmill.asm.corpus.names import base_name

# A word of a listing that is no register, immediate or label. Every symbol's name is among them.
_POSSIBLE_SYMBOL = re.compile(r"(?<![\w%$.])[A-Za-z_][\w$.]*")
# `.L3` or `.LC3`. The group leaves out the number.
_NUMBERED_LABEL = re.compile(r"(\.LC?)\d+")
_LONGEST_LINE_SHOWN = 120


class ObjectFile:
    """An x86-64 object file in memory.

    It is disassembled when its code is first asked for, which may raise a RecordError.

    Attributes:
        content: The file's bytes.
    """

    def __init__(self, content: bytes, objdump: str) -> None:
        """Keep the file's bytes, and the name or path of the program that will disassemble them."""
        self.content = content
        self._objdump = objdump

    @contextmanager
    def _as_file(self) -> Iterator[str]:
        """Yield the path of a temporary file that has the object file's bytes."""
        with tempfile.NamedTemporaryFile(prefix="tokenmill-", suffix=".o") as file:
            Path(file.name).write_bytes(self.content)
            yield file.name

    @cached_property
    def _listings_and_image(self) -> tuple[dict[str, str], ElfImage]:
        with self._as_file() as path:
            return listings_of(labelled_functions(path, objdump=self._objdump)), ElfImage(path)

    @property
    def image(self) -> ElfImage:
        """The file's sections and symbols."""
        return self._listings_and_image[1]

    @property
    def listings(self) -> dict[str, str]:
        """Each function's labelled listing, by its name."""
        return self._listings_and_image[0]

    def raw_listings(self) -> dict[str, str]:
        """Disassemble the file in the raw form, and return each function's listing by its name."""
        with self._as_file() as path:
            return listings_of(raw_functions(path, objdump=self._objdump))

    def dependencies_of(self, function: str) -> dict[str, object]:
        """Return the callees' code and the static variables' values on which `function` depends.

        The callees are this file's other functions that it reaches, directly or not. The variables
        are those declared inside any of these functions. Each key is a phrase for a message, such
        as `the code of helper`. The values are only for comparing with another file's.
        """
        listings, image = self._listings_and_image
        reached = [function]
        mentioned: set[str] = set()
        for caller in reached:  # A breadth-first search: the list grows during the loop.
            _, _, body = listings[caller].partition("\n")
            names = set(_POSSIBLE_SYMBOL.findall(body))
            reached += sorted(name for name in names if name in listings and name not in reached)
            mentioned |= names

        initial_values = defaultdict(list)
        for symbol in image.symbols:
            # A function's static variable has a symbol such as `count.0`, and is listed as `count`.
            if symbol.is_function or "." not in symbol.name:
                continue
            name = base_name(symbol.name)
            if name in mentioned or symbol.name in mentioned:
                initial_values[name].append(_initial_value(image, symbol))

        dependencies: dict[str, object] = {}
        for callee in reached[1:]:
            dependencies[f"the code of {callee}"] = listings[callee]
        for name, values in initial_values.items():
            dependencies[f"the first value of {name}"] = sorted(values)
        return dependencies


def first_difference(original: ObjectFile, answer: ObjectFile, function: str) -> str | None:
    """Describe how a function's code first differs in two object files, or return None if equal.

    Both files must define it. Its assembly is compared first, and the result then quotes the
    answer's line and the original's. After that come the functions and static variables that it
    depends on, with a result such as `the code of helper`.
    """
    original_lines = original.listings[function].splitlines()
    answer_lines = answer.listings[function].splitlines()
    for expected, actual in zip_longest(original_lines, answer_lines, fillvalue="the end"):
        if expected != actual:
            return f"{quote_line(actual)} for {quote_line(expected)}"
    in_original = original.dependencies_of(function)
    in_answer = answer.dependencies_of(function)
    for description in in_original | in_answer:
        if in_original.get(description) != in_answer.get(description):
            return description
    return None


def listing_similarity(first: str, second: str) -> float:
    """Return how alike two functions' assembly texts are, from 0 to 1 (the same).

    This is twice the length of their lines' longest common subsequence, over the number of lines in
    both. Each text's first line, its heading, is ignored. So are the numbers in labels such as
    `.L3`, since one more jump changes them all.
    """
    first_lines = _NUMBERED_LABEL.sub(r"\1", first).splitlines()[1:]
    second_lines = _NUMBERED_LABEL.sub(r"\1", second).splitlines()[1:]
    line_count = len(first_lines) + len(second_lines)
    if not line_count:
        return 1.0
    return 2 * _longest_common_subsequence(first_lines, second_lines) / line_count


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """Return the length of the longest common subsequence of two lists of lines.

    For speed, a whole row of the usual dynamic-programming table is held in the bits of one
    integer. Bit i is 0 where the length grows at `first[i]`.
    """
    positions_of: dict[str, int] = defaultdict(int)  # a bit for each place of a line in `first`
    for index, line in enumerate(first):
        positions_of[line] |= 1 << index
    all_bits = (1 << len(first)) - 1
    row = all_bits
    for line in second:
        matches = row & positions_of[line]
        row = ((row + matches) | (row - matches)) & all_bits
    return len(first) - row.bit_count()


def quote_line(line: str) -> str:
    """Return a listing's line in backticks for a message, with single spaces and cut short."""
    return f"`{' '.join(line.split())[:_LONGEST_LINE_SHOWN]}`"


def _initial_value(image: ElfImage, variable: ElfSymbol) -> str:
    """Return a text that is equal for two variables with the same initial value, in any files.

    It has the variable's bytes, and for each pointer in it the name or string that it leads to.
    """
    pointers: list[tuple[int, str, object]] = []
    for address, relocation in sorted(image.relocations.items()):
        if not variable.start <= address < variable.end:
            continue
        offset = address - variable.start
        if relocation.name or relocation.address is None:
            pointers.append((offset, relocation.name, relocation.addend))
            continue
        target = relocation.address + relocation.addend
        if symbol := image.symbol_at(target):
            pointers.append((offset, base_name(symbol.name), target - symbol.start))
        else:
            pointers.append((offset, "", image.read_string(target)))
    return repr((variable.size, image.read(variable.start, variable.size), pointers))
