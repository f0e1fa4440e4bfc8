"""Run gcc or clang on a C file, and the binutils that read its object files.

In this module a C file is given as `root`, the folder that is being compiled, and `name`, the
file's path from there. A *level* is an optimization level without its dash, such as `O2`.
"""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tokenmill.asm.corpus.disassembly.elf import POINTER_BYTES, ElfImage
from tokenmill.asm.corpus.disassembly.labelled import labelled_functions
from tokenmill.asm.corpus.disassembly.objdump import listings_of
from tokenmill.asm.corpus.disassembly.raw import raw_functions
from tokenmill.asm.corpus.flags import with_absolute_paths
from tokenmill.asm.corpus.names import base_name
from tokenmill.asm.corpus.programs import (
    INSTALL_BINUTILS,
    PROBE_SECONDS,
    ProgramText,
    program_version,
    require_program,
    run_checked,
    run_unchecked,
)
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.listings.forms import Form

DEFAULT_LEVELS = ("O0", "O1", "O2", "O3")
ALL_LEVELS = (*DEFAULT_LEVELS, "Os")

# A shared library needs no `main`, and may call functions that it lacks, which its listings still
# name (`puts@plt`). With `-Bsymbolic` it calls its own functions directly, as a program does.
_LINK_FLAGS = ("-shared", "-Wl,-Bsymbolic", "-nodefaultlibs")
# The flags that choose the processor, which the linker needs too.
_TARGET_FLAG = re.compile(r"-m(?!llvm)|--target=")

# These ask for each function's source line, in a form that `nm` reads, and a report of inlining.
_GCC_REPORT_FLAGS = ("-g1", "-fopt-info-inline-optimized")
_CLANG_REPORT_FLAGS = ("-g", "-gdwarf-4", "-Rpass=inline")
# A line of that report from gcc, or from clang. Each has two groups: the callee and the caller.
_INLINING_REPORT = re.compile(
    r"optimized: +Inlin(?:ing|ed) ([^\s/]+)/\d+ into ([^\s/]+)/\d+"
    r"|remark: '(\S+)' inlined into '(\S+)'"
)

# These print a Makefile rule with no target, which lists the headers, even those that are missing.
_DEPENDENCY_FLAGS = ("-M", "-MG", "-MT", "", "-MF", "-")
# A word of that rule. In it, a space or a `#` has a backslash before it, and a `$` is doubled.
_MAKE_WORD = re.compile(r"(?:\\ |[^ \n])+")
_MAKE_ESCAPE = re.compile(r"\\([ #])|\$(\$)")


