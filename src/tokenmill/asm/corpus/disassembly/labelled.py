"""Labelled listings, which have labels in place of addresses and end with their constants.

    <func0>:
    test   %esi,%esi
    jle    .L1
    mulsd  .LC1(%rip),%xmm0
    .L1:
    ret
    .LC1: .double 2.54

A function's listing is made in these steps:

1. Take its instructions and those of the parts split off it, without the `nop`s that pad them.
2. Replace each address. One within the function becomes a code label (`.L1`). A callee, a variable
   or one of the file's named constants becomes its name. Any other constant gets a constant label
   (`.LC1`).
3. Add a line with the value of each labelled constant. Its pointers may label further constants.
4. Number the code labels from top to bottom. Until then they are placeholders.
"""

import re
from pathlib import Path

from tokenmill.asm.corpus.disassembly.code_index import CodeIndex
from tokenmill.asm.corpus.disassembly.constant_data import Constant, ConstantReader
from tokenmill.asm.corpus.disassembly.directives import string_directive
from tokenmill.asm.corpus.disassembly.elf import ElfImage, ElfSymbol
from tokenmill.asm.corpus.disassembly.memory_access import MemoryAccess, memory_access_of
from tokenmill.asm.corpus.disassembly.objdump import STARTUP_FUNCTIONS, DisassembledFunction
from tokenmill.asm.corpus.disassembly.references import (
    AddressOperand,
    AddressTarget,
    Instruction,
    parse_instructions,
)
from tokenmill.asm.corpus.disassembly.split_functions import group_split_parts
from tokenmill.asm.corpus.disassembly.stripped import dump_with_function_names
from tokenmill.asm.corpus.names import BENCHMARK_NAME, base_name
from tokenmill.listings.forms import PADDING

# `jmp *%rax`, through which a `switch` uses its jump table.
_INDIRECT_JUMP = re.compile(r"\bjmp +\*")
# What follows an array's address where a register indexes it, as in `0x404020(,%rax,4)`.
_INDEX_REGISTERS = re.compile(r"\((?!%rip)")
_MOVE_TO_VECTOR_REGISTER = re.compile(r"v?mov[dq] +%\w+,%xmm")
# An instruction's destination register. The group is the same for its 32-bit and 64-bit names:
# `ax` for `%eax` and `%rax`, or `8` for `%r8d` and `%r8`.
_DESTINATION_REGISTER = re.compile(r",%[re](\w+?)d?$")
# The symbol of the string with the function's own name, which `assert` uses: `__func__.0`.
_FUNCTION_NAME_STRING = re.compile(r"__(?:func|FUNCTION|PRETTY_FUNCTION)__\.")
# gcc numbers the static variables of all of a file's functions (`count.3`), so the number depends
# on other functions. `f.localalias` is just another name for `f`.
_UNSTABLE_SUFFIX = re.compile(r"^(\w+)\.\d+$|\.localalias$")
# Stands for the code label before the instruction with this index. No listing has a zero byte.
_LABEL_PLACEHOLDER = re.compile("\0(\\d+)\0")

# How many instructions to search for the next use of a register.
_LOOKAHEAD = 12
# How many bytes outside an array a loop's bound may point, and still be named after the array.
_MAX_BYTES_OUTSIDE_ARRAY = 64


def labelled_functions(
    path: str | Path,
    *,
    func0: bool = False,
    timeout: float = 60,
    objdump: str = "objdump",
    warn_of_missed_code: bool = False,
) -> dict[str, DisassembledFunction]:
    """Disassemble an x86-64 ELF file, and map each function's name to its listing and addresses.

    The listing has labels such as `.L1` in place of addresses, and ends with the values of the
    constants that the function reads. The C runtime's startup functions are left out. A second
    function of the same name has the key `name@address`, and one whose name was stripped is called
    `sub_ADDRESS`. `func0` renames each function to `func0` within its own text, not in the keys.
    `warn_of_missed_code` warns if some of a stripped file's code is in no function that was found.

    Raises:
        RecordError: The file is not x86-64 ELF, or objdump failed or took over `timeout` seconds.
    """
    image = ElfImage(path)
    dump = dump_with_function_names(path, timeout, objdump, warn_of_missed_code)
    if dump.recovered is not None:
        image.add_recovered_functions(dump.recovered)
    code = CodeIndex(image, parse_instructions(dump.text, image))
    names = {symbol: symbol.name for symbol in image.symbols if symbol.is_function}
    functions: dict[str, DisassembledFunction] = {}
    for symbol, parts in group_split_parts(names, code.references_of).items():
        if symbol.name not in STARTUP_FUNCTIONS and code.instructions_of(symbol):
            # Static functions of different source files may share a name.
            key = f"{symbol.name}@{symbol.start:x}" if symbol.name in functions else symbol.name
            listing = _FunctionLabeller(code, parts, func0).listing()
            addresses = tuple(_addresses_in_file(code, part) for part in parts)
            functions[key] = DisassembledFunction(listing, addresses)
    return functions


