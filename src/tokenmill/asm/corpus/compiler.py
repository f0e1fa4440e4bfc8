"""From one C file to a record for each function and optimisation level."""

import os
import re
import shlex
import tempfile
from functools import partial
from pathlib import Path

import msgspec

from tokenmill.asm.corpus.c_source import function_sources
from tokenmill.asm.corpus.disassemble import disassemble
from tokenmill.asm.corpus.labelled import labelled_listings
from tokenmill.asm.corpus.programs import capture, run_program
from tokenmill.asm.prompt import Form
from tokenmill.core.errors import RecordError, TokenmillError

LEVELS = ("O0", "O1", "O2", "O3")

# A shared library links with no `main` and with callees undefined, and still names them in its
# PLT. Without interposition, calls and inlining within the file are those of an executable.
_LINK = ["-shared", "-fPIC", "-fno-semantic-interposition", "-Wl,-Bsymbolic", "-nodefaultlibs"]
_MAKE_WORD = re.compile(r"(?:\\ |[^ \n])+")
_LINKER_FAILED = re.compile(r"ld returned|linker command failed|\bld(\.\w+)?: ")


class Function(msgspec.Struct, omit_defaults=True):
    """A record of the corpus: one function at one level. `c` is its source, if that was found."""

    name: str
    source_file: str
    opt: str
    asm: str
    c: str | None = None


class Compiler(msgspec.Struct, frozen=True):
    program: str
    flags: list[str]
    levels: list[str]
    func0: bool
    timeout: float
    listing: Form = "raw"

    def functions(self, root: Path, name: str) -> list[Function]:
        """Compile `root / name` at every level, or raise a RecordError with the reason."""
        records: list[Function] = []
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
            binary = Path(scratch, "unit.so")
            sources: dict[str, str] = {}
            for level in self.levels:
                first = level == self.levels[0]
                self._compile(root, name, [f"-{level}", *(["-g1"] if first else [])], binary)
                if first:
                    sources = function_sources(binary, func0=self.func0, timeout=self.timeout)
                read = labelled_listings if self.listing == "labelled" else disassemble
                listings = read(binary, func0=self.func0, timeout=self.timeout)
                records += (
                    Function(symbol, readable_name(name), level, listing, sources.get(symbol))
                    for symbol, listing in listings.items()
                )
        return records

    def dependencies(self, root: Path, name: str) -> list[str]:
        """The paths of `root / name` and of all that it includes, or would if they were there."""
        paths = [str(root / name)]
        # Headers may ask whether the compiler optimises, and for size.
        for level in dict.fromkeys("O2" if each in LEVELS[1:] else each for each in self.levels):
            command = [self.program, "-w", "-fPIC", *self.flags, f"-{level}", "-M", "-MG"]
            try:
                _, rule, _ = capture([*command, "-MT", "", "-MF", "-", paths[0]], self.timeout)
            except RecordError:  # compiling it will time out too
                break
            words = _MAKE_WORD.findall(os.fsdecode(rule).replace("\\\n", " "))[1:]
            paths += (re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words)
        return list(dict.fromkeys(paths))

    def check(self) -> None:
        """Fail once, before any work, if the flags or the installation can compile nothing."""
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch:
            Path(scratch, "probe.c").write_text("int probe(void);\nint probe(void) { return 0; }\n")
            patient = msgspec.structs.replace(self, timeout=60)
            try:
                patient._compile(Path(scratch), "probe.c", [], Path(scratch, "probe.so"))
            except RecordError as error:
                raise TokenmillError(
                    f"{self.program} cannot compile an empty function ({error.detail}). "
                    "Check --cflags and --compiler."
                ) from None

    def _compile(self, root: Path, name: str, options: list[str], binary: Path) -> None:
        # `__FILE__` must not carry the folder's place on this machine into the addresses.
        portable = f"-fmacro-prefix-map={root}/="
        mode = ["-fPIE", "-c"] if self.listing == "labelled" else _LINK
        command = [self.program, "-pipe", "-w", portable, *mode, *self.flags, *options]
        command += [str(root / name), "-o", str(binary)]
        run = partial(run_program, timeout=self.timeout, failure="does not compile")
        try:
            try:
                run(command)
            except RecordError as error:
                if not _LINKER_FAILED.search(error.detail):
                    raise
                # As with an undefined hidden symbol. Relocations still name the callees.
                run([*command, "-c"])
        except RecordError as error:
            detail = error.detail.replace(f"{root}/", "").replace(f"{binary.parent}/", "")
            raise RecordError(error.reason, detail) from None


def readable_name(name: str) -> str:
    """A file name that JSON can hold, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def parse_flags(cflags: str, root: Path) -> list[str]:
    """The words of `cflags`, with absolute paths for the include folders.

    An include folder is looked for in the current folder, then in `root`.
    """
    try:
        words = iter(shlex.split(cflags))
    except ValueError as error:
        raise TokenmillError(f"--cflags cannot be split into words: {error}.") from None
    flags = []
    for word in words:
        option = next((o for o in ("-I", "-isystem", "-iquote") if word.startswith(o)), None)
        if option is None:
            flags.append(word)
            continue
        name = word.removeprefix(option) or next(words, "")
        folder = next((f for f in (Path(name), root / name) if name and f.is_dir()), None)
        if folder is None:
            raise TokenmillError(
                f"--cflags has {option} {name}, but there is no such folder here or in {root}."
            )
        flags += [option, str(folder.resolve())]
    return flags
