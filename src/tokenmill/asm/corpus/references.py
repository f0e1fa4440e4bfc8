"""The instructions of a file, each with the addresses that it names."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.asm.corpus.disassemble import COMMENT, HEADING, INSTRUCTION
from tokenmill.asm.corpus.elf import Image, Relocation

_SECTION = re.compile(r"Disassembly of section (.*):$")
_BRANCH = re.compile(r"(?<= )([0-9a-f]+) <(.*)>$")
_RELATIVE = re.compile(r"-?0x[0-9a-f]+(?=\(%rip\))")
_IMMEDIATE = re.compile(r"(?<=\$)0x[0-9a-f]+")
_DISPLACEMENT = re.compile(r"(?<=[ ,*:])-?0x[0-9a-f]+(?!\w|\(%rip)")
_THREAD_LOCAL = re.compile(r"(?<=%fs:)(?:0xffffffff[0-9a-f]{8}|-0x[0-9a-f]+)")
# An address is moved, compared or offset. Any other instruction's number is just a number.
_TAKES_ADDRESS = re.compile(r"(?:mov|movabs|push|cmp|add|sub)[lq]? ")
_SUFFIXES = {
    "GOTPCREL": "@GOTPCREL",
    "GOTPCRELX": "@GOTPCREL",
    "REX_GOTPCRELX": "@GOTPCREL",
    "GOTTPOFF": "@gottpoff",
    "TPOFF32": "@tpoff",
    "DTPOFF32": "@dtpoff",
    "TLSGD": "@tlsgd",
    "TLSLD": "@tlsld",
}
_SLOTS = {"GLOB_DAT": "@GOTPCREL", "TPOFF64": "@gottpoff", "DTPMOD64": "@tlsgd"}


class Target(NamedTuple):
    """An address, or `offset` past the symbol `name` where the file says which one is meant."""

    address: int | None
    name: str = ""
    offset: int = 0
    suffix: str = ""


class Reference(NamedTuple):
    """The characters `span` of an instruction stand for `target`."""

    span: tuple[int, int]
    target: Target
    is_branch: bool = False


class Instruction(NamedTuple):
    address: int
    text: str
    references: list[Reference]


def target_of(relocation: Relocation, further: int = 0) -> Target:
    offset, suffix = relocation.addend + further, _SUFFIXES.get(relocation.kind, "")
    address = None if relocation.address is None else relocation.address + offset
    return Target(address, relocation.name, offset, suffix)


def instructions_in(dump: str, image: Image) -> list[Instruction]:
    """What `objdump -d` has printed of an image, in order of address."""
    lines, stubs = [], {}
    waiting = [section for section in image.sections if section.is_code]
    base = end = 0
    for line in dump.split("\n"):
        if found := INSTRUCTION.match(line):
            lines.append((base + int(found[1], 16), end, COMMENT.sub("", found[2]).rstrip()))
        elif (found := HEADING.match(line)) and re.fullmatch(r"[^*]+@plt", found[2]):
            stubs[int(found[1], 16)] = found[2].removesuffix("@plt")
        elif found := _SECTION.match(line):
            section = waiting.pop(next((n for n, s in enumerate(waiting) if s.name == found[1]), 0))
            base, end = 0 if image.is_linked else section.start, section.end
    lines.sort()
    instructions = []
    for index, (address, end, text) in enumerate(lines, 1):
        following = min(lines[index][0], end) if index < len(lines) else end
        references = [
            each._replace(target=Target(None, stubs[each.target.address]))
            if each.target.address in stubs
            else each
            for each in (_linked if image.is_linked else _unlinked)(image, text, address, following)
        ]
        instructions.append(Instruction(address, text, sorted(references, key=lambda r: r.span)))
    return instructions


def _unlinked(image: Image, text: str, start: int, end: int) -> Iterator[Reference]:
    blanks = [(at, image.relocations[at]) for at in range(start, end) if at in image.relocations]
    branch, relative = _BRANCH.search(text), _RELATIVE.search(text)
    if branch and not blanks and (section := image.section_at(start)):
        yield Reference(branch.span(), Target(section.start + int(branch[1], 16)), True)
    elif relative and not blanks:
        yield Reference(relative.span(), Target(end + int(relative[0], 16)))
    for index, (place, relocation) in enumerate(blanks):
        if found := branch or (relative if index == 0 else None):
            # Such a distance counts from the instruction's end.
            yield Reference(found.span(), target_of(relocation, end - place), found is branch)
            continue
        # An immediate is an instruction's last field.
        immediate = _IMMEDIATE.search(text) if end - place == 4 or "movabs" in text else None
        if found := immediate or _DISPLACEMENT.search(text):
            yield Reference(found.span(), target_of(relocation))


def _linked(image: Image, text: str, start: int, end: int) -> Iterator[Reference]:
    if found := _BRANCH.search(text):
        yield Reference(found.span(), Target(int(found[1], 16)), True)
        return
    if found := _RELATIVE.search(text):
        address = end + int(found[0], 16)
        slot, section = image.relocations.get(address), image.section_at(address)
        if slot and section and section.name.startswith(".got"):
            target = target_of(slot)._replace(suffix=_SLOTS.get(slot.kind, "@GOTPCREL"))
            yield Reference(found.span(), target)
        else:
            yield Reference(found.span(), Target(address))
    if found := _THREAD_LOCAL.search(text):
        offset = int(found[0], 16) % (1 << 64) - (1 << 64)
        for symbol in image.thread_locals:
            if symbol.start <= offset < symbol.end:
                target = Target(None, symbol.name, offset - symbol.start, "@tpoff")
                yield Reference(found.span(), target)
                break
    if image.has_fixed_addresses:
        immediate = _IMMEDIATE.search(text) if _TAKES_ADDRESS.match(text) else None
        for found in filter(None, (immediate, _DISPLACEMENT.search(text))):
            if is_address(image, int(found[0], 16)):
                yield Reference(found.span(), Target(int(found[0], 16)))


def is_address(image: Image, number: int) -> bool:
    """Whether a number in a program with fixed addresses is taken for one. Nothing records it."""
    section = image.section_at(number) or image.section_at(number - 1)
    if section is None or not section.is_code:
        return section is not None and section.name.startswith((".rodata", ".data", ".bss"))
    symbol = image.symbol_at(number)
    return symbol.start == number if symbol else section.name.startswith(".plt")
