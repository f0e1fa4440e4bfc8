"""Answers to `asm build` records, compiled in their functions' places."""

import json
import random
import shutil

import pytest
from compatibility import cases
from helpers import read_jsonl, run_cli, slow_case, write_jsonl

import tokenmill
from tokenmill import asm
from tokenmill.asm.decompilation.scoring.object_comparison import listing_similarity
from tokenmill.core.errors import TokenmillError

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("gcc", "objdump", "bwrap"))), reason="needs gcc and bubblewrap"
)

HEADER = """int puts(const char *);
void fail(int line);
#define CHECK(x) ((x) ? (void)0 : fail(__LINE__))
#define NAME(stem) lib_##stem
#define twice(x) ((x) * 2)
__attribute__((noinline)) static int shared(int x) { return x * 11; }
"""
SOURCE = """#include "../include/lib.h"
double inches(double x) { return x * 2.54; }
int greet(void) { return puts("hello") + puts(__FILE__); }
int depth(int n) { return n > LIMIT ? depth(n / 3) * depth(n - 9) : shared(n); }
int count(void) { static int calls = 5; static char *text = "abc"; return calls++ + *text++; }
int checked(int x)
{
    CHECK(x);
    return x + 4;
}
int NAME(add)(int x) { return x + 3; }
int (twice)(int x) { return x * 2; }
__attribute__((noinline)) static int scaled(int x, int by) { return x * by; }
int scale(int x) { return scaled(x, 77); }
__attribute__((noinline)) static int hidden(int x) { return x ^ 21; }
int user(int x) { return hidden(x) + 1; }
#if LIMIT
int chosen(int x) {
#else
int chosen(long x) {
#endif
    return x - 6;
}
#define MAKE(name) int name(void) { return 1; }
MAKE(made)
"""


def build(folder, **options):
    for name, text in {"include/lib.h": HEADER, "src/a.c": SOURCE}.items():
        (path := folder / "my c" / name).parent.mkdir(parents=True)
        path.write_text(text)
    options = {"opt": ["O2"], "func0": True, "cflags": "-DLIMIT=8", "workers": 1} | options
    asm.build(folder / "my c", folder / "records.jsonl", **options)
    return folder / "records.jsonl", folder / "my c"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return build(tmp_path_factory.mktemp("corpus"))


def judged(corpus, folder, name, answer, change=None):
    """The result's line for one answer. With `change`, the answer is an edit of the record's C."""
    [record] = (each for each in read_jsonl(corpus[0]) if each["name"] == name)
    if change is not None:
        assert answer in record["c"]
        answer = record["c"].replace(answer, change)
    records = write_jsonl(folder / "one.jsonl", [record])
    answers = write_jsonl(folder / "answers.jsonl", [record | {"c": answer}])
    asm.score(records, answers, root=corpus[1], output=folder / "results.jsonl", workers=1)
    return read_jsonl(folder / "results.jsonl")[0]


@pytest.mark.slow
def test_a_corpus_own_c_is_the_same(corpus, caplog):
    records = read_jsonl(corpus[0])
    with_c = sum("c" in record for record in records)
    done = asm.score(corpus[0], corpus[0], root=corpus[1], workers=1)
    assert done.results == {"same": with_c} and with_c >= 11
    assert done.without_c == len(records) - with_c > 0
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"func0": False}, {"listing": "labelled", "comments": False}])
def test_so_it_is_in_each_form_and_without_the_sandbox(tmp_path, options):
    records, root = build(tmp_path, opt=["O0", "O3"], **options)
    done = run_cli("decompile", "score", records, records, "--root", root, "--no-sandbox", "--json")
    assert list(json.loads(done.stdout)["results"]) == ["same"]
    assert "now compile" not in done.stderr


