"""Compile a C file in the sandbox, from a copy of it and of all that it includes.

The sandbox cannot see the user's folders. Each compilation gets the files that it needs as a tar
archive on stdin, in which `/home/me/a.c` is `copy/home/me/a.c`. The paths in the compiler's flags
get the same prefix. System headers are not copied, since the sandbox can read them.
"""

import io
import os
import re
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from tokenmill.asm.corpus.compiler import Compiler
from tokenmill.asm.corpus.flags import PATH_OPTIONS
from tokenmill.asm.decompilation.scoring.sandbox import SYSTEM_PATHS, ScriptResult
from tokenmill.asm.decompilation.scoring.toolchain import Toolchain

_COPY_FOLDER = "copy"
# One-word flags that can change which headers are read: macros, include folders, and options that
# predefine macros, such as the dialect and the processor.
_AFFECTS_HEADERS = re.compile(
    r"-[DUI].+|-std=.+|-ansi|-nostdinc|-pthread|-m(?!llvm).+|--target=[\w-]+|"
    r"-f(?:no-)?(?:freestanding|hosted|pi[ce]|PI[CE]|openmp|fast-math|exceptions|(?:un)?signed-char)"
)


class SourceCopy:
    """A C file and its headers, held in memory, to be compiled in the sandbox with changes.

    Attributes:
        name: The file's path from the root.
        compiler: The file's flags, and the objdump that reads its object files.
    """

    def __init__(self, root: Path, name: str, compiler: Compiler, toolchain: Toolchain) -> None:
        """Read the C file `root / name` and its headers into memory, to compile them in a sandbox.

        `root` must be a resolved path. `compiler` gives the flags and optimization levels, and is
        run here, outside the sandbox, to list the headers. `toolchain` is the same compiler in the
        sandbox.
        """
        self.name = name
        self.compiler = compiler
        self._root = root
        self._toolchain = toolchain
        # This runs outside the sandbox, so no flag of a record may start a program.
        scanner = compiler.with_flags(_flags_that_affect_headers(compiler.flags))
        self._contents = {
            path: Path(path).read_bytes()
            for path in scanner.dependencies(root, name)
            if self._needs_copy(path) and os.path.isfile(path)
        }

    def compile(
        self,
        level: str,
        *,
        replaced_files: Mapping[Path, bytes],
        extra_flags: Sequence[str] = (),
        timeout: float,
    ) -> ScriptResult:
        """Compile the file in the sandbox. If the result's status is 0, its stdout is the object.

        Args:
            level: The optimization level, such as `O2`.
            replaced_files: Other content for the file or its headers, by resolved path.
            extra_flags: Flags to add after the file's own.
            timeout: The time limit in seconds.
        """
        command = self._command(level, [*extra_flags, "-g0", "-c", "-o", "unit.o"])
        return self._run(f"{command} && cat unit.o", replaced_files, timeout)

    def preprocess(
        self, level: str, *, replaced_files: Mapping[Path, bytes], timeout: float
    ) -> str | None:
        """Return the file's text after preprocessing, without line markers, or None on failure.

        The arguments mean the same as for `compile`.
        """
        result = self._run(self._command(level, ["-g0", "-E", "-P"]), replaced_files, timeout)
        return result.stdout.decode(errors="replace") if result.status == 0 else None

    def _command(self, level: str, extra_flags: Sequence[str]) -> str:
        """Return the shell command that runs the compiler on the file's copy in the sandbox."""
        _, *arguments = self.compiler.base_command(self._root, level)
        arguments += [*extra_flags, str(self._root / self.name)]
        quoted_arguments = shlex.join(map(self._in_sandbox, arguments))
        # SOURCE_DATE_EPOCH fixes `__DATE__` and `__TIME__`, so that equal C gives equal code.
        return f"SOURCE_DATE_EPOCH=0 {self._toolchain.command} {quoted_arguments}"

    def _run(
        self, command: str, replaced_files: Mapping[Path, bytes], timeout: float
    ) -> ScriptResult:
        """Unpack the copy in a fresh sandbox, with `replaced_files`, and run a shell `command`."""
        script = f"tar -xf - --no-same-owner && {command}"
        sandbox = self._toolchain.sandbox.with_timeout(timeout)
        result = sandbox.run(script, self._archive(replaced_files))
        return result._replace(stderr=result.stderr.replace(f"{_COPY_FOLDER}{self._root}/", ""))

    def _needs_copy(self, word: str) -> bool:
        """Return True if `word`, a path or a compiler's argument, must be copied into the sandbox.

        That is so for an absolute path that is under the project's root, or that the sandbox cannot
        read. Relative paths, flags and system headers give False.
        """
        # `normpath` would keep two leading slashes.
        path = Path(os.path.normpath(re.sub("^/+", "/", word)))
        if path.is_relative_to(self._root):
            return True
        readable = (*SYSTEM_PATHS, *self._toolchain.sandbox.readable_paths)
        return path.is_absolute() and not any(map(path.is_relative_to, readable))

    def _in_sandbox(self, argument: str) -> str:
        """Return a compiler's argument with any path of a copied file or folder led to the copy."""
        if argument.startswith("-fmacro-prefix-map=/"):
            return argument.replace("=", f"={_COPY_FOLDER}", 1)
        return _COPY_FOLDER + argument if self._needs_copy(argument) else argument

    def _archive(self, replaced_files: Mapping[Path, bytes]) -> bytes:
        """Return a tar archive of the C file and its headers, each at `copy/` plus its full path.

        `replaced_files` maps the resolved path of any of them to content to use in its place.
        """
        files = {
            os.path.normpath(path): replaced_files.get(Path(path).resolve(), content)
            for path, content in self._contents.items()
        }
        # `a/../b.h` can be opened only if the folder `a` exists.
        traversed_folders = {
            os.path.normpath(path[: step_up.start()])
            for path in self._contents
            for step_up in re.finditer(r"/\.\./", path)
        }
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path in sorted(traversed_folders):
                entry = tarfile.TarInfo(_COPY_FOLDER + path)
                entry.type = tarfile.DIRTYPE
                entry.mode = 0o755
                archive.addfile(entry)
            for path, content in files.items():
                entry = tarfile.TarInfo(_COPY_FOLDER + path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return buffer.getvalue()


def _flags_that_affect_headers(flags: Sequence[str]) -> list[str]:
    """Return only those `flags` that decide which headers are read. None of them runs a program.

    A value that starts with `@` is dropped, since a compiler reads more flags from such a file.
    """
    kept = []
    for flag, following in pairwise([*flags, ""]):
        if flag in PATH_OPTIONS and following and not following.startswith("@"):
            kept += [flag, following]
        elif _AFFECTS_HEADERS.fullmatch(flag) and not flag.startswith(("-D@", "-U@", "-I@")):
            kept.append(flag)
    return kept
