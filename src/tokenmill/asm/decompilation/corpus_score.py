"""`decompile score --root`: how many answers compile to their function's own instructions."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from tokenmill.asm.corpus.compiler import Compiler, Function
from tokenmill.asm.decompilation.intervals import Interval, interval, rate_cells
from tokenmill.asm.decompilation.placing import Place
from tokenmill.asm.decompilation.recompiling import Match, Original
from tokenmill.asm.decompilation.records import Key
from tokenmill.asm.decompilation.sandbox import Sandbox
from tokenmill.asm.decompilation.source_copy import SourceCopy
from tokenmill.asm.decompilation.toolchain import Toolchain, find_toolchain
from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.core.table import count_list, table

_A_COMPILER = re.compile(r"([\w.]+-)*(gcc|cc|clang)(-[\d.]+)?")


class Matches(msgspec.Struct):
    """Of so many functions, how many answers compile, and how many to the same instructions.

    Each interval holds the true share, from 0 to 1, with 95% confidence. `similarity` is the mean
    for the answers that compile to other instructions, from 0 to 1, if there are any.
    """

    tasks: int
    compilable: int
    same: int
    compilable_interval: Interval
    same_interval: Interval
    similarity: float | None

    def cells(self) -> list[object]:
        rates = (self.compilable, self.compilable_interval), (self.same, self.same_interval)
        return [
            *rate_cells(self.tasks, *rates),
            "-" if self.similarity is None else f"{self.similarity:.2f}",
        ]


class Matched(msgspec.Struct):
    """The score of a corpus, for each level and in all. `results` counts the verdicts.

    `without_c` records were left out, since they have no place in the source for an answer.
    """

    levels: dict[str, Matches]
    total: Matches
    results: dict[str, int]
    without_c: int
    sandboxed: bool
    compiler: str

    def describe(self) -> str:
        rows = [(level, *n.cells()) for level, n in [*self.levels.items(), ("all", self.total)]]
        heading = ("level", "functions", "compile", "same instructions", "similarity of the rest")
        left_out = f"; left out for having no C: {self.without_c:,}" if self.without_c else ""
        return (
            f"{table([heading, *rows])}\n\n{count_list(self.results)}{left_out}\n"
            f"In brackets: 95% intervals. Compiler: {self.compiler}."
        )


class CorpusJudge:
    """Judges answers to the `records` that have C. It checks them against `root` at once."""

    def __init__(
        self,
        records: Mapping[Key, dict[str, Any]],
        root: Path,
        compiler: str | None,
        sandbox: Sandbox,
    ) -> None:
        if not root.is_dir():
            raise TokenmillError(f"{root} is not a folder. Give --root the folder of `asm build`.")
        self._root, self._sandbox = root.resolve(), sandbox
        self.records = {key: _function(each) for key, each in records.items() if each.get("c")}
        self._without_c = len(records) - len(self.records)
        if not self.records:
            raise TokenmillError(
                "No record has its C, so there is no place for any answer. "
                "Give the records that `asm build` wrote."
            )
        read = cache(self._read)
        self._places = {
            key: Place(record, *read(record.defined_in or record.source_file))
            for key, record in self.records.items()
        }
        self._compilers = {
            named: _tools(compiler or _trusted(named, self._root), sandbox)
            for named in {_program(record) for record in self.records.values()}
        }
        self._levels: dict[str, set[str]] = defaultdict(set)
        for record in self.records.values():
            self._levels[record.source_file].add(record.opt)
        self.files = [*{place.path for place in self._places.values()}]
        self._changed: list[Function] = []
        # Records are judged file by file, so only the latest are needed again.
        self._copy = lru_cache(64)(self._make_copy)
        self._original = lru_cache(64)(self._make_original)

    def order(self) -> list[Key]:
        return sorted(self.records, key=lambda key: key[1:])

    def judge(self, key: Key, answer: str) -> Match:
        record = self.records[key]
        original = self._original(
            record.source_file, _program(record), (*record.flags,), record.opt
        )
        if not original.has(record):
            raise TokenmillError(
                f"{record.source_file} no longer compiles to a function {record.name} at "
                f"{record.opt}. Give the --root and --compiler that `asm build` had, or build the "
                "records again."
            )
        if not original.agrees_with(record):
            self._changed.append(record)
        return original.match(record, self._places[key], answer)

    def summary(self, matches: Mapping[Key, Match]) -> Matched:
        if self._changed:
            first = min((each.source_file, each.name) for each in self._changed)
            warn(
                f"{len(self._changed):,} functions, such as {first[1]} of {first[0]}, now compile "
                "to other instructions than their records have, and answers are compared with the "
                "new ones. Has the compiler or a header changed since `asm build`?"
            )
        return Matched(
            levels={
                level: _matches({key: each for key, each in matches.items() if key[2] == level})
                for level in sorted({key[2] for key in matches})
            },
            total=_matches(matches),
            results=dict(Counter(each.result for each in matches.values()).most_common()),
            without_c=self._without_c,
            sandboxed=self._sandbox.isolated,
            compiler="; ".join(sorted({tools.version for _, tools in self._compilers.values()})),
        )

    def _read(self, name: str) -> tuple[Path, bytes]:
        if not (path := (self._root / name).resolve()).is_file():
            raise TokenmillError(f"There is no {path}. Give --root the folder of `asm build`.")
        return path, path.read_bytes()

    def _make_copy(self, name: str, program: str, flags: tuple[str, ...]) -> SourceCopy:
        compiler, tools = self._compilers[program]
        own = msgspec.structs.replace(compiler, flags=[*flags], levels=sorted(self._levels[name]))
        return SourceCopy(self._root, name, own, tools)

    def _make_original(
        self, name: str, program: str, flags: tuple[str, ...], level: str
    ) -> Original:
        return Original(self._copy(name, program, flags), name, level, self._sandbox.timeout)


def _function(fields: dict[str, Any]) -> Function:
    """Parquet and other tools write null for a field that a record lacks."""
    given = {name: value for name, value in fields.items() if value is not None}
    where = f"The record of {fields['name']} in {fields['source_file']}"
    try:
        record = msgspec.convert(given, Function, strict=False)
    except msgspec.ValidationError as error:
        raise TokenmillError(f"{where} is not as `asm build` wrote it: {error}.") from None
    if not re.fullmatch(r"O[0-3s]", record.opt):
        raise TokenmillError(f"{where} has the level {record.opt!r}, which `asm build` has not.")
    if record.span is None:
        raise TokenmillError(
            f"{where} has no `span`, which says where its function is. Run `asm build` again: "
            "earlier releases did not write one. The answers can stay."
        )
    # A file's name is its UTF-8 bytes, whatever the locale.
    record.source_file = os.fsdecode(record.source_file.encode())
    record.defined_in = record.defined_in and os.fsdecode(record.defined_in.encode())
    return record


def _program(record: Function) -> str:
    return record.compiler or "gcc"


def _trusted(program: str, root: Path) -> str:
    """Records are data, and may come with the sources. They cannot have just any program run."""
    path = Path(program)
    is_installed = path.name == program or (path.is_absolute() and not path.is_relative_to(root))
    if not (is_installed and _A_COMPILER.fullmatch(path.name)):
        raise TokenmillError(
            f"The records were compiled by {program!r}. To run that, name it with --compiler."
        )
    return program


def _tools(program: str, sandbox: Sandbox) -> tuple[Compiler, Toolchain]:
    tools = find_toolchain(program, sandbox)
    return Compiler.find(program), tools


def _matches(matches: Mapping[Key, Match]) -> Matches:
    functions = [key[:2] for key in matches]
    compilable = [each.similarity is not None for each in matches.values()]
    same = [each.result == "same" for each in matches.values()]
    rest = [each.similarity or 0 for each in matches.values() if each.result == "differs"]
    return Matches(
        tasks=len(matches),
        compilable=sum(compilable),
        same=sum(same),
        compilable_interval=interval(compilable, functions),
        same_interval=interval(same, functions),
        similarity=round(fmean(rest), 4) if rest else None,
    )