@pytest.mark.parametrize(
    ("name", "old", "new", "detail"),
    [
        ("inches", "2.54", "2.55", ".double 2.55"),
        slow_case("greet", "hello", "hellp", '"hellp"'),
        slow_case("shared", "11", "13", "lea"),
        slow_case("lib_add", "3", "4", "0x4"),
        slow_case("checked", "4", "5", "0x5"),
        slow_case("chosen", "6", "7", "0x7"),
        # The function's own listing shows none of these.
        slow_case("count", "5", "6", "the first value of calls"),
        slow_case("count", "abc", "abd", "the first value of text"),
        slow_case("scale", "77", "78", "the code of scaled"),
    ],
)
def test_one_changed_constant_is_a_difference(corpus, tmp_path, name, old, new, detail):
    line = judged(corpus, tmp_path, name, old, new)
    assert line["result"] == "differs" and detail in line["detail"]
    assert 0.3 < line["similarity"] <= 1


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        (
            "depth",
            'It is:\n```c\n#include "guess.h"\nstatic inline int func0(int k) {\n'
            "  if (k > 8) return func0(k / 3) * func0(k - 9);\n  return shared(k);\n}\n```",
        ),
        slow_case("checked", "int func0(int a) { CHECK(a); return 4 + a; }"),
        slow_case("checked", "int func0(int a) { if (!a) fail(8); return 4 + a; }"),
        slow_case("hidden", "int func0(int a) { return 21 ^ a; }"),
        slow_case("twice", "int func0(int a) { return a + a; }"),
        slow_case(
            "inches",
            "static double cm(void) { return 2.54; }\ndouble func0(double a) { return cm() * a; }",
        ),
        slow_case("user", "int user(int a) { return 1 + hidden(a); }"),
    ],
)
def test_other_c_for_the_same_code_is_the_same(corpus, tmp_path, name, answer):
    assert judged(corpus, tmp_path, name, answer)["result"] == "same"


@pytest.mark.parametrize(
    ("name", "answer", "result"),
    [
        ("user", "/* int func0(int x) { return hidden(x) + 1; } */", "no function"),
        slow_case("user", " ", "no answer"),
        slow_case("user", "int func0(int x);", "no function"),
        slow_case(
            "user", "int func0(int x); int other(int x) { return hidden(x) + 1; }", "no function"
        ),
        slow_case(
            "user", "#if 0\nint func0(int x) { return hidden(x) + 1; }\n#endif", "no function"
        ),
        slow_case("user", "int func0(int x) { return y; }", "does not compile"),
        slow_case("user", "int func0(int x) { return hidden(x) + 1; } /*", "does not compile"),
        slow_case("user", "int func0(int x) { return user(x); }", "differs"),
        slow_case("user", "#include __FILE__\nint func0(int x) { return 0; }", "differs"),
        slow_case("hidden", "static int func0(int x) { return x; }", "differs"),
        slow_case("chosen", "int func0(int x);\n#else\n{}\n#endif\n#if 1", "does not compile"),
        slow_case("twice", 'int func0(int x) { asm("lea (%rdi,%rdi),%eax"); }', "uses assembly"),
    ],
)
def test_a_wrong_answer_is_not_the_same(corpus, tmp_path, name, answer, result):
    assert judged(corpus, tmp_path, name, answer)["result"] == result


WITH_ASSEMBLY = """#define JOIN(a, b) a##b
#define BARRIER() __asm__ volatile("" ::: "memory")
int fenced(int x) { BARRIER(); return x + 1; }
int plain(int x) { return x + 2; }
"""


@pytest.mark.parametrize(
    ("name", "answer", "result"),
    [
        ("plain", 'int plain(int x) { JOIN(as, m)(""); return x + 2; }', "uses assembly"),
        slow_case("plain", "#include <stdio.h>\nint plain(int a) { return 2 + a; }", "same"),
        slow_case("fenced", "int fenced(int a) { BARRIER(); return 1 + a; }", "same"),
    ],
)
def test_a_files_macros_give_assembly_only_where_the_original_has_it(
    tmp_path, name, answer, result
):
    root = tmp_path / "c"
    root.mkdir()
    (root / "a.c").write_text(WITH_ASSEMBLY)
    records = tmp_path / "records.jsonl"
    asm.build(root, records, opt=["O2"], workers=1)
    assert judged((records, root), tmp_path, name, answer)["result"] == result


@pytest.mark.slow
def test_an_answer_reads_no_file_that_the_source_does_not(corpus, tmp_path):
    (note := corpus[1] / "note.h").write_text("#define THREE 3\n")
    answer = f'#include "{note}"\n#include "../note.h"\nint func0(int x) {{ return x + THREE; }}'
    assert judged(corpus, tmp_path, "lib_add", answer)["result"] == "does not compile"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"span": [3, 40]}, "no longer has inches"),
        ({"c": "double func0(double x) { return x * 9.81; }"}, "no longer has inches"),
        ({"span": None}, "Run `asm build` again"),
        ({"source_file": "b.c"}, "There is no .*b.c"),
        ({"compiler": "touch"}, "name it with --compiler"),
        ({"opt": "wrapper"}, "has the optimization level"),
        slow_case({"flags": []}, "even unchanged.*LIMIT"),
    ],
)
def test_records_that_do_not_fit_the_root_are_refused(corpus, tmp_path, change, message):
    [record] = (each | change for each in read_jsonl(corpus[0]) if each["name"] == "inches")
    records = write_jsonl(tmp_path / "records.jsonl", [record])
    with pytest.raises(TokenmillError, match=message):
        asm.score(records, records, root=corpus[1])
    with pytest.raises(TokenmillError, match="need --root"):
        asm.score(records, records)


