"""An x86-64 ELF file as one address space, whether or not it has been linked.

An object file's sections are laid end to end and its relocations are applied, so that the code
which labels listings need not know what kind of file it reads.
"""

from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_x64

from tokenmill.core.errors import RecordError

_KINDS = {number: name.removeprefix("R_X86_64_") for name, number in ENUM_RELOC_TYPE_x64.items()}
# Between the sections of an object file, so that an address just outside one is in no other.
_GAP = 1 << 16


class Section(NamedTuple):
    name: str
    start: int
    end: int
    content: bytearray
    is_code: bool
    is_constant: bool
    # Whether each datum there ends at its first zero. The linker forgets this.
    has_only_strings: bool


class Symbol(NamedTuple):
    name: str
    start: int
    size: int
    is_function: bool

    @property
    def end(self) -> int:
        return self.start + self.size


class Relocation(NamedTuple):
    """A blank for the linker: `addend` past the symbol `name`, which is at `address` if known.

    `kind` is the ABI's name without its prefix, such as PC32. A section's own symbol has no name.
    """

    kind: str
    name: str
    address: int | None
    addend: int


class Image:
    """The sections, symbols and relocations of a file. Raises a RecordError if it has none."""

    def __init__(self, path: str | Path) -> None:
        self.sections: list[Section] = []
        self.symbols: list[Symbol] = []
        self.thread_locals: list[Symbol] = []
        self.relocations: dict[int, Relocation] = {}
        with open(path, "rb") as file:
            if file.read(4) != b"\x7fELF":
                raise RecordError("not labelled", "it is not a single ELF file")
            try:
                self._read(ELFFile(file))
            except (ELFError, IndexError, OverflowError, MemoryError) as error:
                raise RecordError("not labelled", f"it is damaged: {error}") from None

    def section_at(self, address: int) -> Section | None:
        return next((each for each in self.sections if each.start <= address < each.end), None)

    def symbol_at(self, address: int) -> Symbol | None:
        """The symbol that covers an address."""
        symbol = self.symbol_before(address)
        return symbol if symbol and address < symbol.start + max(symbol.size, 1) else None

    def symbol_before(self, address: int) -> Symbol | None:
        index = bisect_right(self._starts, address)
        return self.symbols[index - 1] if index else None

    def symbol_after(self, address: int) -> Symbol | None:
        index = bisect_right(self._starts, address)
        return self.symbols[index] if index < len(self.symbols) else None

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes: fewer at the end of a section."""
        section = self.section_at(address)
        if section is None:
            return b""
        return bytes(section.content[address - section.start : address - section.start + size])

    def undefined_data(self) -> list[str]:
        """The variables of other files that an object file reaches directly."""
        blanks = self.relocations.values()
        return sorted(
            {each.name for each in blanks if each.kind == "PC32" and each.address is None} - {""}
        )

    def _read(self, elf: ELFFile) -> None:
        if elf["e_machine"] != "EM_X86_64" or elf.elfclass != 64:
            raise RecordError("not labelled", f"it is for {elf.get_machine_arch()}, not x86-64")
        self.is_linked = elf["e_type"] != "ET_REL"
        self.has_fixed_addresses = elf["e_type"] == "ET_EXEC"
        headers: list[Any] = list(elf.iter_sections())
        self._placed = dict(self._place(headers))
        self.sections = [each for each in self._placed.values() if each.end > each.start]
        tables = {
            index: list(header.iter_symbols())
            for index, header in enumerate(headers)
            if header["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM")
        }
        storage = next(elf.iter_segments("PT_TLS"), None)
        self._read_symbols([entry for table in tables.values() for entry in table], storage)
        for header in headers:
            if header["sh_type"] == "SHT_RELA":
                self._read_relocations(header, tables.get(header["sh_link"], []))
            elif header["sh_type"] == "SHT_RELR":
                for entry in header.iter_relocations():
                    value = int.from_bytes(self.read(entry["r_offset"], 8), "little")
                    self.relocations[entry["r_offset"]] = Relocation("RELATIVE", "", 0, value)

    def _place(self, headers: list[Any]) -> Iterator[tuple[int, Section]]:
        """The sections that a program has in memory, by their indices."""
        free = _GAP
        for index, header in enumerate(headers):
            flags, size = header["sh_flags"], header["sh_size"]
            if flags & SH_FLAGS.SHF_ALLOC and not flags & SH_FLAGS.SHF_TLS:
                start = header["sh_addr"] if self.is_linked else free
                free += size + -size % _GAP + _GAP
                content = bytearray(b"" if header["sh_type"] == "SHT_NOBITS" else header.data())
                kinds = (
                    bool(flags & SH_FLAGS.SHF_EXECINSTR),
                    not flags & SH_FLAGS.SHF_WRITE or header.name.startswith(".data.rel.ro"),
                    bool(flags & SH_FLAGS.SHF_STRINGS) and header["sh_entsize"] == 1,
                )
                yield index, Section(header.name, start, start + size, content, *kinds)

    def _address_of(self, entry: Any) -> int | None:
        if (section := self._placed.get(entry["st_shndx"])) is None:
            return None
        return int(entry["st_value"]) + (0 if self.is_linked else section.start)

    def _read_symbols(self, entries: list[Any], storage: Any) -> None:
        """Of several names for one address the last is kept: a strong, public and short one."""
        named: dict[int, Symbol] = {}
        for entry in sorted(entries, key=_preference):
            name, size, kind = _name(entry), entry["st_size"], entry["st_info"]["type"]
            if kind == "STT_TLS" and storage and size:
                # A thread's `storage` ends where %fs points.
                below = storage["p_memsz"] + -storage["p_memsz"] % max(storage["p_align"], 1)
                self.thread_locals.append(Symbol(name, entry["st_value"] - below, size, False))
            elif name and (size or kind == "STT_FUNC") and (at := self._address_of(entry)):
                named[at] = Symbol(name, at, size, kind in ("STT_FUNC", "STT_LOOS"))
        self.symbols = sorted(named.values(), key=lambda symbol: symbol.start)
        self._starts = [symbol.start for symbol in self.symbols]

    def _read_relocations(self, header: Any, table: list[Any]) -> None:
        patched = self._placed.get(header["sh_info"])
        if not (header["sh_flags"] & SH_FLAGS.SHF_ALLOC if self.is_linked else patched):
            return
        base = patched.start if patched and not self.is_linked else 0
        for entry in header.iter_relocations():
            number = entry["r_info_sym"]
            name, at = (
                (_name(table[number]), self._address_of(table[number])) if number else ("", 0)
            )
            # A static variable goes by its section, which tells much if it is alone there.
            if at and not name and (only := self.symbol_at(at)) and not only.is_function:
                section = self.section_at(at)
                name = (
                    only.name if section and (section.start, section.end) == (at, only.end) else ""
                )
            kind = _KINDS.get(entry["r_info_type"], "")
            self._apply(base + entry["r_offset"], Relocation(kind, name, at, entry["r_addend"]))

    def _apply(self, place: int, relocation: Relocation) -> None:
        self.relocations[place] = relocation
        # A jump table holds differences, which are read from its bytes.
        if relocation.kind == "PC32" and relocation.address is not None:
            section = self.section_at(place)
            if section and not section.is_code:
                value = (relocation.address + relocation.addend - place) % (1 << 32)
                offset = place - section.start
                section.content[offset : offset + 4] = value.to_bytes(4, "little")


def _name(symbol: Any) -> str:
    """Without a version. The assembler's own labels are no names: a linked file has lost them."""
    return "" if symbol.name.startswith(".L") else str(symbol.name.partition("@")[0])


def _preference(symbol: Any) -> tuple[bool, bool, bool, int, str]:
    name, strong = _name(symbol), symbol["st_info"]["bind"] == "STB_GLOBAL"
    return "." not in name, not name.startswith("_"), strong, -len(name), name