def _addresses_in_file(code: CodeIndex, function: ElfSymbol) -> range:
    """Return a function's addresses, without the base made up for an object file's section."""
    section = code.image.section_at(function.start)
    base = section.start if section and not code.image.is_linked else 0
    return range(function.start - base, code.end_of(function) - base)


class _FunctionLabeller:
    """Writes one function's labelled listing. Its methods allot labels as they meet addresses."""

    def __init__(self, code: CodeIndex, parts: list[ElfSymbol], func0: bool) -> None:
        """Prepare to write one function's assembly, taking its instructions from `code`.

        `parts` has the function's symbol, and then those of the parts that the compiler split off
        it, such as `f.cold`. With `func0`, the function is renamed to `func0`.
        """
        self._image = code.image
        self._function = parts[0]
        self._func0 = func0
        self._instructions: list[Instruction] = []
        # For each instruction's address, its index in that list. Padding leads to what follows it.
        self._index_at: dict[int, int] = {}
        for part in parts:
            for instruction in code.instructions_of(part):
                self._index_at[instruction.address] = len(self._instructions)
                if not PADDING.match(instruction.text):
                    self._instructions.append(instruction)
        # A `switch` case that cannot happen has no code, and leads to the end of a part.
        self._part_ends = {code.end_of(part) for part in parts}

        case_addresses: set[int] = set()
        if any(_INDIRECT_JUMP.search(instruction.text) for instruction in self._instructions):
            case_addresses = {*self._index_at, *self._part_ends}
        self._constant_reader = ConstantReader(code, case_addresses)

        self._labelled_indices: set[int] = set()
        self._constant_labels: dict[Constant, str] = {}
        self._made_up_names: dict[int, str] = {}

    def listing(self) -> str:
        """Return the function's assembly text, with labels in place of addresses.

        It has the line `<name>:`, the instructions, and a line for each constant that they use.
        """
        code_lines = [self._instruction_line(index) for index in range(len(self._instructions))]
        data_lines: list[str] = []
        # Writing a table of pointers labels the constants that they point to, so repeat.
        while len(data_lines) < len(self._constant_labels):
            unwritten = list(self._constant_labels.items())[len(data_lines) :]
            data_lines += [self._constant_line(constant, label) for constant, label in unwritten]

        indices = sorted(self._labelled_indices)
        labels = {index: f".L{number}" for number, index in enumerate(indices, 1)}
        for index in reversed(indices):
            code_lines.insert(index, f"{labels[index]}:")
        heading = f"<{self._display_name(self._function.name)}>:"
        text = "\n".join([heading, *code_lines, *data_lines, ""])
        return _LABEL_PLACEHOLDER.sub(lambda placeholder: labels[int(placeholder[1])], text)

    def _instruction_line(self, index: int) -> str:
        """Return the text of the instruction at `index`, with labels or names for its addresses.

        The labels are recorded for the listing. A jump's label is a placeholder, which gets its
        number once all lines are written.
        """
        instruction = self._instructions[index]
        fragments = []
        copied_up_to = 0
        for reference in instruction.references:
            start, end = reference.span
            fragments.append(instruction.text[copied_up_to:start])
            if reference.is_branch:
                fragments.append(self._branch_operand(instruction, reference.target))
            else:
                fragments.append(self._data_operand(index, reference))
            copied_up_to = end
        return "".join(fragments) + instruction.text[copied_up_to:]

    def _code_label(self, address: int) -> str:
        """Allot a label to an address in the function or at its end, and return its placeholder."""
        index = self._index_at.get(address, len(self._instructions))
        self._labelled_indices.add(index)
        return f"\0{index}\0"

    def _branch_operand(self, instruction: Instruction, target: AddressTarget) -> str:
        """Return the operand to show for a call or a jump to `target`.

        A target within this function is recorded as needing a label, and gives that label's
        placeholder. Any other target, and a recursive call, gives `<name>`.
        """
        address = target.address
        if address is not None:
            is_inside = address in self._index_at
            if "call" in instruction.text.partition("<")[0]:
                # A recursive call shows the function's name.
                is_inside = is_inside and address != self._function.start
            elif address in self._part_ends and not self._image.symbol_at(address):
                # If another function starts at the end, a jump there is a tail call instead.
                is_inside = True
            if is_inside:
                return self._code_label(address)
        return f"<{self._symbol_operand(target)}>"

    def _data_operand(self, index: int, reference: AddressOperand) -> str:
        """Return the label or name to show for `reference`, an address that is no branch target.

        It is an operand of the instruction at `index`. A constant there is recorded, so that the
        listing will show its value. Its type comes from this instruction or, if that only takes the
        address, from the next instructions that use the destination register.
        """
        text = self._instructions[index].text
        start, end = reference.span
        target = reference.target
        is_immediate = text[start - 1] == "$"
        access = None if is_immediate else memory_access_of(text)
        uses = self._next_uses_of_destination(index)[:2]

        if access and not _INDEX_REGISTERS.match(text, end):
            # Compilers move some floating-point constants through an integer register.
            if uses and _MOVE_TO_VECTOR_REGISTER.match(uses[0]):
                access = access._replace(is_float=True)
            return self._label_or_name(target, element=access, is_loaded_whole=True)

        # The address is that of an array or a string.
        address = target.address
        if address and not target.name and not self._image.symbol_at(address):
            # Such code loads a 32-bit entry, and adds the table's own address to it.
            adds_entry_to_table = [use.split()[0] for use in uses] == ["movslq", "add"]
            if adds_entry_to_table:
                table = self._constant_reader.read_relative_table(address)
                if table:
                    return self._constant_label(table)
        later_accesses = (memory_access_of(use) for use in uses if "(" in use)
        element = access or next(filter(None, later_accesses), None)
        return self._label_or_name(self._as_array_end(index, target) or target, element=element)

    def _as_array_end(self, index: int, target: AddressTarget) -> AddressTarget | None:
        """Return `target` as `array+size` if it is a loop's bound at an array's end, or else None.

        In a linked file, one array's end has the same address as the next one's start. It is taken
        for the end if the instruction at `index`, or the next use of its result, is a comparison,
        and the function also refers to the first array's start.
        """
        if not self._image.is_linked or not target.address:
            return None
        array = self._image.symbol_at(target.address - 1)
        if not array or array.end != target.address:
            return None
        texts = [self._instructions[index].text, *self._next_uses_of_destination(index)[:1]]
        is_compared = any(text.startswith("cmp") for text in texts)
        used_addresses = (
            reference.target.address
            for instruction in self._instructions
            for reference in instruction.references
        )
        if is_compared and array.start in used_addresses:
            return AddressTarget(array.end, array.name, array.size)
        return None

    def _next_uses_of_destination(self, index: int) -> list[str]:
        """Return the later instructions that mention the register which instruction `index` sets.

        They are texts, in order, from the next 12 instructions. The list is empty if the
        destination is not a 32-bit or 64-bit integer register.
        """
        destination = _DESTINATION_REGISTER.search(self._instructions[index].text)
        if not destination:
            return []
        register = re.compile(rf"%[re]{destination[1]}d?\b")
        following = self._instructions[index + 1 : index + 1 + _LOOKAHEAD]
        return [instruction.text for instruction in following if register.search(instruction.text)]

    def _label_or_name(
        self,
        target: AddressTarget,
        *,
        element: MemoryAccess | None = None,
        is_loaded_whole: bool = False,
    ) -> str:
        """Return a code label, a constant label or a symbol's name for `target`.

        A literal, or a constant that the compiler or the function itself defines, is read from the
        file and labelled, so that the listing will show its value.

        Args:
            target: What an operand or a pointer refers to.
            element: The type with which the code reads the data there, if that is known.
            is_loaded_whole: Whether one access of that type reads all of it, unlike an array.
        """
        address = target.address
        if address is None or target.suffix:
            return self._symbol_operand(target)
        if address in self._index_at and address != self._function.start:
            return self._code_label(address)

        # An offset may lead outside the symbol that is meant, so look at that symbol's start.
        owner_address = address - target.offset if target.name else address
        section = self._image.section_at(owner_address)
        if not section or section.is_code or not section.is_constant:
            return self._symbol_operand(target)
        symbol = self._image.symbol_at(owner_address)
        if symbol is None:
            if element and is_loaded_whole:
                return self._constant_label(self._constant_reader.read_operand(address, element))
            return self._constant_label(self._constant_reader.read_anonymous(address, element))
        # A dot marks what the compiler made, or what a function defines for itself.
        if "." not in symbol.name:
            return self._symbol_operand(target)

        constant = self._constant_reader.read_symbol(symbol, element)
        if self._func0 and _FUNCTION_NAME_STRING.match(symbol.name):
            own_name = base_name(self._function.name)
            if constant == string_directive(own_name.encode()):
                constant = string_directive(BENCHMARK_NAME.encode())
        return self._constant_label(constant) + _offset_text(address - symbol.start)

    def _symbol_operand(self, target: AddressTarget) -> str:
        """Return `target` as a name with any suffix and offset, such as `table+0x8`.

        An address with no symbol at or near it gets a made-up name: `unnamed1`, `unnamed2`, ... In
        a stripped file it is named by its address instead, such as `data_4010` or `sub_1139`, so
        that all functions agree on the name.
        """
        name = target.name
        offset = target.offset
        if not name and target.address is not None:
            symbol = self._image.symbol_at(target.address)
            if symbol is None and self._image.is_stripped:
                # It is probably a variable of its own, however near it is to an exported one.
                section = self._image.section_at(target.address)
                kind = "sub" if section and section.is_code else "data"
                return f"{kind}_{target.address:x}{target.suffix}"
            symbol = symbol or self._nearby_variable(target.address)
            if symbol is None:
                next_name = f"unnamed{len(self._made_up_names) + 1}"
                return self._made_up_names.setdefault(target.address, next_name)
            name = symbol.name
            offset = target.address - symbol.start
        return self._display_name(name or "unnamed") + target.suffix + _offset_text(offset)

    def _nearby_variable(self, address: int) -> ElfSymbol | None:
        """Return the variable closest to `address`, or None if there is none within 64 bytes.

        This names an address that is in no symbol, such as a loop's bound just outside an array.
        """
        neighbours = []
        if before := self._image.symbol_before(address):
            neighbours.append((address - before.end, before))
        if after := self._image.symbol_after(address):
            neighbours.append((after.start - address, after))
        for distance, symbol in sorted(neighbours):
            if distance <= _MAX_BYTES_OUTSIDE_ARRAY and not symbol.is_function:
                return symbol
        return None

    def _display_name(self, symbol_name: str) -> str:
        """Return a symbol's name as the listing shows it, without what the compiler has added.

        A static variable `count.3` or `f.count` becomes `count`. If the function `f` is being
        renamed, `f` becomes `func0`, and `f.cold` becomes `func0.cold`.
        """
        name = _UNSTABLE_SUFFIX.sub(r"\1", symbol_name)
        own_name = self._function.name
        base, dot, suffix = name.partition(".")
        # clang calls the static variable `count` of the function `f` `f.count`.
        if base == own_name and suffix.isidentifier() and suffix != "cold":
            return suffix
        if not self._func0 or base != base_name(own_name):
            return name
        return BENCHMARK_NAME if name == own_name else f"{BENCHMARK_NAME}{dot}{suffix}"

    def _constant_label(self, constant: Constant) -> str:
        """Return a constant's label, allotting the next one if no equal constant has been met."""
        return self._constant_labels.setdefault(constant, f".LC{len(self._constant_labels) + 1}")

    def _constant_line(self, constant: Constant, label: str) -> str:
        """Return the line that defines a constant, such as `.LC1: .double 2.54`.

        A table's entries are written as labels or names, which may allot more labels.
        """
        if isinstance(constant, str):
            return f"{label}: {constant}"
        entries = []
        for value in constant.values:
            if not isinstance(value, int):
                entries.append(self._label_or_name(value))
            elif constant.is_jump_table:
                entries.append(self._code_label(value))
            else:
                entries.append(hex(value))
        return f"{label}: {constant.directive} {','.join(entries)}"


def _offset_text(offset: int) -> str:
    """Return an offset as it follows a name: `+0x8`, `-0x4`, or nothing for 0."""
    return f"{offset:+#x}" if offset else ""