class Compiler(msgspec.Struct, frozen=True):
    """A C compiler with its binutils, and the settings for making listings. `find` makes one.

    Attributes:
        program: The compiler's name or path.
        version: The first line of its `--version`.
        objdump: The disassembler for the processor that it compiles for.
        nm: The program that lists symbols for that processor.
        flags: The user's flags. Paths under the root are relative to it.
        levels: The optimization levels to compile at.
        func0: Whether to rename each function to `func0`.
        timeout: The time limit for each program that is run, in seconds.
        form: The form of the listings: `raw` or `labelled`.
        comments: Whether to keep the comments in each function's C.
    """

    program: str
    version: str
    objdump: str
    nm: str
    flags: list[str]
    levels: list[str]
    func0: bool
    timeout: float
    form: Form
    comments: bool

    @classmethod
    def find(
        cls,
        program: str = "gcc",
        flags: Sequence[str] = (),
        levels: Sequence[str] = DEFAULT_LEVELS,
        *,
        func0: bool = False,
        timeout: float = 60,
        form: Form = "raw",
        comments: bool = True,
    ) -> "Compiler":
        """Locate the C compiler `program` and its binutils, and return them with these settings.

        Args:
            program: The compiler's name or path.
            flags: Flags for every compilation.
            levels: The optimization levels to compile at, such as `O2`.
            func0: Whether to rename each function to `func0`, in its listing and its C.
            timeout: The time limit for each program that is run, in seconds.
            form: `raw` for disassembly with addresses, or `labelled` for labels and constants.
            comments: Whether to keep the comments in each function's C.

        Raises:
            TokenmillError: The compiler, objdump or nm is not installed.
        """
        require_program(program, "Install it (on Debian: apt install gcc), or pass --compiler.")
        objdump = _find_binutil(program, flags, "objdump")
        nm = _find_binutil(program, flags, "nm")
        return cls(
            program=program,
            version=program_version(program),
            objdump=objdump,
            nm=nm,
            flags=list(flags),
            levels=list(levels),
            func0=bool(func0),
            timeout=float(timeout),
            form=form,
            comments=bool(comments),
        )

    @property
    def _is_clang(self) -> bool:
        return "clang" in self.version

    def with_flags(self, flags: Sequence[str]) -> "Compiler":
        """Return a copy that has `flags` in place of this one's."""
        return msgspec.structs.replace(self, flags=list(flags))

    def base_command(self, root: Path, level: str) -> list[str]:
        """Return the program and flags for compiling any file of `root` at the level, such as `O2`.

        The caller appends what to make, such as `-c -o unit.o`, and the file.
        """
        command = [self.program, "-pipe", "-w", "-fPIE"]
        if not self._is_clang:
            # gcc would turn one of two identical functions into a mere jump to the other.
            command.append("-fno-ipa-icf")
        if self.form == "labelled":
            # The code is the same, but relocations then tell a static variable from its neighbour.
            command.append("-fdata-sections")
        # `__FILE__` must not carry the folder's place on this machine into the listings.
        command.append(f"-fmacro-prefix-map={root}/=")
        command += with_absolute_paths(self.flags, root)
        # These come last, to override the user's. Link-time optimization would leave no code here.
        command += ["-fno-lto", f"-{level}"]
        return command

    def compile(self, root: Path, name: str, level: str, object_file: Path) -> dict[str, list[str]]:
        """Compile `root / name` into `object_file`, with debug information for source lines.

        `level` is an optimization level without its dash, such as `O2`.

        Returns:
            For each function that has others inlined into it, at any depth, their sorted names.

        Raises:
            RecordError: The file does not compile, or took too long.
        """
        report_flags = _CLANG_REPORT_FLAGS if self._is_clang else _GCC_REPORT_FLAGS
        output = self._run_compiler(
            root, name, level, [*report_flags, "-c", "-o", str(object_file)]
        )
        return _parse_inlining_report(output.stderr)

    def preprocess(self, root: Path, name: str, level: str) -> str:
        """Return the preprocessor's output for `root / name`, or raise a RecordError."""
        return self._run_compiler(root, name, level, ["-E"]).stdout

    def list_symbols(self, object_file: Path) -> str:
        """Return nm's table of an object file's symbols and their source lines."""
        command = [self.nm, "--format=sysv", "-l", "--defined-only", str(object_file)]
        return run_checked(command, timeout=self.timeout, failure_reason="not disassembled").stdout

    def disassemble(self, object_file: Path) -> dict[str, str]:
        """Map the name of each function in an object file to its assembly, or raise a RecordError.

        If this compiler's `form` is `raw`, the assembly shows addresses. The file is then first
        linked, if it can be, into a `.so` file that is left beside it.
        """
        if self.form == "labelled":
            disassemble = labelled_functions
            path = object_file
        else:
            disassemble = raw_functions
            path = self._link_if_possible(object_file)
        functions = disassemble(path, func0=self.func0, timeout=self.timeout, objdump=self.objdump)
        return listings_of(functions)

    def dependencies(self, root: Path, name: str) -> list[str]:
        """Return the paths of `root / name` and of every header that it includes, directly or not.

        The preprocessor is run for this compiler's optimization levels. A missing header is listed
        as its `#include` names it. A failure or a timeout raises nothing, and may shorten the list.

        The C file comes first, and system headers are included. Paths are as the compiler prints
        them, so they may have `..` or links in them. The compiler runs outside the sandbox, with
        all of `self.flags`, which must therefore be trusted.
        """
        source = str(root / name)
        paths = [source]
        for level in dict.fromkeys(map(preprocessing_level, self.levels)):
            command = [*self.base_command(root, level), *_DEPENDENCY_FLAGS, source]
            try:
                result = run_unchecked(command, self.timeout)
            except RecordError:  # It timed out. Compiling it will too, and will report that.
                break
            rule = os.fsdecode(result.stdout).replace("\\\n", " ")
            prerequisites = _MAKE_WORD.findall(rule)[1:]
            paths += (_MAKE_ESCAPE.sub(r"\1\2", word) for word in prerequisites)
        return list(dict.fromkeys(paths))

    def require_working(self, root: Path) -> None:
        """Compile and disassemble a trivial function, and raise a TokenmillError if that fails.

        Bad flags or missing tools then fail once, before any work, and not for every file. Relative
        paths in the flags start from `root`, and nothing is written there.
        """
        compiler = msgspec.structs.replace(self, timeout=PROBE_SECONDS)
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
            source = Path(scratch, "probe.c")
            source.write_text("int probe(void);\nint probe(void) { return 0; }\n")
            object_file = source.with_suffix(".o")
            try:
                compiler.compile(root, str(source), "O0", object_file)
                compiler.disassemble(object_file)
            except RecordError as error:
                detail = error.detail.replace(f"{scratch}/", "")
                raise TokenmillError(self._explain_broken_setup(error.reason, detail)) from None

    def _explain_broken_setup(self, reason: str, detail: str) -> str:
        """Return an error message, with advice, for tools that failed on a trivial test function.

        `reason` names the step: `not labelled`, `not disassembled`, or anything else for compiling.
        `detail` is the tool's own message, which is quoted.
        """
        if reason == "not labelled":
            return f"The code of {self.program} cannot be labelled: {detail}. Use --listing raw."
        if reason == "not disassembled":
            return (
                f"{self.objdump} cannot read the code of {self.program} ({detail}). Install the "
                "binutils for its processor, so that TARGET-objdump is on the PATH."
            )
        return (
            f"{self.program} cannot compile an empty function ({detail}). "
            "Check --cflags and --compiler."
        )

    def _run_compiler(
        self, root: Path, name: str, level: str, action_flags: list[str]
    ) -> ProgramText:
        """Run the compiler on `root / name` at a level such as `O2`, and return stdout and stderr.

        `action_flags`, such as `-E`, say what to make. A failure raises a RecordError whose message
        has paths relative to `root`.
        """
        command = [*self.base_command(root, level), *action_flags, str(root / name)]
        try:
            return run_checked(command, timeout=self.timeout, failure_reason="does not compile")
        except RecordError as error:
            raise RecordError(error.reason, error.detail.replace(f"{root}/", "")) from None

    def _link_if_possible(self, object_file: Path) -> Path:
        """Link an object file on its own into a shared library beside it, and return the library.

        If it cannot be linked, as with an undefined hidden symbol, return `object_file`. Its
        relocations then name the callees. A linker that times out raises a RecordError.
        """
        try:
            undefined_variables = ElfImage(object_file).undefined_variables()
        except RecordError:  # It is for another processor.
            undefined_variables = []
        # Code for an executable reaches other files' variables directly, so each needs an address.
        # They are put after the library's own data, which ends at `_end`.
        placements = [
            f"-Wl,--defsym,{name}=_end+{POINTER_BYTES * index}"
            for index, name in enumerate(undefined_variables)
        ]
        target_flags = [flag for flag in self.flags if _TARGET_FLAG.match(flag)]
        library = object_file.with_suffix(".so")
        command = [self.program, *target_flags, *_LINK_FLAGS, *placements]
        command += [str(object_file), "-o", str(library)]
        try:
            run_checked(command, timeout=self.timeout, failure_reason="not linked")
        except RecordError as error:
            if error.reason != "not linked":
                raise
            return object_file
        return library


