"""LLM4Decompile's two checks of one answer: does it compile, and does it pass the task's test?

A task has the original function (`c_func`), and a `main` that tests it (`c_test`). As in
LLM4Decompile, the answer and the test are compiled as one file, so the test calls the function by
the answer's own prototype. Three things keep the answer from deciding its own verdict:

1. Each is preprocessed without the other, so no macro of the answer reaches the test.
2. All that the answer defines, except the task's own names, is renamed. The test gets the real
   `strcmp` and `abort`, and its own `main`.
3. The program prints a password once the test has ended well. An exit status alone proves nothing.

The sandbox runs four scripts for an answer: one compiles it alone, one preprocesses it to look for
hidden assembly, one links it with the test, and one runs the program. Only stdout comes back, so a
script prints a marker between its results.
"""

import hashlib
import re
from functools import lru_cache
from typing import Literal, NamedTuple

from tokenmill.asm.corpus.names import BENCHMARK_NAME
from tokenmill.asm.corpus.programs import PROBE_SECONDS
from tokenmill.asm.decompilation.scoring.answer_text import (
    INLINE_KEYWORDS,
    extract_c,
    replace_words,
    system_headers,
    words_in,
)
from tokenmill.asm.decompilation.scoring.hidden_assembly import (
    adds_inline_assembly,
    find_hidden_assembly,
    mark_answer,
)
from tokenmill.asm.decompilation.scoring.sandbox import Sandbox
from tokenmill.asm.decompilation.scoring.toolchain import Toolchain
from tokenmill.core.errors import TokenmillError

