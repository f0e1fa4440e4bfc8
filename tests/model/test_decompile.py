import json
import shutil
import subprocess
from functools import partial

import pytest
import torch
import transformers
from helpers import read_jsonl, write_jsonl
from tiny_models import load, make_model

import tokenmill
from tokenmill import asm, model
from tokenmill.asm.corpus.disassembly.objdump import listings_of
from tokenmill.asm.corpus.disassembly.raw import raw_functions
from tokenmill.core.errors import TokenmillError
from tokenmill.listings.prompt import decompile_prompt
from tokenmill.model.generation import Generator

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

PAIRS = {"<f>:\nneg\nret": "int f(int a){return -a;}", "<g>:\ninc\nnop\nnop\nret": "int g();"}


@pytest.fixture(scope="module")
def decompiler(tmp_path_factory, base):
    """Knows PAIRS by heart, from `asm build` records."""
    folder = tmp_path_factory.mktemp("decompiler")
    records = (
        {"name": "f", "source_file": "f.c", "opt": "O0", "asm": listing + "\n", "c": c}
        for listing, c in PAIRS.items()
    )
    corpus = write_jsonl(folder / "corpus.jsonl", records)
    tokenmill.sft([corpus], base, folder / "data", seq_len=128, val=0, workers=1)
    options = {"tune": "full", "steps": 120, "learning_rate": 1e-2, "save_every": 1000}
    return model.train(base, folder / "data", folder / "model", **options).output


def test_a_trained_model_gives_back_what_sft_taught_it(tmp_path, decompiler):
    tasks = [
        {"task_id": number, "type": "O2", "input_asm_prompt": listing + "\n"}
        for number, listing in enumerate(PAIRS)
    ]
    (tmp_path / "benchmark.json").write_text(json.dumps(tasks, indent=2))
    done = asm.decompile(decompiler, tmp_path / "benchmark.json", tmp_path / "answers.jsonl")
    answers = read_jsonl(tmp_path / "answers.jsonl")
    assert [(answer["task_id"], answer["type"]) for answer in answers] == [(0, "O2"), (1, "O2")]
    assert [answer["c"].strip() for answer in answers] == list(PAIRS.values())
    assert done.endings == {"finished": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_listing_of_several_functions_becomes_c(tmp_path, decompiler, encoding):
    listing = tmp_path / "listing.s"
    listing.write_bytes("\n\n".join(PAIRS).replace("\n", " \r\n").encode(encoding))
    asm.decompile(decompiler, listing, tmp_path / "all.c")
    asm.decompile(decompiler, listing, tmp_path / "one.c", function="g")
    for name, expected in (("all.c", list(PAIRS.values())), ("one.c", ["int g();"])):
        lines = (tmp_path / name).read_text().splitlines()
        assert [line for line in lines if line.startswith("int")] == expected


def test_batches_give_the_greedy_text_of_each_prompt_alone(tmp_path):
    folder = make_model(tmp_path / "model", rows=320, tied=False)
    sampling = transformers.GenerationConfig(do_sample=True, repetition_penalty=9.0)
    sampling.save_pretrained(folder)
    prompts = ["a", "push %rbp\nmov %rsp,%rbp\n", "ret\n"]
    batched = Generator(folder).complete(prompts, max_new_tokens=8)
    network, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for index, prompt in enumerate(prompts):
        ids = tokenizer.encode(prompt)
        for _ in range(8):
            ids.append(int(network(input_ids=torch.tensor([ids])).logits[0, -1, :256].argmax()))
        assert batched[index] == (tokenizer.decode(ids[-8:]), 8, "cut off")


def test_a_prompt_never_overruns_the_context(tmp_path):
    generator = Generator(make_model(tmp_path / "model", family="gpt2", context=16))
    prompts = ["x" * 16, "x" * 13, "x"]
    assert list(generator.batches(prompts, max_new_tokens=6, size=8)) == [[0], [1], [2]]
    done = [generator.complete([prompt], max_new_tokens=6)[0] for prompt in prompts]
    assert done[0] == ("", 0, "prompt too long")
    assert (done[1].tokens, done[2].tokens) == (3, 6)


@pytest.fixture
def prompts(monkeypatch):
    """Those that any model is given."""
    heard, complete = [], Generator.complete

    def overhear(self, given, **options):
        heard.extend(given)
        return complete(self, given, **options)

    monkeypatch.setattr(Generator, "complete", overhear)
    return heard


@needs_gcc
@pytest.mark.slow
def test_a_model_gets_the_form_that_it_learnt(tmp_path, base, prompts, caplog):
    c = "double func0(double x) { return x * 2.54; }"
    labelled = "<func0>:\nmulsd  .LC1(%rip),%xmm0\nret\n.LC1: .double 2.54\n"
    raw = "<func0>:\nmulsd  0xef8(%rip),%xmm0\nret\n"
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [{"asm": labelled, "c": c}])
    tokenmill.sft([corpus], base, tmp_path / "data", seq_len=256, val=0, workers=1)
    adapter = model.train(base, tmp_path / "data", tmp_path / "adapter", steps=1).output
    task = {"task_id": 0, "type": "O2", "c_func": c, "input_asm_prompt": raw}
    benchmark, listing = write_jsonl(tmp_path / "tasks.jsonl", [task]), tmp_path / "raw.s"
    listing.write_text(raw)
    compiling = ["gcc", "-O2", "-fcf-protection=none", "-shared", "-xc", "-", "-o", "a.so"]
    subprocess.run(compiling, input=c.encode(), cwd=tmp_path, check=True)
    run = partial(asm.decompile, output=tmp_path / "out.jsonl", max_new_tokens=1, overwrite=True)

    assert run(adapter, benchmark).compiled == 1
    assert run(adapter, tmp_path / "a.so").listing == "labelled"
    with pytest.raises(TokenmillError, match=r"trained on labelled.*has raw ones.*--listing raw"):
        run(adapter, listing)
    run(adapter, listing, listing="raw")
    assert "is now given raw" in caplog.text
    assert run(base, benchmark).compiled == 0
    heard = [prompt.replace("endbr64\n", "") for prompt in prompts]
    assert heard == [*map(decompile_prompt, [labelled, labelled, raw, raw])]