def preprocessing_level(level: str) -> str:
    """Return one level for all those that preprocess alike: `O2` for `O1`, `O2` and `O3`.

    A header can only ask whether the compiler optimizes, and whether it does so for size.
    """
    return "O2" if level in ("O1", "O2", "O3") else level


def _parse_inlining_report(report: str) -> dict[str, list[str]]:
    """Map each caller in a compiler's report to the sorted names of the functions inlined into it.

    `report` is the stderr of gcc with `-fopt-info-inline-optimized`, or of clang with
    `-Rpass=inline`. Inlining at any depth counts. Names lose suffixes such as `.part.0`.
    """
    direct_callees = defaultdict(set)
    for match in _INLINING_REPORT.finditer(report):
        callee, caller = (base_name(name) for name in match.groups() if name)
        direct_callees[caller].add(callee)
    inlined = {}
    for caller, callees in direct_callees.items():
        reached = set(callees)
        unvisited = list(callees)
        while unvisited:
            new_callees = direct_callees.get(unvisited.pop(), set()) - reached
            reached |= new_callees
            unvisited += new_callees
        inlined[caller] = sorted(reached - {caller})
    return inlined


def _find_binutil(compiler: str, flags: Sequence[str], name: str) -> str:
    """Return the name or path of the binutils program `name` for the compiler's target processor.

    For a cross compiler, `objdump` gives a name such as `aarch64-linux-gnu-objdump`. A `--target=`
    in `flags` chooses clang's target. If there is no such program, the result is the plain `name`,
    and if that is not installed either, a TokenmillError is raised.
    """
    target_flags = [flag for flag in flags if flag.startswith("--target=")]

    def ask_compiler(option: str) -> str:
        result = run_unchecked([compiler, *target_flags, option], PROBE_SECONDS)
        return os.fsdecode(result.stdout).strip()

    candidates = []
    compilers_own = ask_compiler(f"-print-prog-name={name}")
    if os.path.isabs(compilers_own) and not target_flags:
        candidates.append(compilers_own)
    candidates.append(f"{ask_compiler('-dumpmachine')}-{name}")
    candidates += [f"{flag.removeprefix('--target=')}-{name}" for flag in target_flags]
    program = next(filter(shutil.which, candidates), name)
    require_program(program, INSTALL_BINUTILS)
    return program
