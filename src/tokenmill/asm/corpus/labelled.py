"""Listings with labels in place of addresses, followed by the constants that they read.

    <func0>:
    test   %esi,%esi
    jle    .L1
    mulsd  .LC1(%rip),%xmm0
    .L1:
    ret
    .LC1: .double 2.54

Only what a linked file still knows decides a datum's type and length, so an object file gives the
same text: the instruction that reads it, its symbol if it has one, and where the next datum starts.
"""

import re
from bisect import bisect_left, bisect_right
from pathlib import Path

from tokenmill.asm.corpus.constants import Access, access_of, is_text, numbers, string
from tokenmill.asm.corpus.disassemble import BENCHMARK_NAME, STARTUP, dump_of, with_halves
from tokenmill.asm.corpus.elf import Image, Symbol
from tokenmill.asm.corpus.references import (
    Instruction,
    Reference,
    Target,
    instructions_in,
    is_address,
    target_of,
)
from tokenmill.core.listings import PADDING

_COMPUTED_JUMP = re.compile(r"\bjmp +\*")
_OWN_NAME = re.compile(r"__(?:func|FUNCTION|PRETTY_FUNCTION)__\.")
_POINTERS = ("64", "RELATIVE")
# In place of a suffix, it marks the targets of a jump table.
_CASE = "case"
# How far ahead to look for the instruction that uses a register.
_NEARBY = 12


def labelled_listings(
    path: str | Path, *, func0: bool = False, timeout: float = 60, objdump: str = "objdump"
) -> dict[str, str]:
    """Map each function of an x86-64 ELF file to its labelled listing, or raise a RecordError."""
    image = Image(path)
    code = _Code(image, instructions_in(dump_of(path, timeout, objdump), image))
    names = {symbol: symbol.name for symbol in image.symbols if symbol.is_function}
    listings: dict[str, str] = {}
    for symbol, parts in with_halves(names, code.reached_from).items():
        if symbol.name not in STARTUP and code.of(symbol):
            # Static functions of different source files may share a name.
            key = f"{symbol.name}@{symbol.start:x}" if symbol.name in listings else symbol.name
            listings[key] = _Function(code, parts, func0).text()
    return listings


class _Code:
    """All the instructions of an image, and the addresses at which a datum starts."""

    def __init__(self, image: Image, instructions: list[Instruction]) -> None:
        self.image, self._instructions = image, instructions
        self._addresses = [each.address for each in instructions]
        targets = [reference.target for each in instructions for reference in each.references]
        targets += (
            target_of(each) for each in image.relocations.values() if each.kind in _POINTERS
        )
        starts = {target.address for target in targets if target.address is not None}
        starts.update(symbol.start for symbol in image.symbols)
        self._starts = sorted(starts | {section.end for section in image.sections})

    def end_of(self, function: Symbol) -> int:
        if function.size:
            return function.end
        following, section = (
            self.image.symbol_after(function.start),
            self.image.section_at(function.start),
        )
        end = section.end if section else function.start
        return min(end, following.start) if following else end

    def of(self, function: Symbol) -> list[Instruction]:
        first = bisect_left(self._addresses, function.start)
        return self._instructions[first : bisect_left(self._addresses, self.end_of(function))]

    def reached_from(self, function: Symbol) -> set[Symbol]:
        places = (each.target.address for line in self.of(function) for each in line.references)
        return set(filter(None, map(self.image.symbol_at, filter(None, places))))

    def room(self, address: int) -> int:
        """The bytes from an address to the next datum."""
        index = bisect_right(self._starts, address)
        return self._starts[index] - address if index < len(self._starts) else 0

    def pointer(self, address: int) -> Target | None:
        relocation = self.image.relocations.get(address)
        if relocation and relocation.kind in _POINTERS:
            return target_of(relocation)
        value = int.from_bytes(self.image.read(address, 8), "little")
        if self.image.has_fixed_addresses and is_address(self.image, value):
            return Target(value)
        return None


# A directive with its values, or a directive and the targets and numbers that it lists.
_Datum = str | tuple[str, tuple[Target | int, ...]]


