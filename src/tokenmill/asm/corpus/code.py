"""All the instructions of a file, and the addresses at which they say that a datum starts."""

from bisect import bisect_left, bisect_right, insort

from tokenmill.asm.corpus.elf import Image, Symbol
from tokenmill.asm.corpus.references import Instruction, Target, is_address, target_of

_POINTERS = ("64", "RELATIVE")


class Code:
    def __init__(self, image: Image, instructions: list[Instruction]) -> None:
        self.image, self._instructions = image, instructions
        self._addresses = [each.address for each in instructions]
        targets = [reference.target for each in instructions for reference in each.references]
        targets += (
            target_of(each) for each in image.relocations.values() if each.kind in _POINTERS
        )
        starts = {target.address for target in targets if target.address is not None}
        # Where addresses are fixed, no relocation marks a pointer.
        for section in image.sections if image.has_fixed_addresses else ():
            if section.name.startswith((".rodata", ".data")):
                aligned = section.content[-section.start % 8 :]
                starts.update(memoryview(aligned[: len(aligned) & -8]).cast("Q"))
        starts.update(symbol.start for symbol in image.symbols)
        self._starts = sorted(starts | {section.end for section in image.sections})

    def end_of(self, function: Symbol) -> int:
        if function.size:
            return function.end
        following = self.image.symbol_after(function.start)
        section = self.image.section_at(function.start)
        end = section.end if section else function.start
        return min(end, following.start) if following else end

    def of(self, function: Symbol) -> list[Instruction]:
        first = bisect_left(self._addresses, function.start)
        return self._instructions[first : bisect_left(self._addresses, self.end_of(function))]

    def reached_from(self, function: Symbol) -> set[Symbol]:
        places = (each.target.address for line in self.of(function) for each in line.references)
        return set(filter(None, map(self.image.symbol_at, filter(None, places))))

    def add_starts(self, addresses: list[int]) -> None:
        for address in addresses:
            insort(self._starts, address)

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
