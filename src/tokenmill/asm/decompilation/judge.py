"""LLM4Decompile's two checks of one answer: does it compile, and does it pass the task's test?"""

import shutil
from dataclasses import replace
from typing import Literal, NamedTuple

from tokenmill.asm.decompilation.sandbox import Outcome, Sandbox
from tokenmill.core.errors import TokenmillError

Result = Literal["passed", "failed", "timed out", "does not link", "does not compile", "no answer"]

_COMPILE = "cat > answer.c && gcc -w -S answer.c -o answer.s"
_BUILD = "cat > answer.c && gcc -w answer.c -o answer -lm && cat answer"
_RUN = "cat > answer && chmod +x answer && exec ./answer"


class Verdict(NamedTuple):
    result: Result
    detail: str = ""

    @property
    def compilable(self) -> bool:
        return self.result not in ("does not compile", "no answer")


def judge(answer: str, c_func: str, c_test: str, sandbox: Sandbox) -> Verdict:
    if not answer.strip():  # gcc would take it, but it is no decompilation.
        return Verdict("no answer")
    includes = [line for line in f"{c_func}\n{c_test}".split("\n") if "#include" in line]
    test = [line for line in c_test.split("\n") if "#include" not in line]
    compiled = sandbox.run(_COMPILE, _source([*includes, answer]))
    if compiled.status != 0:
        return Verdict("does not compile", _cause(compiled))
    built = sandbox.run(_BUILD, _source([*includes, answer, *test]))
    if built.status != 0:
        return Verdict("does not link", _cause(built))
    ran = sandbox.run(_RUN, built.stdout)
    if ran.status is None:
        return Verdict("timed out")
    return Verdict("passed") if ran.status == 0 else Verdict("failed", _cause(ran))


def require_working(sandbox: Sandbox) -> None:
    """A broken sandbox or compiler would score every answer 0, so try one that is right."""
    unsafe = "or pass --no-sandbox to run generated C with your own rights."
    if sandbox.isolated and not shutil.which("bwrap"):
        raise TokenmillError(
            "Generated C is run only in a sandbox, and bwrap was not found. "
            f"Install it (on Debian: apt install bubblewrap), {unsafe}"
        )
    sandbox = replace(sandbox, timeout=60)
    try:
        started = sandbox.run("true")
    except OSError as error:
        started = Outcome(1, b"", str(error))
    if started.status != 0:
        raise TokenmillError(
            f"The sandbox does not start ({_cause(started)}). It needs bubblewrap 0.8, prlimit "
            f"and unprivileged user namespaces: provide them, {unsafe}"
        )
    verdict = judge("int main(void) { return 0; }", "#include <math.h>", "", sandbox)
    if verdict.result != "passed":
        raise TokenmillError(
            f"gcc cannot build an empty program ({verdict.detail}). "
            "Install it under /usr (on Debian: apt install gcc libc6-dev)."
        )


def _source(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode(errors="replace")


def _cause(outcome: Outcome) -> str:
    if outcome.status is None:
        return "timed out"
    lines = outcome.stderr.splitlines()
    telling = [line for line in lines if "error" in line or "undefined" in line]
    return next(iter(telling + lines), f"exit status {outcome.status}")[:300]