@needs_gcc
@pytest.mark.parametrize("form", ["object", "binary", "objdump"])
def test_functions_of_compiled_code(tmp_path, base, prompts, form):
    source, compiled = tmp_path / "two.c", tmp_path / "two"
    # objdump gives the bytes of so large a constant a line of their own.
    source.write_text("long twice(long a) { return 2 * a + (1L << 40); }\nint main(void) {}")
    subprocess.run(["gcc", *["-c"] * (form != "binary"), source, "-o", compiled], check=True)
    if form == "objdump":
        compiled = tmp_path / "two.txt"
        dump = subprocess.check_output(["objdump", "-d", tmp_path / "two"], text=True)
        pasted = dump.replace("\n", " \r\n").replace("push ", "\x1b[33mpush\x1b[0m\xa0")
        compiled.write_bytes(pasted.encode())
    answers, options = tmp_path / "answers.jsonl", {"max_new_tokens": 2, "overwrite": True}
    asm.decompile(base, compiled, answers, **options)
    assert [answer["name"] for answer in read_jsonl(answers)] == ["twice", "main"]
    asm.decompile(base, compiled, answers, function=["twice"], func0=True, **options)
    listing = listings_of(raw_functions(tmp_path / "two", func0=True))["twice"]
    assert prompts[2:] == [f"# This is the assembly code:\n{listing}# What is the source code?\n"]
    with pytest.raises(TokenmillError, match="one of: twice, main"):
        asm.decompile(base, compiled, answers, function="thrice", **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.o", b"\x7fELF\x02\x01", "not disassembled"),
        ("other.jsonl", b'{"body": "ret"}\n', "line 1.*input_asm_prompt"),
        (
            "stripped.txt",
            b"0000000000001040 <.text>:\n    1040:\t31 ed\txor %ebp,%ebp\n",
            "stripped",
        ),
        ("blank.s", b"\n\n", "no functions|empty"),
    ],
)
def test_unusable_input_is_refused(tmp_path, base, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TokenmillError, match=message):
        asm.decompile(base, tmp_path / name, tmp_path / "answers.jsonl")
    assert not (tmp_path / "answers.jsonl").exists()


def test_a_stopped_run_resumes_to_the_same_answers(tmp_path, base, monkeypatch):
    tasks = [{"name": f"f{n}", "asm": f"<f{n}>:\n" + "nop\n" * n} for n in range(6)]
    source = write_jsonl(tmp_path / "tasks.jsonl", tasks)
    run = partial(asm.decompile, base, source, max_new_tokens=3, batch_size=2)
    run(tmp_path / "whole.jsonl")
    batches, complete = [], Generator.complete

    def stop_at_the_third(self, prompts, **options):
        batches.append(prompts)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return complete(self, prompts, **options)

    monkeypatch.setattr(Generator, "complete", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()
    assert run(tmp_path / "out.jsonl").resumed_functions == 4
    assert run(tmp_path / "out.jsonl").reused
    assert len(batches) == 4
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@needs_gcc
@pytest.mark.slow
def test_a_model_remembers_that_it_learnt_func0(tmp_path, base, prompts):
    subprocess.run(["gcc", "-c", "-xc", "-"], input=b"void twice() {}", cwd=tmp_path, check=True)
    [binary] = tmp_path.glob("*.o")

    def train_on(name, start, **options):
        records = [{"asm": f"<{name}>:\nret\n", "c": f"void {name}() {{}}"}]
        corpus = write_jsonl(tmp_path / f"{name}.jsonl", records)
        data = tmp_path / f"{name}-data"
        tokenmill.sft([corpus], base, data, seq_len=128, val=0, workers=1)
        return model.train(start, data, tmp_path / name, steps=1, **options).output

    adapter = train_on("func0", base)
    merged = model.merge(adapter, tmp_path / "merged").output
    retrained = train_on("other", merged, tune="full")
    for decompiler in (adapter, merged, retrained):
        asm.decompile(decompiler, binary, tmp_path / "out.jsonl", max_new_tokens=1, overwrite=True)
        assert read_jsonl(tmp_path / "out.jsonl")[0]["name"] == "twice"
    assert [prompt.split("\n")[1] for prompt in prompts] == ["<func0>:", "<func0>:", "<twice>:"]
