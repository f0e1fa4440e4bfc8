"""The compiler that judges answers, in its sandbox."""

import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenmill.asm.decompilation.sandbox import Outcome, Sandbox
from tokenmill.core.errors import TokenmillError

_UNSAFE = "or pass --no-sandbox to run generated C with your own rights."
_INSTALLED = ("bin", "lib", "lib64", "libexec", "include", "*-linux-*", "*-elf", "*-eabi*")


class Toolchain(NamedTuple):
    """`command` starts the compiler in a script that `sandbox` runs."""

    command: str
    version: str
    sandbox: Sandbox


def find_toolchain(compiler: str | None, sandbox: Sandbox) -> Toolchain:
    """The system's gcc, or `compiler`, whose own folders the sandbox is then shown."""
    _require_starting(replace(sandbox, timeout=60))
    program = "gcc"
    if compiler is not None:
        if (found := shutil.which(compiler)) is None:
            raise TokenmillError(f"{compiler} was not found. Give --compiler a program or a path.")
        program = os.path.abspath(found)
        sandbox = replace(sandbox, shown=_installation(Path(program)))
    command = shlex.quote(program)
    asked = replace(sandbox, timeout=60).run(f"{command} --version")
    if asked.status != 0:
        raise TokenmillError(
            f"{program} does not start in the sandbox ({cause(asked)}). Install it under /usr "
            f"(on Debian: apt install gcc libc6-dev) or where every user can read it, {_UNSAFE}"
        )
    return Toolchain(command, asked.stdout.decode(errors="replace").partition("\n")[0], sandbox)


def cause(outcome: Outcome) -> str:
    """The line that best says why a script failed."""
    if outcome.status is None:
        return "timed out"
    lines = outcome.stderr.splitlines()
    telling = [line for line in lines if "error:" in line or "undefined reference" in line]
    return next(iter(telling + lines), f"exit status {outcome.status}")[:300]


def _installation(program: Path) -> tuple[str, ...]:
    """Not the whole prefix, which may be someone's home."""
    folders = {program.parent, program.resolve().parent}
    prefixes = [folder.parent for folder in folders if folder.name == "bin"]
    parts = {part for prefix in prefixes for name in _INSTALLED for part in prefix.glob(name)}
    paths = {program.resolve(), *parts} | (set() if program.parent in parts else {program})
    return tuple(sorted(map(str, paths)))


def _require_starting(sandbox: Sandbox) -> None:
    if sandbox.isolated and not shutil.which("bwrap"):
        raise TokenmillError(
            "Generated C is run only in a sandbox, and bwrap was not found. "
            f"Install it (on Debian: apt install bubblewrap), {_UNSAFE}"
        )
    try:
        started = sandbox.run("true")
    except OSError as error:
        started = Outcome(1, b"", str(error))
    if started.status != 0:
        raise TokenmillError(
            f"The sandbox does not start ({cause(started)}). It needs bubblewrap 0.8, prlimit "
            f"and unprivileged user namespaces: provide them, {_UNSAFE}"
        )
