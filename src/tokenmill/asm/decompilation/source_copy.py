"""A C file with all that it includes, to be compiled in the sandbox.

The sandbox is not shown the user's folders. Each compilation gets the files that it needs as an
archive, under `copy/` followed by their absolute paths.
"""

import io
import os
import re
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import msgspec

from tokenmill.asm.corpus.compiler import Compiler
from tokenmill.asm.decompilation.sandbox import SYSTEM, Outcome
from tokenmill.asm.decompilation.toolchain import Toolchain

_COPY = "copy"
_PATH_FLAG = re.compile(r"-I|-i(?:system|quote|dirafter|nclude|macros|sysroot)|--sysroot")
_CHOOSES_HEADERS = re.compile(
    r"-[DUI].+|-std=.+|-ansi|-nostdinc|-pthread|-m(?!llvm).+|--target=[\w-]+|"
    r"-f(?:no-)?(?:freestanding|hosted|pi[ce]|PI[CE]|openmp|fast-math|exceptions|(?:un)?signed-char)"
)


class SourceCopy:
    """The file `name` of `root`, which `compiler` has the flags and levels for."""

    def __init__(self, root: Path, name: str, compiler: Compiler, tools: Toolchain) -> None:
        self._root, self._name, self.compiler, self._tools = root, name, compiler, tools
        # This runs outside the sandbox, so no flag of a record may start a program.
        scanner = msgspec.structs.replace(compiler, flags=_harmless(compiler.flags))
        paths = [path for path in scanner.dependencies(root, name) if self._is_copied(path)]
        self._files = {path: Path(path).read_bytes() for path in paths if os.path.isfile(path)}

    def compile(
        self, level: str, changed: Mapping[Path, bytes], flags: Sequence[str], seconds: float
    ) -> Outcome:
        """Compile with other content in some files. The object file is the outcome's `stdout`."""
        _, *words = self.compiler.command(self._root, level)
        words += [*flags, "-g0", "-c", str(self._root / self._name), "-o", "unit.o"]
        command = f"{self._tools.command} {shlex.join(map(self._moved, words))}"
        outcome = replace(self._tools.sandbox, timeout=seconds).run(
            f"tar -xf - --no-same-owner && SOURCE_DATE_EPOCH=0 {command} && cat unit.o",
            self._archive(changed),
        )
        return outcome._replace(stderr=outcome.stderr.replace(f"{_COPY}{self._root}/", ""))

    def _is_copied(self, word: str) -> bool:
        path = Path(os.path.normpath(re.sub("^/+", "/", word)))
        shown = (*SYSTEM, *self._tools.sandbox.shown)
        return path.is_relative_to(self._root) or (
            path.is_absolute() and not any(map(path.is_relative_to, shown))
        )

    def _moved(self, word: str) -> str:
        if word.startswith("-fmacro-prefix-map=/"):
            return word.replace("=", f"={_COPY}", 1)
        return _COPY + word if self._is_copied(word) else word

    def _archive(self, changed: Mapping[Path, bytes]) -> bytes:
        files = {
            os.path.normpath(path): changed.get(Path(path).resolve(), content)
            for path, content in self._files.items()
        }
        # `a/../b.h` can be opened only if there is an `a`.
        passed = {
            os.path.normpath(path[: step.start()])
            for path in self._files
            for step in re.finditer(r"/\.\./", path)
        }
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path in sorted(passed):
                entry = tarfile.TarInfo(_COPY + path)
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry)
            for path, content in files.items():
                entry = tarfile.TarInfo(_COPY + path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return buffer.getvalue()


def _harmless(flags: Sequence[str]) -> list[str]:
    """Those that decide which headers are read."""
    kept = []
    for flag, following in pairwise([*flags, ""]):
        if _PATH_FLAG.fullmatch(flag) and following[:1] not in ("", "@"):
            kept += [flag, following]
        elif _CHOOSES_HEADERS.fullmatch(flag) and not flag.startswith(("-D@", "-U@", "-I@")):
            kept.append(flag)
    return kept
