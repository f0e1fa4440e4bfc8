import json
import os
import re
import shutil
import subprocess

import pytest

from tokenmill.asm.corpus.disassembly.directives import number_directive, string_directive
from tokenmill.asm.corpus.disassembly.labelled import labelled_functions
from tokenmill.asm.corpus.disassembly.memory_access import MemoryAccess
from tokenmill.asm.corpus.disassembly.objdump import listings_of
from tokenmill.core.errors import RecordError
from tokenmill.listings.forms import form_of

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("objdump") and os.uname().machine == "x86_64"),
    reason="needs gcc and objdump for x86-64",
)

SOURCE = r"""
int puts(const char *), printf(const char *, ...);
__attribute__((cold, noreturn)) void abort(void);
long before[8];
int counter;
long table[8];
double scale(double x, int n) {
    for (int i = 0; i < n; i++) x *= 2.54, puts("hi\n"), counter += i;
    return -x + table[1];
}
float tenth(float x) { printf("%s é\t\"%d\"\n", "ends in hi\n", 1); return x * 0.1f; }
long double wide(long double x) { return x * 1.1L; }
int pick(int k) {
    switch (k) { case 0: return 7; case 1: return 19; case 2: return 4; case 3: return 88; }
    return k == 4 ? 5 : 0;
}
int act(int k) {
    switch (k) {
        case 0: puts(__func__); break;
        case 1: counter++; break;
        case 2: return act(k + 1) * act(k + 2);
        case 3: table[2] = k; break;
        case 4: puts(""); break;
        case 5: abort();
    }
    return counter;
}
const char *name(int k) {
    static const char *const names[] = {"x", "yy", 0};
    static const short order[] = {2, 0, 1};
    return names[order[k]];
}
long total(void) {
    long sum = 0;
    for (int i = 0; i < 8; i++) sum = 3 * sum + table[i];
    return sum;
}
int zeros(int k) { const char *p = "ab\0cd\0ef"; return puts(p + k); }
"""
MAIN = """int main(void) {
    table[1] = 3;
    printf("%a %a %La\\n", scale(1.5, 2), tenth(3), wide(7));
    for (int k = 0; k < 5; k++) printf("%d %d %s\\n", pick(k), act(k), name(k % 2 + 1));
    zeros(0), zeros(3), zeros(6);
}"""
LINKS = {"-fPIE": "-pie", "-fno-pie": "-no-pie", "-fPIC": "-shared"}


def gcc(folder, *words):
    subprocess.run(["gcc", "-w", *words], cwd=folder, check=True)


def as_assembly(listing):
    """What the assembler takes: it wants a jump table's differences spelt out."""

    def differences(table):
        return f"{table[1]}: .long " + ",".join(f"{to}-{table[1]}" for to in table[2].split(","))

    name = listing[1 : listing.index(">")]
    code, _, data = re.sub(r"(?m)^\.LC1:", "\0.LC1:", listing).partition("\0")
    data = re.sub(r"(?m)^(\.LC\d+): \.long (\.L\d.*)", differences, data)
    data = re.sub(r"(?m)^\.LC\d+:", r".balign 16\n\g<0>", data)
    code = re.sub("<(.*)>", r"\1", code)
    text = f".text\n.globl {name}\n{code}.data\n{data}"
    return re.sub(r"(?m)\.string \".*|\.L", lambda m: f".L{name}" if m[0] == ".L" else m[0], text)


def assemble(folder, listings, *words):
    stack = '.section .note.GNU-stack,"",@progbits\n'
    (folder / "again.s").write_text("".join(map(as_assembly, listings)) + stack)
    gcc(folder, "again.s", *words, "-o", "again")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    (folder / "a.c").write_text(SOURCE + MAIN)
    (folder / "other.c").write_text('const char *other(void) { return "moves all else"; }')
    gcc(folder, "-O2", "-fPIE", "-fno-inline", "-c", "a.c")
    return folder


