"""Compile a model's answer on its own, in the sandbox."""

import io
import shlex
import tarfile
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.asm.corpus.programs import INSTALL_BINUTILS, require_program
from tokenmill.asm.decompilation.ranking.build_flags import Build
from tokenmill.asm.decompilation.scoring.answer_text import COMMON_HEADERS, system_headers
from tokenmill.asm.decompilation.scoring.execution import LENIENT_FLAGS
from tokenmill.asm.decompilation.scoring.hidden_assembly import find_hidden_assembly, mark_answer
from tokenmill.asm.decompilation.scoring.sandbox import Sandbox
from tokenmill.asm.decompilation.scoring.toolchain import find_toolchain
from tokenmill.core.errors import RecordError, TokenmillError

_TIMEOUT_SECONDS = 30


class CompiledAnswer(NamedTuple):
    """An answer that the compiler has accepted.

    Attributes:
        object_code: The bytes of its object file.
        hidden_assembly: A phrase for each way in which it reaches the assembler. Plain C has none.
    """

    object_code: bytes
    hidden_assembly: list[str]


class AnswerCompiler:
    """A C compiler in the sandbox. Several threads may use it at once.

    Attributes:
        version: The first line of the compiler's `--version`.
    """

    def __init__(self, compiler: str | None, flags: Sequence[str], *, sandbox: bool) -> None:
        """Check that the compiler works in the sandbox, and raise a TokenmillError if not.

        `compiler` is a name or a path, or None for the system's gcc. `flags` are the user's, and
        override those that are inferred from a listing, except for the optimization level. Without
        `sandbox`, the compiler runs with the user's own rights.
        """
        self._toolchain = find_toolchain(compiler, Sandbox(_TIMEOUT_SECONDS, isolated=sandbox))
        require_program("objdump", INSTALL_BINUTILS)
        self._flags = flags
        self.version = self._toolchain.version
        try:
            self._compile(_source_file("void f(void) {}", "f", ["stdio.h"]), Build("O0", ()))
        except RecordError as error:
            raise TokenmillError(
                f"{self._toolchain.command} cannot compile an empty function ({error.detail}). "
                "Check --compiler and --cflags, and that the C library's headers are installed."
            ) from None

    def compile(self, c: str, function: str, build: Build) -> CompiledAnswer:
        """Compile the C text `c`, which should define `function`, with the common headers.

        If that fails, it is tried with only its own headers, since it may redefine a common name.

        `function` is the function's name, and `build` gives the optimization level and the flags.
        The result has the object file's bytes, and says whether the answer hides any assembly.

        Raises:
            RecordError: It does not compile. The `detail` is the compiler's first error.
        """
        own_headers = system_headers(c)
        try:
            return self._compile(_source_file(c, function, [*COMMON_HEADERS, *own_headers]), build)
        except RecordError as with_common_headers:
            try:
                return self._compile(_source_file(c, function, own_headers), build)
            except RecordError:
                raise with_common_headers from None

    def _compile(self, source: bytes, build: Build) -> CompiledAnswer:
        """Preprocess, compile and assemble a file from `_source_file`, or raise a RecordError.

        `source` is that file's content, and the work is done in the sandbox. The result has the
        object file's bytes, and says whether the answer hides any assembly.
        """
        # With -fdata-sections, relocations tell a static variable from its neighbour.
        flags = shlex.join([*build.flags, "-fdata-sections", *self._flags, f"-{build.level}"])
        cc = f"{self._toolchain.command} {LENIENT_FLAGS} {flags} -fno-lto"
        steps = [
            "cat > a.c",
            f"{cc} -S a.c -o a.s",
            f"{cc} -E -P a.c -o a.i",
            f"{cc} -c a.s -o a.o",
            "tar cf - a.i a.s a.o",
        ]
        result = self._toolchain.sandbox.run(" && ".join(steps), source)
        if result.status != 0:
            raise RecordError("does not compile", result.failure_message())
        files = _unpack(result.stdout)
        preprocessed = files["a.i"].decode(errors="replace")
        assembly = files["a.s"].decode(errors="replace")
        return CompiledAnswer(files["a.o"], find_hidden_assembly(preprocessed, assembly))


def _source_file(c: str, function: str, headers: Sequence[str]) -> bytes:
    """Return a C file with those of the system's `headers` that exist, and then `c`.

    `function` names the function that `c` defines. The file takes its address, so that its code is
    emitted even if it is `static` or `inline`. `headers` are names such as `stdio.h`.
    """
    lines = ["#define _GNU_SOURCE"] if "_GNU_SOURCE" in c else []
    lines.append(mark_answer(c, headers))
    # A function that is `inline` or `static` would otherwise be compiled to nothing.
    lines.append(f"extern __typeof__({function}) {function};")
    lines.append(f"void *tokenmill_kept_function = (void *){function};")
    return "\n".join([*lines, ""]).encode(errors="replace")


def _unpack(archive: bytes) -> dict[str, bytes]:
    """Return the content of each file in a tar archive, by its name."""
    files = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if content := tar.extractfile(member):
                files[member.name] = content.read()
    return files