class _Function:
    """Writes one listing. `parts` are the function and the halves that were split off it."""

    def __init__(self, code: _Code, parts: list[Symbol], func0: bool) -> None:
        self._code, self._image, self._parts, self._func0 = code, code.image, parts, func0
        self._name = parts[0].name
        self._lines: list[Instruction] = []
        # For each address in the function, the line that it leads to once padding is gone.
        self._places: dict[int, int] = {}
        for part in parts:
            for instruction in code.of(part):
                self._places[instruction.address] = len(self._lines)
                if not PADDING.match(instruction.text):
                    self._lines.append(instruction)
        # A case that cannot happen leads to a part's end.
        self._ends = {code.end_of(part): len(self._lines) for part in parts}
        self._has_tables = any(_COMPUTED_JUMP.search(line.text) for line in self._lines)
        self._labelled: set[int] = set()
        self._data: dict[_Datum, str] = {}
        self._unnamed: dict[int, str] = {}

    def text(self) -> str:
        body = [self._instruction(index) for index in range(len(self._lines))]
        data: list[str] = []
        while len(data) < len(self._data):  # a table of pointers brings in more
            data += [self._datum(*each) for each in list(self._data.items())[len(data) :]]
        labels = {place: f".L{number}" for number, place in enumerate(sorted(self._labelled), 1)}
        for place in reversed(labels):
            body.insert(place, f"{labels[place]}:")
        text = "\n".join([f"<{self._shown(self._name)}>:", *body, *data, ""])
        return re.sub("\0(\\d+)\0", lambda found: labels[int(found[1])], text)

    def _instruction(self, index: int) -> str:
        line = self._lines[index]
        pieces, done = [], 0
        for reference in line.references:
            written = self._branch(line, reference.target) if reference.is_branch else None
            pieces += [
                line.text[done : reference.span[0]],
                written or self._operand(index, reference),
            ]
            done = reference.span[1]
        return "".join(pieces) + line.text[done:]

    def _label(self, address: int) -> str:
        """A stand-in, since labels are numbered only once all are known."""
        place = self._places.get(address, self._ends.get(address, 0))
        self._labelled.add(place)
        return f"\0{place}\0"

    def _branch(self, line: Instruction, target: Target) -> str:
        address = -1 if target.address is None else target.address
        recursion = address == self._parts[0].start and "call" in line.text.partition("<")[0]
        symbol = self._image.symbol_at(address)
        if (address in self._places and not recursion) or (address in self._ends and not symbol):
            return self._label(address)
        return f"<{self._named(target)}>"

    def _operand(self, index: int, reference: Reference) -> str:
        text, (start, end) = self._lines[index].text, reference.span
        is_read = text[start - 1] != "$" and not re.match(r"\((?!%rip)", text[end:])
        direct = access_of(text) if is_read else None
        if direct and self._becomes_float(index):
            direct = direct._replace(is_float=True)
        if text[start - 1] != "$" and not is_read:
            return self._value(reference.target, None, access_of(text))
        return self._value(reference.target, direct, direct or self._later_access(index))

    def _uses(self, index: int) -> list[str]:
        """The next instructions that name the register which this one fills."""
        filled = re.search(r",%[re](\w+?)d?$", self._lines[index].text)
        if not filled:
            return []
        register = re.compile(rf"%[re]{filled[1]}d?\b")
        following = (line.text for line in self._lines[index + 1 : index + 1 + _NEARBY])
        return [text for text in following if register.search(text)]

    def _becomes_float(self, index: int) -> bool:
        """Compilers move some floating-point constants through an integer register."""
        return any(re.match(r"v?mov[dq] +%\w+,%xmm", text) for text in self._uses(index)[:1])

    def _later_access(self, index: int) -> Access | None:
        reads = (access_of(text) for text in self._uses(index)[:2] if "(" in text)
        return next(filter(None, reads), None)

    def _value(self, target: Target, direct: Access | None, element: Access | None) -> str:
        """A label or a name. `direct` is what is read there, `element` what an array holds."""
        address = target.address
        if address is None or target.suffix:
            return self._named(target)
        if address in self._places and address != self._parts[0].start:
            return self._label(address)
        section, symbol = self._image.section_at(address), self._symbol(target)
        if not section or section.is_code or not section.is_constant:
            return self._named(target)
        # A dot marks what the compiler made, or what the function itself defines.
        if symbol and "." not in symbol.name:
            return self._named(target)
        if symbol:
            datum = self._array(symbol.start, symbol.size, element, symbol.name)
        elif direct:
            size = direct.width * direct.count
            datum = self._pointers(address, size) or numbers(
                self._image.read(address, size), direct
            )
        else:
            datum = self._anonymous(address, element)
        label = self._data.setdefault(datum, f".LC{len(self._data) + 1}")
        return label + _offset(address - symbol.start if symbol else 0)

    def _symbol(self, target: Target) -> Symbol | None:
        assert target.address is not None
        return self._image.symbol_at(target.address - (target.offset if target.name else 0))

    def _named(self, target: Target) -> str:
        name, offset = target.name, target.offset
        if not name and target.address is not None:
            symbol = self._image.symbol_at(target.address) or self._beside(target.address)
            if symbol is None:
                return self._unnamed.setdefault(target.address, f"unnamed{len(self._unnamed) + 1}")
            name, offset = symbol.name, target.address - symbol.start
        return f"{self._shown(name or 'unnamed')}{target.suffix}{_offset(offset)}"

    def _beside(self, address: int) -> Symbol | None:
        """The array that a loop's bound lies just outside of."""
        before, after = self._image.symbol_before(address), self._image.symbol_after(address)
        near = [(address - before.end, before)] if before else []
        near += [(after.start - address, after)] if after else []
        return min(((d, s) for d, s in near if d <= 64 and not s.is_function), default=(0, None))[1]

    def _shown(self, name: str) -> str:
        # The number of a function's static variable counts those of the whole file.
        name = re.sub(r"^(\w+)\.\d+$|\.localalias$", r"\1", name)
        stem, dot, rest = name.partition(".")
        if not self._func0 or stem != self._name.partition(".")[0]:
            return name
        return BENCHMARK_NAME if name == self._name else f"{BENCHMARK_NAME}{dot}{rest}"

    def _anonymous(self, address: int, element: Access | None) -> _Datum:
        room = self._code.room(address)
        if self._has_tables and (table := self._jump_table(address, room)):
            return table
        content = self._image.read(address, room).rstrip(b"\0")
        first = self._image.read(address, 1 << 20).partition(b"\0")[0]
        pointers = self._pointers(address, room - room % 8)
        wide = len(first) == 1 and len(content) > 4 and not any(content[1::4] + content[2::4])
        plain = len(first) >= len(content) or is_text(content.replace(b"\0", b""))
        if not pointers and not wide and (plain or (len(first) >= 4 and is_text(first))):
            return string(first)
        # What follows the last value may be padding, which depends on the linker.
        width = 8 if pointers else element.width if element and element.width != 10 else 4
        return pointers or numbers(content + bytes(-len(content) % width), element)

    def _array(self, address: int, size: int, element: Access | None, name: str) -> _Datum:
        content = self._image.read(address, size)
        if _OWN_NAME.match(name) and content[:-1].decode(errors="replace") in self._name.split("."):
            return string(self._shown(self._name).partition(".")[0].encode())
        if pointers := self._jump_table(address, size) or self._pointers(address, size):
            return pointers
        if (
            content.endswith(b"\0")
            and is_text(content[:-1])
            and (not element or element.width == 1)
        ):
            return string(content[:-1])
        return numbers(content, element)

    def _jump_table(self, address: int, room: int) -> _Datum | None:
        for directive, width, base in ((".quad", 8, 0), (".long", 4, address)):
            cases = []
            for at in range(address, address + room - width + 1, width):
                pointer = self._code.pointer(at) if width == 8 else None
                value = int.from_bytes(self._image.read(at, width), "little", signed=True)
                case = pointer.address if pointer else base + value
                if case not in self._places and case not in self._ends:
                    break
                cases.append(Target(case, suffix=_CASE))
            if len(cases) > 1:
                return directive, tuple(cases)
        return None

    def _pointers(self, address: int, size: int) -> _Datum | None:
        places = range(address, address + size - 7, 8)
        if not any(pointers := [self._code.pointer(at) for at in places]):
            return None
        values = (int.from_bytes(self._image.read(at, 8), "little") for at in places)
        return ".quad", tuple(each or value for each, value in zip(pointers, values, strict=True))

    def _datum(self, datum: _Datum, label: str) -> str:
        def shown(value: Target | int) -> str:
            if isinstance(value, int):
                return hex(value)
            if value.suffix == _CASE:
                return self._label(value.address or 0)
            return self._value(value, None, None)

        if isinstance(datum, str):
            return f"{label}: {datum}"
        return f"{label}: {datum[0]} {','.join(map(shown, datum[1]))}"


def _offset(offset: int) -> str:
    return f"{offset:+#x}" if offset else ""
