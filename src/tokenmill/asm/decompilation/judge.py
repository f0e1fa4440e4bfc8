"""LLM4Decompile's two checks of one answer: does it compile, and does it pass the task's test?

As there, answer and test are one file, so the test calls the function by the answer's own
prototype. Three things keep the answer from deciding the verdict:

1. Each is preprocessed without the other, so no macro of the answer reaches the test.
2. All that the answer defines, but the task's own names, is renamed. The test gets the real
   `strcmp` and `abort`, and its own `main`.
3. The program prints a word once the test has ended well. An exit status alone proves nothing.
"""

import hashlib
import re
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

from tokenmill.asm.decompilation.answer_text import adds_assembly, c_in, renamed, words
from tokenmill.asm.decompilation.toolchain import Toolchain, cause
from tokenmill.core.errors import TokenmillError

Result = Literal[
    "passed",
    "failed",
    "ended early",
    "timed out",
    "does not link",
    "does not compile",
    "no function",
    "uses assembly",
    "no answer",
]

DIALECT = "gnu17"
# What gcc 13 only warns of, and later versions and clang refuse.
_LENIENT = ("implicit-function-declaration", "implicit-int", "int-conversion")
_FLAGS = " ".join(
    [f"-std={DIALECT} -w -fpermissive -Wno-incompatible-pointer-types"]
    + [f"-Wno-{name}" for name in _LENIENT]
)
_RUN = "cat > answer && chmod +x answer && exec ./answer 3>&1 > printed"
_MARK = "extern int tokenmill_part_starts_here;"
_LABEL = re.compile(r"^(?:([\w$]+):|\s*\.(?:comm|set)\s+([\w$]+))", re.MULTILINE)
_FUNCTION = re.compile(r"^\s*\.type\s+([\w$]+),\s*[@%]function", re.MULTILINE)
# With these a function may be compiled to nothing.
_INLINE = dict.fromkeys(("inline", "__inline", "__inline__"), "")
# It would send the test's calls to another function.
_REDIRECTION = re.compile(r"^#pragma +redefine_extname.*", re.MULTILINE)
_EXITS = ("exit", "_exit", "_Exit", "quick_exit")
_ENDING = """
long WORD_write(int, const void *, __typeof__(sizeof 0)) __asm__("write");
void WORD_leave(int) __asm__("exit");
static int WORD_end(int status) {
    if (!status) WORD_write(3, "WORD", sizeof "WORD");
    return status;
}
static void WORD_exit(int status) { WORD_leave(WORD_end(status)); }
"""
_START = """
int __wrap_main(int count, char **words, char **environment) {
    return WORD_end(((int (*)(int, char **, char **))main)(count, words, environment));
}
"""


class Verdict(NamedTuple):
    result: Result
    detail: str = ""

    @property
    def compilable(self) -> bool:
        return self.result in ("passed", "failed", "ended early", "timed out", "does not link")


class _Task(NamedTuple):
    includes: str
    test: str
    """Preprocessed, without the headers."""
    shared: set[str]
    """What the test takes from the answer."""
    functions: set[str]


def judge(answer: str, c_func: str, c_test: str, tools: Toolchain) -> Verdict:
    if not answer.strip():
        return Verdict("no answer")
    task = _prepare(c_func, c_test, tools)
    answer = renamed(c_in(answer, task.functions), _INLINE)
    if adds_assembly(answer, c_func):
        return Verdict("uses assembly")
    cc = f"{tools.command} {_FLAGS}"
    compiled = tools.sandbox.run(
        f"cat > a.c && {cc} -E a.c -o a.i && {cc} -S a.i -o - && echo '{_MARK}' && cat a.i",
        _bytes(task.includes, _MARK, '#line 1 "answer.c"', answer),
    )
    if compiled.status != 0:
        return Verdict("does not compile", cause(compiled))
    assembly, headers, code = _text(compiled.stdout).split(_MARK, 2)
    if absent := task.functions - set(_FUNCTION.findall(assembly)):
        return Verdict("no function", f"it does not define {min(absent)}")
    # An answer cannot spell its own hash.
    word = "tokenmill_" + hashlib.sha256(compiled.stdout).hexdigest()[:16]
    private = {name: f"answer_s_{name}" for name in _defined(assembly) - task.shared}
    source = _bytes(
        headers,
        renamed(_REDIRECTION.sub("", code), private),
        _ENDING.replace("WORD", word),
        renamed(task.test, dict.fromkeys(_EXITS, f"{word}_exit")),
        _START.replace("WORD", word),
    )
    built = tools.sandbox.run(f"cat > a.i && {cc} a.i -o a -Wl,--wrap=main -lm && cat a", source)
    if built.status != 0:
        return Verdict("does not link", re.sub(r"\S*/cc\w{6}\.o", "a.o", cause(built)))
    ran = tools.sandbox.run(_RUN, built.stdout)
    if ran.status is None:
        return Verdict("timed out")
    if ran.status != 0:
        return Verdict("failed", cause(ran))
    if word.encode() not in ran.stdout:
        return Verdict("ended early", "the program exited with 0 before the test had passed")
    return Verdict("passed")


def require_working(tools: Toolchain) -> None:
    """A broken compiler would score every answer 0, so try one that is right."""
    patient = tools._replace(sandbox=replace(tools.sandbox, timeout=60))
    right = "int func0(void) { return 0; }"
    verdict = judge(right, "#include <math.h>", "int main(void) { return func0(); }", patient)
    if verdict.result != "passed":
        raise TokenmillError(
            f"{tools.command} cannot build an empty program ({verdict.detail or verdict.result}). "
            "Install it under /usr (on Debian: apt install gcc libc6-dev), or pass --compiler."
        )


@lru_cache(maxsize=256)  # A task comes once for each level.
def _prepare(c_func: str, c_test: str, tools: Toolchain) -> _Task:
    is_include = re.compile(r"^[ \t]*#[ \t]*include\b.*", re.MULTILINE)
    includes = "\n".join(is_include.findall(f"{c_func}\n{c_test}"))
    original, test = (is_include.sub("", text) for text in (renamed(c_func, _INLINE), c_test))
    cc = f"{tools.command} {_FLAGS}"
    done = replace(tools.sandbox, timeout=max(tools.sandbox.timeout, 60)).run(
        f"cat > a.c; {cc} -S a.c -o -; echo '{_MARK}'; {cc} -E -DTOKENMILL_TEST a.c",
        _bytes(
            includes, original, "#ifdef TOKENMILL_TEST", _MARK, '#line 1 "test.c"', test, "#endif"
        ),
    )
    assembly, test = _text(done.stdout).partition(_MARK)[0], _text(done.stdout).rpartition(_MARK)[2]
    shared = (_defined(assembly) & words(test)) - {"main"}
    functions = shared & set(_FUNCTION.findall(assembly)) or {"func0"}
    return _Task(includes, test, shared | functions, functions)


def _defined(assembly: str) -> set[str]:
    return {label or other for label, other in _LABEL.findall(assembly)}


def _bytes(*parts: str) -> bytes:
    return "\n".join([*parts, "\n"]).encode(errors="replace")


def _text(printed: bytes) -> str:
    return printed.decode(errors="replace")
