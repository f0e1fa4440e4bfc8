"""An x86-64 ELF file as one address space, whether or not it has been linked.

An object file's sections are laid end to end and its relocations are applied, so that the code
which labels listings need not know what kind of file it reads.
"""

from bisect import bisect_right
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
            except (ELFError, IndexError) as error:
                raise RecordError("not labelled", f"it is damaged: {error}") from None
        self._starts = [symbol.start for symbol in self.symbols]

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
        placed: dict[int, Section] = {}
        free = _GAP
        for index, header in enumerate(headers):
            flags, size = header["sh_flags"], header["sh_size"]
            if flags & SH_FLAGS.SHF_ALLOC and not flags & SH_FLAGS.SHF_TLS:
                start = header["sh_addr"] if self.is_linked else free
                free += size + -size % _GAP + _GAP
                content = bytearray(b"" if header["sh_type"] == "SHT_NOBITS" else header.data())
                code = bool(flags & SH_FLAGS.SHF_EXECINSTR)
                constant = not flags & SH_FLAGS.SHF_WRITE or header.name.startswith(".data.rel.ro")
                placed[index] = Section(header.name, start, start + size, content, code, constant)
        self.sections = [section for section in placed.values() if section.end > section.start]
        tables = {
            index: list(header.iter_symbols())
            for index, header in enumerate(headers)
            if header["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM")
        }

        def address_of(symbol: Any) -> int | None:
            if (section := placed.get(symbol["st_shndx"])) is None:
                return None
            return int(symbol["st_value"]) + (0 if self.is_linked else section.start)

        # Of several names for one address the last is kept: a strong, public and short one.
        named: dict[int, Symbol] = {}
        # A thread's variables end where %fs points.
        storage = next(elf.iter_segments("PT_TLS"), None)
        for entry in sorted((each for table in tables.values() for each in table), key=_preference):
            name, size, kind = _name(entry), entry["st_size"], entry["st_info"]["type"]
            if kind == "STT_TLS" and storage and size:
                below = storage["p_memsz"] + -storage["p_memsz"] % max(storage["p_align"], 1)
                self.thread_locals.append(Symbol(name, entry["st_value"] - below, size, False))
            elif name and (size or kind == "STT_FUNC") and (at := address_of(entry)) is not None:
                named[at] = Symbol(name, at, size, kind in ("STT_FUNC", "STT_LOOS"))
        self.symbols = sorted(named.values(), key=lambda symbol: symbol.start)
        for header in headers:
            patched = placed.get(header["sh_info"])
            dynamic = header["sh_flags"] & SH_FLAGS.SHF_ALLOC
            if header["sh_type"] == "SHT_RELA" and (dynamic if self.is_linked else patched):
                base = patched.start if patched and not self.is_linked else 0
                for entry in header.iter_relocations():
                    kind, number = _KINDS.get(entry["r_info_type"], ""), entry["r_info_sym"]
                    symbol = tables[header["sh_link"]][number] if number else None
                    name, at = (_name(symbol), address_of(symbol)) if symbol else ("", 0)
                    self._apply(
                        base + entry["r_offset"], Relocation(kind, name, at, entry["r_addend"])
                    )
            elif header["sh_type"] == "SHT_RELR":
                for entry in header.iter_relocations():
                    value = int.from_bytes(self.read(entry["r_offset"], 8), "little")
                    self.relocations[entry["r_offset"]] = Relocation("RELATIVE", "", 0, value)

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
