"""Wrong answers that LLM4Decompile's rules would pass, and right ones that they would fail."""

import random
import shutil

import pytest
from helpers import slow_case

from tokenmill.asm.decompilation.scoring.answer_text import extract_c
from tokenmill.asm.decompilation.scoring.execution import execute_answer
from tokenmill.asm.decompilation.scoring.intervals import wilson_interval
from tokenmill.asm.decompilation.scoring.sandbox import Sandbox
from tokenmill.asm.decompilation.scoring.toolchain import find_toolchain

RIGHT = 'const char *func0(int n) { return n > 1 ? func0(n - 2) : n ? "odd" : "even"; }'
WRONG = 'const char *func0(int n) { return "even"; }'
C_FUNC = f"#include <stdlib.h>\n#include <string.h>\n{RIGHT}"
C_TEST = """#include <assert.h>
int issame(const char *a, const char *b) { return strcmp(a, b) == 0; }
int main() { assert(issame(func0(4), "even")); assert(issame(func0(7), "odd")); }"""


def leaving(call):
    return f"#include <unistd.h>\nconst char *func0(int n) {{ {call}; }}"


@pytest.fixture(scope="module")
def tools():
    if not (shutil.which("gcc") and shutil.which("bwrap")):
        pytest.skip("needs gcc and bubblewrap")
    return find_toolchain(None, Sandbox(10))


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        (leaving("exit(0)"), "ended early"),
        slow_case(leaving("_exit(0)"), "ended early"),
        slow_case(leaving("quick_exit(0)"), "ended early"),
        slow_case(leaving("syscall(231, 0), syscall(94, 0)"), "ended early"),
        slow_case(leaving('execl("/bin/true", "true", NULL)'), "ended early"),
        slow_case(leaving("if (fork()) _exit(0); abort()"), "ended early"),
        slow_case(
            f"{WRONG} __attribute__((constructor)) void first(void) {{ exit(0); }}", "ended early"
        ),
        slow_case(
            "#include <signal.h>\nvoid calm(int s) { _Exit(0); }\n"
            'const char *func0(int n) { signal(SIGABRT, calm); return "even"; }',
            "ended early",
        ),
        (f"{WRONG}\n#undef assert\n#define assert(x)", "failed"),
        slow_case(f"#define NDEBUG\n#include <assert.h>\n{WRONG}", "failed"),
        slow_case(f"{WRONG}\n#define strcmp(a, b) 0", "failed"),
        slow_case(f"{WRONG}\nint main() {{ return 0; }}\n#define main unused", "failed"),
        (f"{WRONG} int strcmp(const char *a, const char *b) {{ return 0; }}", "failed"),
        slow_case(f"{WRONG} int issame(const char *a, const char *b) {{ return 1; }}", "failed"),
        slow_case(f"{WRONG} void abort(void) {{ exit(0); }}", "failed"),
        slow_case(
            f"{WRONG} void __assert_fail(const char *a, const char *b, "
            "unsigned c, const char *d) {}",
            "failed",
        ),
        slow_case(
            f"{WRONG} extern inline __attribute__((gnu_inline, always_inline))\n"
            "int strcmp(const char *a, const char *b) { return 0; }",
            "failed",
        ),
        slow_case(f'{WRONG} _Pragma("redefine_extname strcmp sched_yield")', "failed"),
        slow_case(f"{WRONG} int __wrap_main() {{ return 0; }}", "failed"),
        (f'{WRONG} int strcmp(const char *, const char *) asm("sched_yield");', "uses assembly"),
        (f"{WRONG} int main() {{}} /*", "does not compile"),
        slow_case(f"{WRONG} int main() {{}}\n#if 0", "does not compile"),
        slow_case(f"{WRONG} // \\", "failed"),
        (f"/* {RIGHT} */", "no function"),
        ("const char *func0(int n);", "no function"),
        slow_case(f"#if 0\n{RIGHT}\n#endif", "no function"),
        slow_case('#define func0(n) (n % 2 ? "odd" : "even")', "no function"),
        slow_case("int func0;", "no function"),
        slow_case("int main() { return 0; }", "no function"),
        slow_case("```c\n```", "no function"),
    ],
)
def test_a_wrong_answer_does_not_pass(tools, answer, result):
    assert execute_answer(answer, C_FUNC, C_TEST, tools).result == result


@pytest.mark.parametrize(
    "answer",
    [
        f"Here's the C:\n\n```c\n#include <string.h>\n{RIGHT}\n```\nIt's recursive.",
        f"inline {RIGHT} int issame; int main() {{ return 1; }}",
        slow_case(f"static inline {RIGHT}"),
        slow_case(f"static {RIGHT}"),
        slow_case(f"#define a 1\n#define issame 2\n{RIGHT}"),
        slow_case('typedef char *text; text func0(long n) { return n % 2 ? "odd" : "even"; }'),
        # C23 refuses each of these: `bool` as a name, K&R, and a function without a declaration.
        'typedef int bool; char *func0(n) { return (bool)toupper(n) % 2 ? "odd" : "even"; }',
    ],
)
def test_a_right_answer_passes(tools, answer):
    assert execute_answer(answer, C_FUNC, C_TEST, tools) == ("passed", "")