def test_a_compiler_among_the_sources_is_refused_however_its_path_is_spelt(corpus, tmp_path):
    (tmp_path / "link").symlink_to(corpus[1])
    for program in (f"/usr/..{corpus[1]}/gcc", f"{tmp_path}/link/gcc"):
        record = read_jsonl(corpus[0])[0] | {"compiler": program}
        records = write_jsonl(tmp_path / "records.jsonl", [record])
        with pytest.raises(TokenmillError, match="name it with --compiler"):
            asm.score(records, records, root=corpus[1])


@pytest.mark.slow
def test_a_records_flags_run_nothing_outside_the_sandbox(corpus, tmp_path):
    [record] = (each for each in read_jsonl(corpus[0]) if each["name"] == "inches")
    record["flags"] += ["-wrapper", f"sh,-c,touch {tmp_path}/ran"]
    records = write_jsonl(tmp_path / "records.jsonl", [record])
    with pytest.raises(TokenmillError, match="even unchanged"):
        asm.score(records, records, root=corpus[1])
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_changed_header_is_warned_of(tmp_path, caplog):
    corpus = build(tmp_path)
    (corpus[1] / "include/lib.h").write_text(HEADER.replace("fail(__LINE__)", "(void)0"))
    assert judged(corpus, tmp_path, "checked", "4", "4")["result"] == "same"
    assert "such as checked of src/a.c, now compile" in caplog.text


def test_similarity_is_that_of_the_usual_table():
    rng = random.Random(0)
    for _ in range(100):
        a, b = (rng.choices("abcd", k=rng.randint(1, 12)) for _ in range(2))
        row = [0] * (len(b) + 1)
        for x in a:
            above, row = row, [0]
            for n, y in enumerate(b):
                row.append(above[n] + 1 if x == y else max(above[n + 1], row[n]))
        listings = ("\n".join(["<f>:", *lines]) for lines in (a, b))
        assert listing_similarity(*listings) == 2 * row[-1] / (len(a) + len(b))


@pytest.mark.parametrize("group_by", [None, slow_case("name")])
def test_held_out_records_are_those_of_validation_that_training_lacks(tmp_path, group_by):
    records = [
        {
            "name": f"f{n}",
            "source_file": f"{n // 2}.c",
            "opt": "O0",
            "asm": f"ret {n}",
            "c": f"c{n};",
        }
        for n in range(40)
    ]
    common = {"name": "g", "opt": "O0", "asm": "ret", "c": "from_a_header;"}
    copies = [common | {"name": f"g{n}", "source_file": f"{n}.c"} for n in range(20)]
    file, data = write_jsonl(tmp_path / "asm.jsonl", records + copies), tmp_path / "data"
    options = {"val": 0.3, "group_by": group_by, "pack": "best-fit", "seq_len": 128, "workers": 1}
    tokenmill.sft(file, cases.STORED / "inputs/tokenizer", data, **options)
    val = tokenmill.open_dataset(data, "val")
    lines = sorted(piece.line for row in range(len(val)) for piece in val.pieces(row))
    done = asm.held_out(file, data, tmp_path / "held-out.jsonl")
    assert read_jsonl(tmp_path / "held-out.jsonl") == [records[n - 1] for n in lines if n <= 40]
    if group_by:
        copies_left_out = sum(n > 40 for n in lines)
    else:
        # Each held-out file's copy of the header's function has followed the first into training.
        copies_left_out = len({records[n - 1]["source_file"] for n in lines})
    assert done.left_out["the same C is in training"] == copies_left_out
    assert done.records + sum(done.left_out.values()) == 60
    other = write_jsonl(tmp_path / "other.jsonl", [common | {"source_file": "other.c"}])
    with pytest.raises(TokenmillError, match=r"No record .*not in the dataset: 1"):
        asm.held_out(other, data, tmp_path / "none.jsonl")


def test_a_function_may_call_another_that_is_really_named_func0(tmp_path):
    root = tmp_path / "c"
    root.mkdir()
    (root / "a.c").write_text(
        "int func0(int x) { return x + 1; }\nint main(void) { return func0(2) + func0(3); }\n"
    )
    corpus = (tmp_path / "records.jsonl", root)
    asm.build(root, corpus[0], opt=["O0"], func0=True, workers=1)
    assert asm.score(corpus[0], corpus[0], root=root, workers=1).results == {"same": 2}
    assert judged(corpus, tmp_path, "main", "(3)", "(4)")["result"] == "differs"
