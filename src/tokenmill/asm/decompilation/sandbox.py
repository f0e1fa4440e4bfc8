"""Run untrusted code under bubblewrap: no network, no user files, and limits on all it can use."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

MEMORY_BYTES = 1 << 30
OUTPUT_BYTES = 8 << 20
SCRATCH_BYTES = 64 << 20
PROCESSES = 8
SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)

_NOBODY = 65534
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


class Outcome(NamedTuple):
    status: int | None
    """None if time ran out; 128 and the signal's number if one ended it."""
    stdout: bytes
    stderr: str


@dataclass(frozen=True)
class Sandbox:
    timeout: float
    isolated: bool = True
    shown: tuple[str, ...] = ()
    """Paths that a script may read, besides the system's."""

    def run(self, script: str, stdin: bytes = b"") -> Outcome:
        """Run a shell script in a fresh, empty folder. Nothing but its output outlives it."""
        with (
            tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch,
            # Files, not pipes, so that the limit on a file's size also limits output.
            tempfile.TemporaryFile() as stdout,
            tempfile.TemporaryFile() as stderr,
        ):
            with subprocess.Popen(
                [*self._wrappers(), "sh", "-c", script],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                **self._surroundings(scratch),
            ) as process:
                status = self._wait(process, stdin)
            stdout.seek(0)
            stderr.seek(0)
            complaints = stderr.read(4096).decode(errors="replace")
            return Outcome(status, stdout.read(OUTPUT_BYTES), complaints)

    def _wait(self, process: subprocess.Popen[bytes], stdin: bytes) -> int | None:
        try:
            process.communicate(stdin, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def _wrappers(self) -> list[str]:
        limits = ["prlimit", f"--as={MEMORY_BYTES}", f"--fsize={OUTPUT_BYTES}", "--core=0"]
        if not self.isolated:
            return limits if shutil.which("prlimit") else []
        return [
            shutil.which("bwrap") or "bwrap",
            *("--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"),
            *(word for path in SYSTEM for word in ("--ro-bind-try", path, path)),
            *("--dev", "/dev", "--remount-ro", "/dev"),
            *("--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *(word for path in self.shown for word in ("--ro-bind", path, path)),
            *("--remount-ro", "/"),
            # Set inside the user namespace, the count of processes is this sandbox's alone.
            *(*limits, f"--nproc={PROCESSES}"),
        ]

    def _surroundings(self, scratch: str) -> dict[str, Any]:
        if not self.isolated:
            path = os.environ.get("PATH", _SYSTEM_PATH)
            return {"cwd": scratch, "env": {"PATH": path, "LC_ALL": "C", "TMPDIR": scratch}}
        surroundings: dict[str, Any] = {"cwd": "/", "env": {"PATH": _SYSTEM_PATH, "LC_ALL": "C"}}
        if os.geteuid() == 0:  # The kernel does not limit root's processes.
            surroundings |= {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
        return surroundings
