import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
from helpers import COMMAND, exhaustive, read_jsonl, run_cli, slow, write_jsonl

from tokenmill import asm
from tokenmill.asm.corpus.disassembly.objdump import listings_of
from tokenmill.asm.corpus.disassembly.raw import raw_functions
from tokenmill.asm.corpus.function_records import compile_to_records
from tokenmill.core.errors import TokenmillError
from tokenmill.listings import x86
from tokenmill.vocab import gate

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("objdump") and os.uname().machine == "x86_64"),
    reason="needs gcc and objdump for x86-64",
)

COUNT = """int count(const char *s, struct box *b) {
    /* count } */
    b->count = puts("count }");
    return *s ? count(s + 1, b) * 3 + strlen(s) + helper(2) : 0x1122334455667788 > (long)s;
}"""
SOURCE = f"""#include <stdio.h>
#include <string.h>
struct box {{ int count; }};
extern int outside;
__attribute__((noinline)) static int helper(int x) {{ return x + outside; }}
#if 0
int pick(void) {{ return 1; }}
#else
int pick(void) {{ return 2; }}
#endif
{COUNT}
"""
ODD_NAME = "-o $(touch hacked); 中 [1].c"


def write_tree(root, count):
    root.mkdir()
    for index in range(count):
        (root / f"f{index}.c").write_text(f"int f{index}(int x) {{ return x * {index + 2}; }}\n")
    return root


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    (folder / "c/deep").mkdir(parents=True)
    (folder / "c/deep/main.c").write_text(SOURCE)
    (folder / "c/broken.c").write_text("int f(void) { return missing; }\n")
    (folder / "c/data.c").write_text("int table[3];\n")
    (folder / "c" / ODD_NAME).write_bytes(b"\xef\xbb\xbfint odd(void)\r\n{ return 1; }\r\n")
    done = run_cli("asm", "build", "c", "-o", "out.jsonl", "--func0", "--json", cwd=folder)
    return folder, json.loads(done.stdout), read_jsonl(folder / "out.jsonl")


def test_one_record_for_each_function_and_level(built):
    folder, summary, records = built
    keys = [(r["source_file"], r["name"], r["opt"]) for r in records if "." not in r["name"]]
    for key in (("deep/main.c", "count"), ("deep/main.c", "pick"), (ODD_NAME, "odd")):
        assert [each[2] for each in keys if each[:2] == key] == ["O0", "O1", "O2", "O3"]
    assert {key[1] for key in keys} == {"count", "pick", "helper", "odd"}
    assert not (folder / "hacked").exists()
    assert [summary[key] for key in ("files", "compiled", "without_functions")] == [4, 3, 1]
    [failure] = read_jsonl(folder / "out.failed.jsonl")
    assert failure["source_file"] == "broken.c"
    assert "'missing' undeclared" in failure["detail"]


def test_listings_have_the_benchmarks_form(built):
    matches = gate.line_matcher(gate.line_regex(x86.LINE_PATTERN))
    for record in built[2]:
        assert record["asm"].startswith("<func0>:\n")
        assert all(map(matches, record["asm"].splitlines(keepends=True)))
        assert not re.search(r"[#\t]| \n|(nop.*|xchg .*)\n$", record["asm"])
    listing = next(record["asm"] for record in built[2] if record["name"] == "count")
    for wanted in ("call +\\w+ <strlen@plt>", "call +\\w+ <func0>", "<helper>", r"<func0\+0x\w+>"):
        assert re.search(wanted, listing)