def test_a_listing_shows_what_it_reads(folder):
    listings = listings_of(labelled_functions(folder / "a.o", func0=True))
    assert set(listings) == {*re.findall(r"(?m)^\w.*?(\w+)\(.*\) {", SOURCE), "main"}
    wanted = {
        "scale": [".double 2.54", r'.string "hi\n"', ",counter(%rip)", " table+0x8(%rip)"],
        "tenth": [".float 0.1", r'.string "%s é\t\"%d\"\n"', "call   <printf>\n"],
        "wide": ["fldt   .LC1(%rip)\n", ".LC1: .tfloat 1.1\n"],
        "act": ['.string "func0"', '.string ""', ": .long .L", "call   <abort>\n"],
        "name": [".short 0x2,0x0,0x1\n", ".quad .LC3,.LC4,0x0\n", '.LC4: .string "yy"\n'],
    }
    for name, parts in wanted.items():
        assert [part for part in parts if part not in listings[name]] == [], listings[name]
    for name, listing in listings.items():
        assert form_of(listing) == "labelled" and not re.search(rf"<{name}\b|nop|@plt", listing)
        placed = re.findall(r"(?m)^\.L(\d+):$", listing)
        assert placed == [str(n + 1) for n in range(len(set(re.findall(r"\.L\d+", listing))))]


@pytest.mark.parametrize(
    "level", ["O2", *(pytest.param(each, marks=pytest.mark.slow) for each in ("O0", "O1", "O3"))]
)
def test_listings_assemble_to_a_program_that_does_the_same(folder, level):
    gcc(folder, f"-{level}", "-fPIE", "-fno-inline", "a.c", "-o", "first")
    (folder / "data.s").write_text(".comm counter,4,4\n.comm table,64,8\n")
    assemble(folder, listings_of(labelled_functions(folder / "first")).values(), "data.s")
    first, again = (subprocess.check_output(folder / name) for name in ("first", "again"))
    assert again == first and b"88" in first


@pytest.mark.parametrize(
    ("mode", "level"),
    [
        pytest.param(mode, level, marks=[pytest.mark.slow] * (level != "O2"))
        for mode in LINKS
        for level in ("O0", "O1", "O2", "O3")
    ],
)
def test_linking_changes_no_listing(folder, mode, level):
    gcc(folder, f"-{level}", mode, "-c", "a.c", "-o", "unit.o")
    gcc(folder, mode, LINKS[mode], "other.c", "unit.o", "-o", "linked")
    linked = listings_of(labelled_functions(folder / "linked"))
    assert linked.pop("other").endswith('.string "moves all else"\n')
    assert linked == listings_of(labelled_functions(folder / "unit.o"))


def test_values_read_back_exactly():
    assert (
        number_directive(bytes.fromhex("0000000000000080"), MemoryAccess(8))
        == ".quad 0x8000000000000000"
    )
    assert (
        number_directive(bytes.fromhex("ffffff7f"), MemoryAccess(4, 1, True)) == ".long 0x7fffffff"
    )
    assert (
        number_directive(bytes.fromhex("0100000000000000"), MemoryAccess(8, 1, True))
        == ".double 5e-324"
    )
    assert string_directive(b"\x1b[1\xff\\\xe2\x80\xae") == r'.string "\033[1\377\\\342\200\256"'


@pytest.mark.parametrize("size", [3, 40, 700])
def test_a_file_that_is_cut_short_is_refused(folder, size):
    (folder / "cut.o").write_bytes((folder / "a.o").read_bytes()[:size])
    with pytest.raises(RecordError, match="not labelled"):
        listings_of(labelled_functions(folder / "cut.o"))


@pytest.mark.slow
def test_the_benchmarks_functions_pass_their_tests_when_assembled_again(tmp_path, data):
    tasks = json.loads((data / "decompile/decompile-eval-executable-gcc-obj.json").read_bytes())
    failed = []
    for number in range(len(tasks) // 4):  # each function, at one level after another
        task = tasks[4 * number + number % 4]
        (tmp_path / "f.c").write_text(task["c_func"])
        gcc(tmp_path, "-std=gnu17", f"-{task['type']}", "-fPIE", "-c", "f.c")
        # The test gets the declarations of the C, and the code of the listing.
        (tmp_path / "t.c").write_text(f"#pragma weak func0\n{task['c_func']}\n{task['c_test']}")
        listing = listings_of(labelled_functions(tmp_path / "f.o"))["func0"]
        # A static variable is named, and so is somebody else's to define.
        statics = set(re.findall(r"[ ,]([a-z_]\w*)(?:\+\w+)?\(%rip", listing))
        (tmp_path / "data.s").write_text("".join(f".comm {name},65536,32\n" for name in statics))
        assemble(tmp_path, [listing], "-std=gnu17", "t.c", "data.s", "-lm")
        if subprocess.run(tmp_path / "again", capture_output=True, timeout=60).returncode:
            failed.append((task["task_id"], task["type"]))
    assert failed == []
