"""What lies at an address in constant data: a string, numbers, pointers or a jump table.

A file records no types. They are told from what a linked file still has, so that an object file
gives the same: the instruction that reads a datum, its symbol, and where the next one starts.
"""

from collections.abc import Container
from typing import NamedTuple

from tokenmill.asm.corpus.code import Code
from tokenmill.asm.corpus.constants import Access, is_text, numbers, string
from tokenmill.asm.corpus.elf import Symbol
from tokenmill.asm.corpus.references import Target

_LONGEST_STRING = 1 << 20


class Table(NamedTuple):
    """A datum that lists places. In a jump table, all are in the function itself."""

    directive: str
    values: tuple[Target | int, ...]
    of_jumps: bool = False


# Or else a directive with its values.
Datum = Table | str


class Data:
    """The constants of one function. `cases` are the places that its jump tables may lead to."""

    def __init__(self, code: Code, cases: Container[int]) -> None:
        self._code, self._image, self._cases = code, code.image, cases

    def read_by(self, address: int, access: Access) -> Datum:
        size = access.width * access.values
        return self._pointers(address, size) or numbers(self._image.read(address, size), access)

    def array(self, symbol: Symbol, element: Access | None) -> Datum:
        start, size = symbol.start, symbol.size
        if table := self._jump_table(start, size) or self._pointers(start, size):
            return table
        content, of_bytes = self._image.read(start, size), not element or element.width == 1
        if of_bytes and content.endswith(b"\0") and is_text(content[:-1]):
            return string(content[:-1])
        return numbers(content, element)

    def anonymous(self, address: int, element: Access | None) -> Datum:
        """What has no symbol, and of which only the address is taken."""
        first = self._image.read(address, _LONGEST_STRING).partition(b"\0")[0]
        if (section := self._image.section_at(address)) and section.has_only_strings:
            return string(first)
        room = self._code.room(address)
        if table := self._jump_table(address, room) or self._pointers(address, room):
            return table
        # Zeros after the last value may be padding, which depends on the linker.
        content = self._image.read(address, room).rstrip(b"\0")
        is_wide = len(content) > 4 and not any(content[1::4] + content[2::4] + content[3::4])
        if len(first) >= len(content) or (is_text(content.replace(b"\0", b"")) and not is_wide):
            return string(max(first, content, key=len))
        if len(first) >= 4 and is_text(first):
            return string(first)
        width = element.width if element and element.width != 10 else 4
        return numbers(content + bytes(-len(content) % width), element)

    def distances(self, start: int) -> Table | None:
        """clang lists strings by how far they are from the list."""
        content = self._image.read(start, self._code.room(start) & -4)
        places = [start + distance for distance in memoryview(content).cast("i") if distance]
        for place in places:
            section = self._image.section_at(place)
            if not section or section.is_code or start <= place < start + len(content):
                return None
        self._code.add_starts(places)
        return Table(".long", tuple(map(Target, places))) if places else None

    def _jump_table(self, address: int, room: int) -> Table | None:
        for directive, width, base in ((".quad", 8, 0), (".long", 4, address)):
            cases = []
            for at in range(address, address + room - width + 1, width):
                pointer = self._code.pointer(at) if width == 8 else None
                value = int.from_bytes(self._image.read(at, width), "little", signed=True)
                case = pointer.address if pointer else base + value
                if case is None or case not in self._cases:
                    break
                cases.append(case)
            if len(cases) > 1:
                return Table(directive, tuple(cases), of_jumps=True)
        return None

    def _pointers(self, address: int, size: int) -> Table | None:
        places = range(address, address + size - 7, 8)
        if not any(pointers := [self._code.pointer(at) for at in places]):
            return None
        values = (int.from_bytes(self._image.read(at, 8), "little") for at in places)
        return Table(".quad", tuple(a or b for a, b in zip(pointers, values, strict=True)))