def test_each_record_has_its_own_c(built):
    sources = {record["name"]: record.get("c") for record in built[2]}
    assert sources["count"] == COUNT.replace("count(", "func0(")
    assert sources["pick"] == "int func0(void) { return 2; }"
    assert sources["odd"] == "int func0(void)\n{ return 1; }"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_callees_are_named_where_linking_fails(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    (tmp_path / "a.c").write_text(SOURCE)
    hidden = '__attribute__((visibility("hidden"))) int g(void);\nint f(void) { return g(); }'
    (tmp_path / "b.c").write_text(hidden)
    asm.build(tmp_path, tmp_path / "out.jsonl", compiler=compiler, opt=["O0"], workers=1)
    records = {record["name"]: record for record in read_jsonl(tmp_path / "out.jsonl")}
    assert "<g@plt>" in records["f"]["asm"]
    assert records["f"]["c"] == "int f(void) { return g(); }"
    assert records["count"]["c"] == COUNT
    assert "<strlen@plt>" in records["count"]["asm"]


@pytest.mark.parametrize("flags", [["-c"], ["-c", "-ffunction-sections"], []])
def test_object_files_and_programs_name_the_same_callees(tmp_path, flags):
    (tmp_path / "a.c").write_text(SOURCE + "int outside; int main(void) { return pick(); }")
    subprocess.run(["gcc", *flags, "a.c", "-o", "a"], cwd=tmp_path, check=True)
    listings = listings_of(raw_functions(tmp_path / "a"))
    assert set(listings) == {"helper", "pick", "count", "main"}
    callees = re.findall(r"call +\w+ <(.*)>", listings["count"])
    assert callees == ["puts@plt", "count", "strlen@plt", "helper"]


def test_a_file_that_hangs_is_listed(tmp_path):
    root = write_tree(tmp_path / "c", 1)
    os.mkfifo(root / "never.h")
    (root / "slow.c").write_text('#include "never.h"\n')
    summary = asm.build(root, tmp_path / "out.jsonl", opt=["O0"], timeout=3, workers=1)
    assert [(each.source_file, each.reason) for each in summary.failures] == [
        ("slow.c", "timed out")
    ]
    # A killed compiler keeps the file open until it next gets the CPU.
    compilers = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "cc1"]
    psutil.wait_procs(compilers, timeout=10)
    with pytest.raises(OSError, match="No such device"):  # no compiler is left reading it
        os.open(root / "never.h", os.O_WRONLY | os.O_NONBLOCK)


def test_a_second_run_does_nothing_unless_something_changed(tmp_path):
    root, output = write_tree(tmp_path / "c", 2), tmp_path / "out.jsonl"

    def build(**options):
        return asm.build(root, output, **{"opt": ["O1"], "workers": 1, **options})

    build()
    before = output.stat().st_mtime_ns
    assert build().files_resumed == build(overwrite=True).files_resumed == 2
    assert output.stat().st_mtime_ns == before
    with pytest.raises(TokenmillError, match="--func0 was not given"):
        build(func0=True)
    output.write_text("edited")
    with pytest.raises(TokenmillError, match="--overwrite"):
        build()
    assert output.read_text() == "edited"
    assert build(overwrite=True).records == len(read_jsonl(output)) == 2