ExecutionResult = Literal[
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

C_DIALECT = "gnu17"
# These allow what gcc 13 only warns of, and later versions and clang refuse.
LENIENT_FLAGS = (
    f"-std={C_DIALECT} -w -fpermissive -Wno-incompatible-pointer-types "
    "-Wno-implicit-function-declaration -Wno-implicit-int -Wno-int-conversion"
)
# A declaration, so that it survives preprocessing and still compiles.
_MARKER = "extern int tokenmill_part_starts_here;"
# The program's own output goes to a file. Only file descriptor 3, for the password, comes back.
_RUN_SCRIPT = "cat > answer && chmod +x answer && exec ./answer 3>&1 > printed"

# How the compiler's assembly (`cc -S`) defines a name: `name:`, `.comm name` or `.set name`.
_DEFINED_NAME = re.compile(r"^(?:([\w$]+):|\s*\.(?:comm|set)\s+([\w$]+))", re.MULTILINE)
_DEFINED_FUNCTION = re.compile(r"^\s*\.type\s+([\w$]+),\s*[@%]function", re.MULTILINE)
_INCLUDE_LINE = re.compile(r"^[ \t]*#[ \t]*include\b.*", re.MULTILINE)
# This pragma would send the test's calls to another function.
_RENAMING_PRAGMA = re.compile(r"^#pragma +redefine_extname.*", re.MULTILINE)
# The linker's messages name the compiler's temporary file, whose name is random.
_TEMPORARY_OBJECT_FILE = re.compile(r"\S*/cc\w{6}\.o")
_EXIT_FUNCTIONS = ("exit", "_exit", "_Exit", "quick_exit")

# The C that goes before and after the test. `WORD` stands for the password, which is also in these
# names so that the answer cannot call them. It is printed if the test exits or returns with 0.
_BEFORE_TEST = """
long WORD_write(int, const void *, __typeof__(sizeof 0)) __asm__("write");
void WORD_leave(int) __asm__("exit");
static int WORD_end(int status) {
    if (!status) WORD_write(3, "WORD", sizeof "WORD");
    return status;
}
static void WORD_exit(int status) { WORD_leave(WORD_end(status)); }
"""
# Linked with `--wrap=main`, the program starts here instead of in the test's `main`.
_AFTER_TEST = """
int __wrap_main(int count, char **words, char **environment) {
    return WORD_end(((int (*)(int, char **, char **))main)(count, words, environment));
}
"""


class ExecutionVerdict(NamedTuple):
    """How an answer fared with its task's test. `detail` has the error message, if there is one."""

    result: ExecutionResult
    detail: str = ""

    @property
    def compilable(self) -> bool:
        """Whether the answer compiled on its own, and defined the function."""
        return self.result in ("passed", "failed", "ended early", "timed out", "does not link")


class _PreparedTest(NamedTuple):
    """A task's test, ready to be joined to any answer.

    Attributes:
        includes: The `#include` lines of the original function and of the test.
        code: The test after preprocessing, without the headers' text.
        shared_names: The functions and variables that the test takes from the answer.
        function_names: The functions among them, which an answer must define.
        original_assembly: What the compiler makes of the original function with `-S`.
    """

    includes: str
    code: str
    shared_names: set[str]
    function_names: set[str]
    original_assembly: str


def execute_answer(answer: str, c_func: str, c_test: str, toolchain: Toolchain) -> ExecutionVerdict:
    """Compile a model's answer with a benchmark task's test, run it, and return the verdict.

    The verdict is a named tuple of `result`, such as `passed`, `failed` or `does not compile`, and
    the error message `detail`. A bad answer raises nothing.

    Args:
        answer: The model's text, which may have Markdown or reasoning around the C.
        c_func: The task's original C. It gives the headers and the names that the test needs.
        c_test: The task's test: a `main` that ends with status 0 if the function is right.
        toolchain: The compiler, and the sandbox in which every step runs.
    """
    if not answer.strip():
        return ExecutionVerdict("no answer")
    test = _prepare_test(c_func, c_test, toolchain)
    c = _without_inline(extract_c(answer, test.function_names))
    if adds_inline_assembly(c, c_func):
        return ExecutionVerdict("uses assembly")

    cc = f"{toolchain.command} {LENIENT_FLAGS}"
    compiled = toolchain.sandbox.run(
        f"cat > a.c && {cc} -E a.c -o a.i && {cc} -S a.i -o - && echo '{_MARKER}' && cat a.i",
        _source_file(test.includes, _MARKER, '#line 1 "answer.c"', c),
    )
    if compiled.status != 0:
        return ExecutionVerdict("does not compile", compiled.failure_message())
    assembly, headers, answer_code = compiled.stdout.decode(errors="replace").split(_MARKER, 2)
    for phrase in _hidden_assembly(c, assembly, test, toolchain):
        if phrase not in _hidden_assembly(c_func, test.original_assembly, test, toolchain):
            return ExecutionVerdict("uses assembly", phrase)
    if undefined := test.function_names - set(_DEFINED_FUNCTION.findall(assembly)):
        return ExecutionVerdict("no function", f"it does not define {min(undefined)}")

    # An answer cannot contain its own hash.
    password = "tokenmill_" + hashlib.sha256(compiled.stdout).hexdigest()[:16]
    own_names = _defined_names(assembly) - test.shared_names
    private_names = {name: f"answer_s_{name}" for name in own_names}
    source = _source_file(
        headers,
        replace_words(_RENAMING_PRAGMA.sub("", answer_code), private_names),
        _BEFORE_TEST.replace("WORD", password),
        replace_words(test.code, dict.fromkeys(_EXIT_FUNCTIONS, f"{password}_exit")),
        _AFTER_TEST.replace("WORD", password),
    )
    link_script = f"cat > a.i && {cc} a.i -o a -Wl,--wrap=main -lm && cat a"
    linked = toolchain.sandbox.run(link_script, source)
    if linked.status != 0:
        message = _TEMPORARY_OBJECT_FILE.sub("a.o", linked.failure_message())
        return ExecutionVerdict("does not link", message)
    return _run_program(linked.stdout, password, toolchain.sandbox)


def require_working_toolchain(toolchain: Toolchain) -> None:
    """Raise a TokenmillError unless a trivial, correct answer passes its test.

    Without this check, a broken compiler would give every model a score of 0.
    """
    verdict = execute_answer(
        answer="int func0(void) { return 0; }",
        c_func="#include <math.h>",
        c_test="int main(void) { return func0(); }",
        toolchain=toolchain._replace(sandbox=toolchain.sandbox.with_timeout(PROBE_SECONDS)),
    )
    if verdict.result != "passed":
        raise TokenmillError(
            f"{toolchain.command} cannot build an empty program "
            f"({verdict.detail or verdict.result}). "
            "Install it under /usr (on Debian: apt install gcc libc6-dev), or pass --compiler."
        )


def _hidden_assembly(c: str, assembly: str, test: _PreparedTest, toolchain: Toolchain) -> list[str]:
    """Preprocess `c`, and return a phrase for each way in which it could embed assembly.

    `c` is an answer to the task of `test`, or that task's original function. `assembly` is what the
    compiler has made of it with `-S`. A failure to preprocess gives a phrase too, and no error.
    """
    source = _source_file(test.includes, mark_answer(c, system_headers(c)))
    script = f"cat > a.c && {toolchain.command} {LENIENT_FLAGS} -E -P a.c"
    result = toolchain.sandbox.run(script, source)
    if result.status != 0:
        return find_hidden_assembly(None)
    # This pragma is removed before the program is linked, so it can do no harm here.
    preprocessed = _RENAMING_PRAGMA.sub("", result.stdout.decode(errors="replace"))
    return find_hidden_assembly(preprocessed, assembly)


def _run_program(executable: bytes, password: str, sandbox: Sandbox) -> ExecutionVerdict:
    """Run a test program, given as the bytes of its executable, and return the verdict.

    The result is `passed` if it exits with 0 and has written `password` to file descriptor 3, which
    it does when the test ends. Otherwise it is `ended early`, `failed` or `timed out`.
    """
    result = sandbox.run(_RUN_SCRIPT, executable)
    if result.status is None:
        return ExecutionVerdict("timed out")
    if result.status != 0:
        return ExecutionVerdict("failed", result.failure_message())
    if password.encode() not in result.stdout:
        detail = "the program exited with 0 before the test had passed"
        return ExecutionVerdict("ended early", detail)
    return ExecutionVerdict("passed")


@lru_cache(maxsize=256)  # A task comes once for each optimization level.
def _prepare_test(c_func: str, c_test: str, toolchain: Toolchain) -> _PreparedTest:
    """Preprocess a benchmark's test `c_test`, so that it can be compiled with any model's answer.

    `c_func` is the original function, whose macros the test may use. The result has the test's
    code, the `#include` lines of both, and the names that an answer must define for the test. If no
    function is found, as when `c_func` does not compile, that is `func0`. Results are cached.
    """
    includes = "\n".join(_INCLUDE_LINE.findall(f"{c_func}\n{c_test}"))
    source = _source_file(
        includes,
        _INCLUDE_LINE.sub("", _without_inline(c_func)),
        "#ifdef TOKENMILL_TEST",
        _MARKER,
        '#line 1 "test.c"',
        _INCLUDE_LINE.sub("", c_test),
        "#endif",
    )
    cc = f"{toolchain.command} {LENIENT_FLAGS}"
    script = f"cat > a.c; {cc} -S a.c -o -; echo '{_MARKER}'; {cc} -E -DTOKENMILL_TEST a.c"
    sandbox = toolchain.sandbox.with_timeout(max(toolchain.sandbox.timeout, PROBE_SECONDS))
    output = sandbox.run(script, source).stdout.decode(errors="replace")
    assembly = output.partition(_MARKER)[0]
    test_code = output.rpartition(_MARKER)[2]

    shared_names = (_defined_names(assembly) & words_in(test_code)) - {"main"}
    function_names = shared_names & set(_DEFINED_FUNCTION.findall(assembly))
    if not function_names:
        function_names = {BENCHMARK_NAME}
    return _PreparedTest(
        includes=includes,
        code=test_code,
        shared_names=shared_names | function_names,
        function_names=function_names,
        original_assembly=assembly,
    )


def _without_inline(c: str) -> str:
    """Return `c` without `inline` keywords, with which a function may be compiled to nothing."""
    return replace_words(c, dict.fromkeys(INLINE_KEYWORDS, ""))


def _defined_names(assembly: str) -> set[str]:
    """Return the functions and variables that the output of `cc -S` defines."""
    return {label or directive_name for label, directive_name in _DEFINED_NAME.findall(assembly)}


def _source_file(*parts: str) -> bytes:
    """Join texts into a C file. It ends in an empty line, in case the last ends in a backslash."""
    return "\n".join([*parts, "\n"]).encode(errors="replace")
