"""Whether two object files have the same code for a function, and if not, how close it is."""

import re
import tempfile
from collections import defaultdict
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from tokenmill.asm.corpus.elf import Image, Symbol
from tokenmill.asm.corpus.labelled import labelled_listings

_NAME = re.compile(r"(?<![\w%$.])[A-Za-z_][\w$.]*")
_LABEL = re.compile(r"(\.LC?)\d+")


class Compiled:
    """An object file. It is disassembled when first asked about, which may raise a RecordError."""

    def __init__(self, content: bytes, objdump: str) -> None:
        self.content, self._objdump = content, objdump

    @cached_property
    def _read(self) -> tuple[dict[str, str], Image]:
        with tempfile.NamedTemporaryFile(prefix="tokenmill-", suffix=".o") as file:
            Path(file.name).write_bytes(self.content)
            return labelled_listings(file.name, objdump=self._objdump), Image(file.name)

    @property
    def listings(self) -> dict[str, str]:
        return self._read[0]

    def behind(self, name: str) -> dict[str, object]:
        """What decides a function's behaviour, and its listing only names.

        That is the code of the file's functions that it reaches, into which the compiler may have
        moved an argument, and the first values of their static variables.
        """
        listings, image = self._read
        reached, named = [name], set[str]()
        for function in reached:  # which grows
            names = set(_NAME.findall(listings[function].partition("\n")[2]))
            reached += sorted((names - {*reached}) & listings.keys())
            named |= names
        variables = defaultdict(list)
        for symbol in image.symbols:
            stem, dot, _ = symbol.name.partition(".")
            if dot and not symbol.is_function and not named.isdisjoint((stem, symbol.name)):
                variables[f"the first value of {stem}"].append(_value(image, symbol))
        return {
            **{f"the code of {each}": listings[each] for each in reached[1:]},
            **{what: sorted(values) for what, values in variables.items()},
        }


def difference(original: Compiled, answer: Compiled, name: str) -> str | None:
    """The first thing in which the function differs, if there is any."""
    lines = (each.listings[name].splitlines() for each in (original, answer))
    for wanted, got in zip_longest(*lines, fillvalue="the end"):
        if wanted != got:
            return f"`{' '.join(got.split())[:120]}` for `{' '.join(wanted.split())[:120]}`"
    before, after = original.behind(name), answer.behind(name)
    return next((what for what in before | after if before.get(what) != after.get(what)), None)


def similarity(first: str, second: str) -> float:
    """The share of two listings' lines that a longest common subsequence has, from 0 to 1.

    Labels' numbers do not count, since one more jump would change them all.
    """
    a, b = (_LABEL.sub(r"\1", listing).splitlines()[1:] for listing in (first, second))
    places: dict[str, int] = defaultdict(int)
    for index, line in enumerate(a):
        places[line] |= 1 << index
    # A row of the usual table, in the bits of one integer: a 0 is where the length grows.
    row = every = (1 << len(a)) - 1
    for line in b:
        matches = row & places[line]
        row = ((row + matches) | (row - matches)) & every
    return 2 * (len(a) - row.bit_count()) / (len(a) + len(b)) if a or b else 1.0


def _value(image: Image, variable: Symbol) -> str:
    """Its bytes, and for each pointer the name or the string that it leads to."""
    pointers = [
        (at - variable.start, each.name, each.addend)
        if each.name or each.address is None
        else (at - variable.start, *_pointed_at(image, each.address + each.addend))
        for at, each in sorted(image.relocations.items())
        if variable.start <= at < variable.end
    ]
    return repr((variable.size, image.read(variable.start, variable.size), pointers))


def _pointed_at(image: Image, address: int) -> tuple[str, object]:
    if symbol := image.symbol_at(address):
        return symbol.name.partition(".")[0], address - symbol.start
    return "", image.read(address, 1 << 20).partition(b"\0")[0]
