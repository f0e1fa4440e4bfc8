"""Advice from `decompile run`. It imports torch, so these run with `-m slow`."""

import subprocess

import pytest
from advice.cases import Case, for_each
from helpers import require_programs

pytestmark = pytest.mark.slow

RUN = "decompile run {} -o out.jsonl --max-new-tokens 1"
WRONG_FORM = (
    r"--listing asks for labelled listings.*Give the binary itself.*"
    r"records of `(asm build) (--listing labelled)`\. (--listing raw) uses these"
)


@pytest.fixture
def user(user):
    """A user who also has object files, and a model that was trained on labelled listings."""
    require_programs("gcc", "objdump", "nm", "ar")

    def make_object_file():
        source = "int clip(int x) { if (x < 0) x = 0; return x; }"
        subprocess.run(["gcc", "-xc", "-c", "-", "-o", "a.o"], input=source, text=True, check=True)

    def make_archive():
        make_object_file()
        subprocess.run(["ar", "rc", "lib.a", "a.o"], check=True)

    def make_stripped_library():
        source = "static int hidden(int x) { return x; } int shown(int x) { return hidden(x); }"
        command = ["gcc", "-xc", "-shared", "-s", "-", "-o", "stripped.so"]
        subprocess.run(command, input=source, text=True, check=True)

    user.add_files(
        {
            "a.o": make_object_file,
            "lib.a": make_archive,
            "stripped.so": make_stripped_library,
            "labelled-data": "sft labelled.jsonl -t roomy -o labelled-data --seq-len 512 --val 0",
            "labelled-model": "model train roomy labelled-data -o labelled-model --steps 1 "
            "--batch-size 1 --tune full",
        }
    )
    return user


def answers_one(listing):
    """Return a check that the model was shown one function, in this form of listing."""
    return lambda summary: (
        (summary["functions"], summary["tokens"], summary["listing"]) == (1, 1, listing)
    )


LABELLED = RUN.format("roomy {} --listing labelled")
CASES = [
    Case(
        RUN.format("roomy listings.s --function h"),
        r"Give (--function) one of: (\w+),",
        RUN.format("roomy listings.s {0} {1}"),
        answers_one(None),
    ),
    Case(
        RUN.format("roomy stripped.so --address 10"),
        r"The nearest is (--address) (0x\w+)\.",
        RUN.format("roomy stripped.so {0} {1}"),
        answers_one(None),
    ),
    Case(LABELLED.format("branches.jsonl"), WRONG_FORM, "{2}", answers_one("raw")),
    Case(
        LABELLED.format("branches.jsonl"),
        WRONG_FORM,
        LABELLED.format("a.o"),
        answers_one("labelled"),
    ),
    Case(
        LABELLED.format("branches.jsonl"),
        WRONG_FORM,
        "{0} c-branch -o new.jsonl --opt O0 {1} && " + LABELLED.format("new.jsonl"),
        answers_one("labelled"),
    ),
    Case(LABELLED.format("lib.a"), r"archive\), or (--listing raw)", "{0}", answers_one("raw")),
    Case(
        RUN.format("labelled-model a.o --listing raw"),
        r"Leave out (--listing) to use the form that it was trained on",
        "without {0}",
        answers_one("labelled"),
    ),
]


@for_each(CASES)
def test_the_advice_works(user, case):
    user.follow(case)