@pytest.mark.parametrize("kills", [1, *slow(10), *exhaustive(50)])
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, kills):
    root, rng = write_tree(tmp_path / "c", 12), random.Random(0)
    asm.build(root, tmp_path / "whole.jsonl", opt=["O2"], workers=1)
    for attempt in range(kills):
        output = tmp_path / f"{attempt}.jsonl"
        command = [*COMMAND, "asm", "build", root, "-o", output, "--opt", "O2", "--workers", "2"]
        parts = rng.randint(1, 12) if attempt else 3
        with subprocess.Popen(
            command, start_new_session=True, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None:
                if len(list(tmp_path.glob(f".{output.name}.*/*/*.receipt"))) >= parts:
                    os.killpg(process.pid, signal.SIGKILL)
                time.sleep(0.002)
        assert asm.build(root, output, opt=["O2"], workers=2).files_resumed >= parts
        assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_finished_corpus_that_has_moved_is_reported_where_it_is(tmp_path):
    root = write_tree(tmp_path / "c", 1)
    (root / "broken.c").write_text("int f(")
    asm.build(root, tmp_path / "first/out.jsonl", opt=["O0"], workers=1)
    moved = (tmp_path / "first").rename(tmp_path / "second")
    again = asm.build(root, moved / "out.jsonl", opt=["O0"], workers=1)
    assert again.output == str(moved / "out.jsonl")
    assert again.failures_file == str(moved / "out.failed.jsonl")


def test_only_chooses_files_and_includes_are_found_under_the_root(tmp_path):
    root = write_tree(tmp_path / "c", 1)
    write_tree(root / "lib", 1), write_tree(root / "lib/deeper", 1), (root / "inc").mkdir()
    (root / "inc/size.h").write_text("#define SIZE 7\n")
    (root / "lib/f0.c").write_text("#include <size.h>\nint size(void) { return SIZE; }\n")
    asm.build(root, tmp_path / "o.jsonl", cflags="-I inc", only=["lib/*.c"], opt=["2"], workers=1)
    [record] = read_jsonl(tmp_path / "o.jsonl")
    assert "$0x7,%eax" in record["asm"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compiler": "no-such-cc"}, "no-such-cc was not found"),
        ({"cflags": "-fno-such-flag"}, "Check --cflags"),
        ({"cflags": "-I nowhere"}, "no such folder"),
        ({"cflags": "'open"}, "cannot be split"),
        ({"cflags": "-Dx=+"}, "1 of 1 files failed"),
        ({"only": ["zz*"]}, "matches no .c file"),
        ({"opt": ["O7"]}, "--opt"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        asm.build(write_tree(tmp_path / "c", 1), tmp_path / "out.jsonl", workers=1, **options)
    assert not (tmp_path / "out.jsonl").exists()


def test_lines_reads_both_kinds_of_record(tmp_path):
    levels = {"opt-state-O0": "<f>:\nendbr64 \n00 00 \n\nretq   \n", "opt-state-O1": "fadd"}
    records = [{"asm": "<g>:\r\npush   %rbp\r\n"}, {"name": "f", "output": levels}, {"c": "x"}]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    summary = json.loads(run_cli("asm", "lines", source, "-o", tmp_path / "o.txt", "--json").stdout)
    assert (tmp_path / "o.txt").read_text() == "push   %rbp\nendbr64\nretq\nfadd\n"
    assert (summary["other_lines"], summary["records"]["rejected"]) == (4, 1)
    with pytest.raises(TokenmillError, match="--overwrite"):
        asm.lines(source, tmp_path / "o.txt")


def test_lines_leaves_out_labels_and_constants(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/a.c").write_text(
        "static const int table[] = {3, 1, 4, 1, 5};\n"
        'const char *f(int n, double *x) { *x *= 2.5; return table[n] > 2 ? "ret" : "nop"; }\n'
    )
    corpus = tmp_path / "corpus.jsonl"
    built = asm.build(tmp_path / "c", corpus, opt=["O0"], listing="labelled", workers=1)
    [record] = read_jsonl(corpus)
    assert ".L1:" in record["asm"] and ".string" in record["asm"]
    summary = asm.lines(corpus, tmp_path / "lines.txt")
    written = (tmp_path / "lines.txt").read_text().splitlines()
    assert summary.instructions == built.instructions == len(written)
    assert all(re.match(r"[a-z0-9]+( |$)", line) for line in written)


@pytest.mark.slow
def test_ray_gives_the_same_bytes(tmp_path, ray_environment):
    root = write_tree(tmp_path / "c", 6)
    asm.build(root, tmp_path / "local.jsonl", workers=1)
    command = ["asm", "build", root, "-o", tmp_path / "ray.jsonl", "--executor", "ray"]
    assert run_cli(*command, env=ray_environment).returncode == 0
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()


@pytest.mark.parametrize("header", ["a b#$.tbl", *slow("size.inl", "../outside/size")])
def test_what_a_file_includes_decides_whether_it_is_compiled_again(tmp_path, header):
    root, output = write_tree(tmp_path / "c", 3), tmp_path / "out.jsonl"
    (tmp_path / "outside").mkdir()
    (root / "f1.c").write_text(
        f'int size(void) {{ return 0\n#ifdef __OPTIMIZE__\n#include "{header}"\n#endif\n; }}\n'
    )
    build = partial(asm.build, root, opt=["O0", "O1"], workers=1)
    assert build(output).failed == 1
    for size in (7, 9):  # the missing file comes, and is then edited
        (root / header).write_text(f"+ {size}\n")
        with pytest.raises(TokenmillError, match=r"f1\.c has changed.*--overwrite"):
            build(output)
        assert build(output, overwrite=True).files_resumed == 2
        assert f"$0x{size},%eax" in output.read_text()
    (root / "unused.h").write_text("")
    assert build(output).files_resumed == 3
    build(tmp_path / "fresh.jsonl")
    assert output.read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()
    assert not (tmp_path / "out.failed.jsonl").exists()


def test_a_file_that_changes_during_the_run_is_named(tmp_path, monkeypatch):
    root = write_tree(tmp_path / "c", 2)

    def edit_first(compiler, root, name):
        (root / "f1.c").write_text("int other(void) { return 1; }\n")
        return compile_to_records(compiler, root, name)

    monkeypatch.setattr("tokenmill.asm.corpus.build.compile_to_records", edit_first)
    with pytest.raises(TokenmillError, match=r"f1\.c changed while it was read"):
        asm.build(root, tmp_path / "out.jsonl", opt=["O0"], workers=1)
