"""The C text of compiled functions: debug information says where, and a parser says how far."""

import re
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_c
from tree_sitter import Language, Node, Parser

from tokenmill.asm.corpus.disassemble import BENCHMARK_NAME
from tokenmill.asm.corpus.programs import run_program

_LOCATED = re.compile(r"^[0-9a-f]+ [TtWw] ([^\s.]+)\t(.+):(\d+)$", re.MULTILINE)


def function_sources(binary: Path, *, func0: bool, timeout: float) -> dict[str, str]:
    """Map symbols to their definitions. What a macro wrote, or the parser cannot read, is left out.

    Going by line rather than by name picks the right one of several `#if` branches.
    """
    command = ["nm", "--line-numbers", "--defined-only", str(binary)]
    symbols = run_program(command, timeout=timeout, failure="not disassembled")
    parser = Parser(Language(tree_sitter_c.language()))
    definitions: dict[str, list[Node]] = {}
    sources = {}
    for name, file, line in _LOCATED.findall(symbols):
        if file not in definitions:
            content = Path(file).read_bytes() if Path(file).is_file() else b""
            definitions[file] = list(_find(parser.parse(content).root_node, "function_definition"))
        there = [
            node
            for node in definitions[file]
            if node.start_point[0] < int(line) <= node.end_point[0] + 1
        ]
        named = [node for node in there if _declared_name(node) == name.encode()]
        # A macro may have renamed the function; then the line has to be enough.
        if len(named or there) == 1 and _is_whole(definition := (named or there)[0]):
            text = _renamed(definition) if func0 else definition.text or b""
            sources[name] = text.decode(errors="replace").replace("\r\n", "\n")
    return sources


def _find(root: Node, kind: str) -> Iterator[Node]:
    """The outermost nodes of a kind, in order."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.type == kind:
            yield node
        else:
            waiting.extend(reversed(node.children))


def _declared_name(definition: Node) -> bytes | None:
    declarator = definition.child_by_field_name("declarator")
    call = next(_find(declarator, "function_declarator"), None) if declarator else None
    name = next(_find(call, "identifier"), None) if call else None
    return name.text if name else None


def _is_whole(definition: Node) -> bool:
    """Braces that `#if` leaves unbalanced make the parser end a function in the wrong place."""
    body = definition.child_by_field_name("body")
    return body is not None and not body.has_error and _declared_name(definition) is not None


def _renamed(definition: Node) -> bytes:
    """Rename identifiers only, so that strings, comments and struct fields stay as they are."""
    name, text = _declared_name(definition), bytearray(definition.text or b"")
    for node in reversed(list(_find(definition, "identifier"))):
        if node.text == name:
            start = node.start_byte - definition.start_byte
            text[start : start + node.end_byte - node.start_byte] = BENCHMARK_NAME.encode()
    return bytes(text)