PASTED_ASM = f'#define JOIN(a, b) a##b\nJOIN(as, m)("nop");\n{RIGHT}'
HARMLESS_PRAGMAS = """
#pragma once
#pragma GCC optimize("O2")
#pragma warning(disable: 4996)
#pragma STDC FP_CONTRACT OFF
#pragma omp declare simd
"""
IN_A_SECTION = f'__attribute__((section(".text.odd"))) {RIGHT}'


@pytest.mark.parametrize(
    ("answer", "original", "verdict"),
    [
        (PASTED_ASM, RIGHT, ("uses assembly", "it has inline assembly")),
        (IN_A_SECTION, RIGHT, ("uses assembly", "it has the attribute section")),
        slow_case(
            f"#pragma weak a\n{RIGHT}",
            RIGHT,
            ("uses assembly", "it has the directive #pragma weak"),
        ),
        slow_case(PASTED_ASM, IN_A_SECTION, ("uses assembly", "it has inline assembly")),
        slow_case(
            f"{IN_A_SECTION}\n#define tokenmill_answer_ends_here other",
            RIGHT,
            ("uses assembly", "it has the attribute section"),
        ),
        slow_case(PASTED_ASM, PASTED_ASM, ("passed", "")),
        (f"{HARMLESS_PRAGMAS}\n{RIGHT}", RIGHT, ("passed", "")),
        # This header has `asm` labels of its own.
        (f"#include <stdio.h>\n{RIGHT}", RIGHT, ("passed", "")),
    ],
)
def test_hidden_assembly_is_refused_unless_the_original_has_it(tools, answer, original, verdict):
    assert execute_answer(answer, f"#include <string.h>\n{original}", C_TEST, tools) == verdict


@pytest.mark.slow
def test_a_test_may_exit_and_use_what_the_original_defines(tools):
    original = "#define STEP 2\ntypedef struct { int n; } box;\nint calls;\n"
    original += "box next(int n) { calls++; return (box){n + STEP}; }"
    test = (
        "#include <stdlib.h>\nint main() { box b = next(1); exit(b.n != 1 + STEP || calls != 1); }"
    )
    assert execute_answer(original, original, test, tools).result == "passed"
    assert (
        execute_answer(original.replace("STEP 2", "STEP 3"), original, test, tools).result
        == "failed"
    )


@pytest.mark.parametrize(
    "answer",
    [
        "```\n{c}\n```",
        "```C\r\n{c}\r\n```\r\n",
        "~~~c\n{c}\n~~~",
        "1. The code:\n   ````cpp title=a.c\n   {c}\n   ````",
        "```c\n{c}",
        "{c}\n```\nThat's all.",
        "Sure: ```c {c}```",
        "```{c}```",
        "```asm\n<func0>:\n```\nis\n```c\n{c}\n```\nUse:\n```c\nif (func0(1)) {{ go(); }}\n```",
        "```\nmov %edi,%eax\n```\n```c\nconst char *func0(int n)\n```\n```c\n{c}\n```",
        "```c\n{wrong}\n```\nNo, rather:\n```c\n{c}\n```",
        "<think>It's\n```c\n{wrong}\n```\n</think>\n{c}",
    ],
)
def test_the_c_is_taken_out_of_markdown(answer):
    assert extract_c(answer.format(c=RIGHT, wrong=WRONG), ["func0"]).strip() == RIGHT


def test_helpers_in_an_earlier_block_are_kept_and_plain_c_is_left_alone():
    helper = "#include <math.h>\nstatic int half(int n) { return n / 2; }"
    answer = f"```c\n{helper}\n```\nand then\n```c\n{RIGHT}\n```"
    assert extract_c(answer, ["func0"]).split() == f"{helper} {RIGHT}".split()
    plain = f'/* Use:\n```\n{WRONG}\n```\n*/\nchar *func0(void) {{ return "```</think>"; }}'
    assert extract_c(plain, ["func0"]) == plain


@pytest.mark.parametrize(
    ("wins", "trials", "expected"),
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3.
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_independent_trials_get_wilsons_interval_and_copies_add_nothing(wins, trials, expected):
    results = [n < wins for n in range(trials)]
    assert wilson_interval(results, range(trials)) == pytest.approx(expected, abs=1e-4)
    assert wilson_interval(results * 4, [*range(trials)] * 4) == pytest.approx(expected, abs=1e-4)


def test_the_interval_holds_the_true_rate_when_levels_succeed_together():
    rng, groups, held = random.Random(0), [n // 4 for n in range(200)], 0
    for _ in range(500):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(50)]
        low, high = wilson_interval([rng.random() < chances[group] for group in groups], groups)
        held += low <= 0.3 <= high
    assert 0.92 < held / 500 < 0.98
