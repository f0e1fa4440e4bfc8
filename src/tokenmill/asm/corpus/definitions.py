"""Which definition in the source each function of an object file came from."""

import os
import re
from collections import defaultdict
from functools import cache

from tokenmill.asm.corpus.c_source import A_COPY, NO_SOURCE, Definition, SourceFile
from tokenmill.asm.corpus.preprocessed import expansions_in, lines_naming, system_headers_in

# A line of `nm --format=sysv --line-numbers`: name, address, section, file and line.
_LOCATED = re.compile(
    r"^(\S+) *\|([0-9a-f]+)\| *[TtWw] *\|.*\|([^|\t]*)\t(.+):(\d+)(?: \(.*\))?$", re.MULTILINE
)
# What gcc reports under -fopt-info-inline, and clang under -Rpass=inline.
_INLINED = re.compile(
    r"optimized: +Inlin(?:ing|ed) ([^\s/]+)/\d+ into ([^\s/]+)/\d+"
    r"|remark: '(\S+)' inlined into '(\S+)'"
)


class Sources:
    """The files of one translation unit, given the output of `cc -E`."""

    def __init__(self, preprocessed: str) -> None:
        self._expansions = expansions_in(preprocessed)
        self._system = system_headers_in(preprocessed)
        self._file = cache(lambda path, index: SourceFile(path, self._expansions[path][index]))

    def definitions(self, symbols: str) -> dict[str, Definition | str]:
        """For each function that `nm` has listed, its definition or the reason that it has none."""
        aliases = defaultdict(list)
        for name, address, section, path, line in _LOCATED.findall(symbols):
            aliases[section, address].append((name, os.path.realpath(path), int(line)))
        found: dict[str, Definition | str] = {}
        for names in aliases.values():
            each = [self._definition(*place) for place in names]
            whole = [one for one in each if isinstance(one, Definition)]
            found |= {name: (whole or each)[0] for name, _, _ in names}
        return found

    def _definition(self, name: str, path: str, line: int) -> Definition | str:
        if "." in name:
            return A_COPY
        # gcc places a function where a system header has declared it, or has a version to inline.
        if path in self._system and (own := self._outside_the_system(name)):
            return own
        texts = [expansion.get(line, "") for expansion in self._expansions.get(path, [])]
        if not texts:
            return NO_SOURCE
        # A file may be included several times, with other macros.
        word = re.compile(rf"\b{re.escape(name)}\b")
        best = max(range(len(texts)), key=lambda n: (bool(word.search(texts[n])), bool(texts[n])))
        return self._file(path, best).definition(name, line)

    def _outside_the_system(self, name: str) -> Definition | None:
        found = (
            self._file(path, index).definition(name, line)
            for path, inclusions in self._expansions.items()
            if path not in self._system
            for index, expansion in enumerate(inclusions)
            for line in lines_naming(name, expansion)
        )
        return next((each for each in found if isinstance(each, Definition)), None)


def inlined_in(report: str) -> dict[str, list[str]]:
    """For each function, the others that the compiler says it has inlined there, at any depth."""
    direct = defaultdict(set)
    for found in _INLINED.finditer(report):
        callee, caller = (name.partition(".")[0] for name in found.groups() if name)
        direct[caller].add(callee)
    inlined = {}
    for caller, callees in direct.items():
        reached = set(callees)
        while more := {each for name in reached for each in direct.get(name, ())} - reached:
            reached |= more
        inlined[caller] = sorted(reached - {caller})
    return inlined
