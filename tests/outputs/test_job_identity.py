"""Setting, changing or removing any option that affects the output makes it a different job.

`COMMANDS` lists every parameter of each command that has a job: either with values to try, or with
the reason why it cannot affect the output. A new parameter fails a test until it is listed.
"""

import hashlib
import inspect
import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from compatibility import cases
from corpora import sentences, write_texts
from helpers import read_jsonl, require_programs, run_cli, write_jsonl
from pretrain.code_tokenizers import QWEN_FIM, with_markers

import tokenmill
from tokenmill import TokenmillError, asm, model, vocab
from tokenmill.runner.job import REVISIONS


class Option:
    """Values to try for one parameter.

    Args:
        values: Each gives another output than the others do, and than the default does.
        given: Other arguments, without which this parameter has no effect.
        changes_data: False if the values give the same bytes here, though they need not elsewhere.
    """

    def __init__(self, *values, given=None, changes_data=True):
        self.values = values
        self.given = given or {}
        self.changes_data = changes_data


class Command(NamedTuple):
    """A command that has a job.

    Attributes:
        function: Its public function.
        arguments: The arguments of a small run, but for `output`. Paths are those of `inputs`.
        options: The parameters that affect the output.
        exempt: Its other parameters that are not in `EXEMPT`, each with the reason.
        fixtures: The fixtures that write its inputs.
    """

    function: Callable
    arguments: dict[str, Any]
    options: dict[str, Option]
    exempt: dict[str, str] | None = None
    fixtures: tuple[str, ...] = ()


EXEMPT = {
    "output": "It says where the output goes.",
    "overwrite": "It says whether another job's output may be replaced.",
    "workers": "Any number of workers gives the same bytes.",
    "executor": "Every executor gives the same bytes.",
    "strict": "It decides only whether a run with a bad record fails.",
    "max_rejected": "It decides only whether a run with many bad records fails.",
}
EXEMPT_IN_TRAINING = {
    "save_every": "Checkpoints and validation leave the weights as they are.",
    "callbacks": "They are Python objects, which cannot be stored or compared.",
}

TOKENIZER = "inputs/tokenizer"
BASE_MODEL = "inputs/base"
FOUR_WORDS = "wheels turn under bridges"
SIX_WORDS = "millers carry heavy sacks every morning"
# Each text spells a special token.
TEXTS = [f"{text} <|endoftext|>" for text in [*sentences(22, longest=12), FOUR_WORDS, SIX_WORDS]]

SEPARATOR = Option("\n---\n", "\n===\n", given={"inputs": "plain.txt"})
READING = {
    "tokenizer": Option("extended"),
    "where": Option("number > 3", "number > 9"),
    "limit": Option(10, 20),
    "parse_special": Option(True),
    "engine": Option("reference", changes_data=False),
}
DECONTAMINATION = {
    "exclude": Option("test-set.jsonl", "other-test-set.jsonl"),
    "exclude_field": Option("question", "answer", given={"exclude": "test-set.jsonl"}),
    "exclude_ngram": Option(4, 6, given={"exclude": "near-matches.jsonl"}),
}
BUILDING = {
    **READING,
    **DECONTAMINATION,
    "val": Option(0.3, 0.6),
    "val_seed": Option(1, 2, given={"val": 0.5}),
    "group_by": Option("site", "title", given={"val": 0.5}),
    "seed": Option(1, 2),
    "dedup": Option(True),
}
# Records without messages, from which templates make a chat.
FROM_FIELDS = {"inputs": "texts.jsonl", "user": "{{ title }}", "assistant": "{{ text }}"}
PAIR_FROM_FIELDS = {**FROM_FIELDS, "rejected": "No."}


def encoding_option(kind):
    """Return the values of `encoding`, for the `texts`, `chats` or `pairs` that are not UTF-8."""
    return Option("latin-1", "cp1251", given={"inputs": f"{kind}-latin-1.jsonl"})


def chat_options(from_fields):
    """Return the options that sft and preference share. `from_fields` reads texts.jsonl."""
    return {
        **BUILDING,
        # Padding is not stored, so a length changes the data only by which chats fit.
        "seq_len": Option(80, 96, given={"max_rejected": 1}),
        "overlong": Option("truncate", given={"seq_len": 80, "max_rejected": 1}),
        "template": Option("alpaca", "tone.jinja"),
        "template_var": Option({"tone": "dry"}, {"tone": "wry"}, given={"template": "tone.jinja"}),
        "rename": Option({"title": "system"}, {"site": "system"}),
        "system": Option("{{ site }}", "Be brief.", given=from_fields),
        "user": Option("{{ site }}", given=from_fields),
        "assistant": Option("{{ site }}", given=from_fields),
        "skip_media": Option(True, given={**from_fields, "inputs": ["texts.jsonl", "image.jsonl"]}),
        # A chat template writes its own end of turn, but alpaca ends with the EOS.
        "eos": Option("<|im_start|>", given={"template": "alpaca"}),
    }


COMMANDS = {
    "pretrain": Command(
        tokenmill.pretrain,
        {"inputs": "texts.jsonl", "tokenizer": TOKENIZER, "workers": 1},
        {
            **BUILDING,
            "inputs": Option("plain.txt", ["texts.jsonl", "plain.txt"]),
            "encoding": encoding_option("texts"),
            "seq_len": Option(64, 128),
            "pack": Option("best-fit", given={"seq_len": 64}),
            "bos": Option("<|im_start|>", "<|im_end|>"),
            "eos": Option("<|im_start|>"),
            "field": Option("title", ["title", "text"], ["text", "title"]),
            "text": Option("{{ title }}", "{{ title }}: {{ text }}"),
            "separator": SEPARATOR,
            "join_by": Option("site", "title"),
            "path_field": Option("title", "number", given={"join_by": "site"}),
            "fim": Option(0.3, 0.9, given={"tokenizer": "coder"}),
            "fim_spm": Option(0.3, 0.9, given={"tokenizer": "coder", "fim": 1}),
            "fim_tokens": Option(",".join(QWEN_FIM[::-1]), given={"tokenizer": "coder", "fim": 1}),
        },
    ),
    "sft": Command(
        tokenmill.sft,
        {"inputs": "chats.jsonl", "tokenizer": TOKENIZER, "workers": 1},
        {
            **chat_options(FROM_FIELDS),
            "inputs": Option("chats-with-system.jsonl"),
            "encoding": encoding_option("chats"),
            "ignore_field": Option("system", given={"inputs": "chats-with-system.jsonl"}),
            "pack": Option("best-fit"),
            "train_on": Option("last", "all"),
            "per_turn": Option(True),
            "chosen": Option(
                True, given={"inputs": ["chats.jsonl", "pairs.jsonl"], "max_rejected": 1}
            ),
        },
    ),
    "preference": Command(
        tokenmill.preference,
        {"inputs": "pairs.jsonl", "tokenizer": TOKENIZER, "workers": 1},
        {
            **chat_options(PAIR_FROM_FIELDS),
            "inputs": Option("pairs-with-system.jsonl"),
            "encoding": encoding_option("pairs"),
            "ignore_field": Option("system", given={"inputs": "pairs-with-system.jsonl"}),
            "rejected": Option("Never.", given=PAIR_FROM_FIELDS),
        },
    ),
    "import": Command(
        tokenmill.import_tokens,
        {"inputs": "ids.jsonl", "tokenizer": TOKENIZER, "workers": 1},
        {
            **{
                name: BUILDING[name] for name in BUILDING if name not in ("parse_special", "engine")
            },
            "inputs": Option("ids.bin", ["ids.jsonl", "ids.bin"]),
            "encoding": Option("latin-1", given={"inputs": "ids-latin-1.jsonl"}),
            "seq_len": Option(64, 128),
            "pack": Option("best-fit", "none", given={"seq_len": 64}),
            "dtype": Option("uint32", given={"inputs": "ids.bin"}),
            "bos": Option("<|im_start|>", given={"inputs": "ids.bin"}),
            "eos": Option("<|im_start|>", given={"inputs": "ids.bin"}),
            "field": Option("other_ids"),
        },
    ),
    "split": Command(
        tokenmill.split,
        {"inputs": "texts.jsonl", "tokenizer": TOKENIZER, "max_tokens": 16, "workers": 1},
        {
            **READING,
            "inputs": Option("plain.txt", ["texts.jsonl", "plain.txt"]),
            "encoding": encoding_option("texts"),
            "max_tokens": Option(24, 4096),
            "overlap": Option(3, 6),
            "reserve": Option(2, 4),
            "field": Option("title", "previous_text"),
            "file_field": Option("source", "file"),
            "separator": SEPARATOR,
        },
    ),
    "repack": Command(
        tokenmill.repack,
        {"dataset": "web"},
        {
            "dataset": Option("books"),
            "seq_len": Option(32, 128),
            "pack": Option("best-fit"),
            "seed": Option(1, 2),
            "min_tokens": Option(30, 36),
            "max_tokens": Option(25, 35),
            "compact": Option(True, given={"min_tokens": 30}),
        },
    ),
    "mix": Command(
        tokenmill.mix,
        {"datasets": {"web": 1, "books": 1}, "workers": 1},
        {
            **DECONTAMINATION,
            "datasets": Option({"web": 3, "books": 1}, {"web": "3x", "books": 1}, {"web": 1}),
            "tokens": Option(500, "0.9k"),
            "after": Option("web", "books", given={"tokens": 2000}),
            "state": Option("state-1.json", "state-3.json", given={"after": "web", "tokens": 2000}),
            "min_tokens": Option(30, 36),
            "max_tokens": Option(25, 35),
            "seq_len": Option(32, 128),
            "pack": Option("best-fit"),
            "seed": Option(1, 2),
            "dedup": Option(True),
        },
    ),
    "export": Command(
        tokenmill.export,
        {"dataset": "web", "format": "datatrove"},
        {"dataset": Option("books"), "tokenizer_name": Option("some/name", "other/name")},
        exempt={
            "format": "Each format is an output of its own, and several may share a folder.",
            "number": "Each number is an output of its own, and several may share a folder.",
        },
    ),
    "asm build": Command(
        asm.build,
        {"root": "c", "opt": ["O1"], "workers": 1},
        {
            "root": Option("inputs/c"),
            "cflags": Option("-DSTEP=2", "-DSTEP=3"),
            "compile_commands": Option("step-2.json", "step-3.json"),
            "compiler": Option("./gcc-step-2", "./gcc-step-3"),
            "opt": Option(["O0"], ["O0", "O1"]),
            "only": Option("up.c", "down.c"),
            "func0": Option(True),
            "listing": Option("labelled"),
            "comments": Option(False),
            "timeout": Option(100, changes_data=False),
        },
        fixtures=("c_files",),
    ),
    "decompile run": Command(
        asm.decompile,
        {"model": BASE_MODEL, "input": "both.o", "max_new_tokens": 4},
        {
            # The tiny random model gives the same answer to most listings.
            "model": Option("resized", changes_data=False),
            "input": Option("up.o"),
            "function": Option("up", "down"),
            "address": Option("0"),
            "func0": Option(True, changes_data=False),
            "listing": Option("labelled", changes_data=False),
            "limit": Option(1),
            "samples": Option(2, changes_data=False),
            "temperature": Option(0.5, changes_data=False),
            "seed": Option(1, changes_data=False),
            "compiler": Option("./gcc-other-version", given={"sandbox": False}, changes_data=False),
            "cflags": Option("-fwrapv", changes_data=False),
            "max_new_tokens": Option(2),
            "batch_size": Option(1, 2, changes_data=False),
            "precision": Option("bf16", changes_data=False),
        },
        exempt={
            "sandbox": "It decides only what the compiler may read.",
            "endpoint": "It needs a server, so asm/test_endpoint.py tries it.",
        },
        fixtures=("c_files", "models"),
    ),
    "model train": Command(
        model.train,
        {"model": "resized", "dataset": "prompts", "steps": 1},
        {
            "model": Option("resized-last"),
            "dataset": Option("other-prompts"),
            "tune": Option("rows", "full"),
            "epochs": Option(2.0, given={"steps": None}),
            "steps": Option(2),
            "batch_size": Option(2),
            "accumulate": Option(2, given={"batch_size": 2}),
            "learning_rate": Option(0.01),
            "rows_learning_rate": Option(0.02, 0.03),
            "keep_writable": Option(True),
            "freeze_untrained": Option(True, changes_data=False),
            "warmup": Option(0.5, given={"steps": 2}),
            "weight_decay": Option(0.5),
            "lora_rank": Option(2),
            "lora_alpha": Option(8.0),
            "lora_dropout": Option(0.5),
            "precision": Option("bf16"),
            "val_rows": Option(1, changes_data=False),
            "seed": Option(1),
            "trainer_option": Option({"adam_epsilon": 0.1}, {"adam_epsilon": 0.2}),
        },
        exempt={
            **EXEMPT_IN_TRAINING,
            "gradient_checkpointing": "It computes the same gradients with less memory.",
            "attention": "It chooses a kernel, which a run may change when it resumes elsewhere.",
        },
        fixtures=("models",),
    ),
    "model distill": Command(
        model.distill,
        {"model": "resized", "on": "texts.jsonl", "steps": 1},
        {
            "model": Option("resized-last"),
            "on": Option("plain.txt"),
            "read_only": Option(True),
            "steps": Option(2),
            "batch_size": Option(2),
            "seq_len": Option(8),
            "layer": Option(1),
            "learning_rate": Option(0.01),
            "precision": Option("bf16"),
            "sample_mb": Option(0.1, given={"on": "large.jsonl"}),
            "seed": Option(1),
            "trainer_option": Option({"adam_epsilon": 0.1}, {"adam_epsilon": 0.2}),
            "field": Option("previous_text"),
            "separator": Option("\n---\n", given={"on": "plain.txt"}),
            "where": Option("number > 9"),
            "encoding": Option("latin-1", given={"on": "texts-latin-1.jsonl"}),
        },
        exempt=EXEMPT_IN_TRAINING,
        fixtures=("models",),
    ),
}
# The other options of the `model` commands are tried only with `-m slow`.
QUICK_MODEL_OPTIONS = {
    ("model train", "rows_learning_rate"),
    ("model train", "keep_writable"),
    ("model train", "trainer_option"),
    ("model distill", "read_only"),
}


def message(role, content):
    return {"role": role, "content": content}


def write_with_one_latin_1_line(path, records):
    """Write `records` in ASCII, and the first again with a byte that is not valid UTF-8."""
    lines = [json.dumps(record) + "\n" for record in records]
    lines.append(lines[0].replace("<|endoftext|>", "café"))
    path.write_text("".join(lines), encoding="latin-1")


def write_records(folder):
    """Write the same texts as documents, as chats and as preference pairs, with one duplicate."""
    documents = []
    chats = []
    pairs = []
    for number, text in enumerate([*TEXTS, TEXTS[5]]):
        fields = {"number": number, "site": f"site {number % 5}", "title": f"the fox {number % 7}"}
        documents.append({**fields, "text": text, "previous_text": TEXTS[number - 1]})
        turns = [message("user", text), message("assistant", "Yes."), message("user", "Why?")]
        answer = message("assistant", "It is so.")
        chats.append({**fields, "messages": [*turns, answer]})
        refusal = message("assistant", "No.")
        pairs.append({**fields, "prompt": turns, "chosen": [answer], "rejected": [refusal]})
    write_jsonl(folder / "texts.jsonl", documents)
    write_jsonl(folder / "image.jsonl", [{**documents[0], "image": "fox.png"}])
    for name, records in {"chats": chats, "pairs": pairs}.items():
        write_jsonl(folder / f"{name}.jsonl", records)
        with_system = [{**record, "system": "Be kind."} for record in records]
        write_jsonl(folder / f"{name}-with-system.jsonl", with_system)
    for name, records in {"texts": documents, "chats": chats, "pairs": pairs}.items():
        write_with_one_latin_1_line(folder / f"{name}-latin-1.jsonl", records)
    sections = ["\n---\n".join(TEXTS[start : start + 4]) for start in (0, 4, 8)]
    (folder / "plain.txt").write_text("\n===\n".join(sections), encoding="utf-8")


def write_ids(folder):
    """Write the ids of texts.jsonl as records, and as a flat file of 32-bit integers."""
    tokenizer = tokenmill.Tokenizer.load(folder / TOKENIZER)
    records = []
    for record in read_jsonl(folder / "texts.jsonl"):
        ids = [tokenizer.token_to_id("<|im_start|>"), *tokenizer.encode(record["text"])]
        ids.append(tokenizer.eos_id)
        records.append({**record, "input_ids": ids, "other_ids": ids[1:]})
    write_jsonl(folder / "ids.jsonl", records)
    write_with_one_latin_1_line(folder / "ids-latin-1.jsonl", records)
    np.concatenate([each["input_ids"] for each in records]).astype("<u4").tofile(folder / "ids.bin")


def write_test_sets(folder):
    """Write test sets that overlap different texts."""
    longest = sorted(TEXTS, key=len, reverse=True)
    write_jsonl(folder / "test-set.jsonl", [{"question": longest[0], "answer": longest[1]}])
    write_jsonl(folder / "other-test-set.jsonl", [{"question": longest[2]}])
    # One item shares four words in a row with a text, and the other shares six.
    rest = " and then come many words that no text here has, so that only a part can match"
    near_matches = [{"question": phrase + rest} for phrase in (FOUR_WORDS, SIX_WORDS)]
    write_jsonl(folder / "near-matches.jsonl", near_matches)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with the texts, tokenizers, templates and datasets that `COMMANDS` names."""
    folder = tmp_path_factory.mktemp("identity")
    shutil.copytree(cases.STORED / "inputs", folder / "inputs")
    write_records(folder)
    write_ids(folder)
    write_test_sets(folder)
    tokenizer = folder / TOKENIZER
    template = (tokenizer / "chat_template.jinja").read_text()
    (folder / "tone.jinja").write_text("Tone: {{ tone }}\n" + template)
    texts = folder / "texts.jsonl"
    vocab.extend(tokenizer, texts, folder / "extended", new_tokens=4, check_transformers=False)
    with_markers(tokenizer, folder / "coder", QWEN_FIM)
    options = {"seq_len": 64, "val": 0, "workers": 1}
    tokenmill.pretrain(texts, tokenizer, folder / "web", **options)
    plain = folder / "plain.txt"
    tokenmill.pretrain(plain, tokenizer, folder / "books", separator="\n---\n", **options)
    loader = tokenmill.Loader(tokenmill.open_dataset(folder / "web"), batch_size=1, seed=0)
    for position in (1, 3):
        state = {**loader.state_dict(), "position": position}
        (folder / f"state-{position}.json").write_text(json.dumps(state))
    return folder


@pytest.fixture(scope="module")
def c_files(inputs):
    """Add C files to `inputs`, with their object files and three ways to define their macro."""
    require_programs("gcc", "objdump")
    root = inputs / "c"
    root.mkdir()
    default = "#ifndef STEP\n#define STEP 1\n#endif\n"
    (root / "up.c").write_text(default + "int up(int a) { /* More. */ return a + STEP; }\n")
    (root / "down.c").write_text("int down(int a) { while (a > 9) a /= 2; return a; }\n")
    for step in (2, 3):
        arguments = ["gcc", f"-DSTEP={step}", "-c", "up.c"]
        database = [{"directory": str(root), "file": "up.c", "arguments": arguments}]
        (inputs / f"step-{step}.json").write_text(json.dumps(database))
        wrapper = inputs / f"gcc-step-{step}"
        wrapper.write_text(f'#!/bin/sh\nexec gcc -DSTEP={step} "$@"\n')
        wrapper.chmod(0o755)
    other_version = inputs / "gcc-other-version"
    other_version.write_text('#!/bin/sh\n[ "$1" = --version ] && echo gcc 99 || exec gcc "$@"\n')
    other_version.chmod(0o755)
    subprocess.run(["gcc", "-O1", "-c", "c/up.c"], cwd=inputs, check=True)
    link = ["gcc", "-O1", "-r", "c/up.c", "c/down.c", "-o", "both.o"]
    subprocess.run(link, cwd=inputs, check=True)


@pytest.fixture(scope="module")
def models(inputs):
    """Add resized models to `inputs`, and datasets in which only the prompts have new tokens."""
    pytest.importorskip("peft")
    base = inputs / BASE_MODEL
    wider = inputs / "wider"
    vocab.extend(base, inputs / "texts.jsonl", wider, new_tokens=4, check_transformers=False)
    model.resize(base, wider, inputs / "resized")
    model.resize(base, wider, inputs / "resized-last", start="last")
    write_texts(inputs / "large.jsonl", sentences(2000))  # More than the least `sample_mb`.
    for name, texts in {"prompts": TEXTS[:6], "other-prompts": TEXTS[6:12]}.items():
        records = [{"prompt": text, "completion": "Z"} for text in texts]
        source = write_jsonl(inputs / f"{name}.jsonl", records)
        tokenmill.sft(source, wider, inputs / name, seq_len=96, val=0, workers=1)


@pytest.fixture(autouse=True)
def in_the_inputs_folder(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


def data_digest(output):
    """Return a digest of an output's data, without the files that describe the job itself."""
    if output.is_file():
        paths = [output]
    elif (output / "training.json").exists():
        paths = sorted(output.glob("*.safetensors"))
    else:
        paths = [
            path
            for path in sorted(output.rglob("*"))
            if path.is_file() and not path.name.startswith((".", "manifest"))
        ]
    assert paths
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def test_every_command_that_has_a_job_is_listed():
    assert COMMANDS.keys() == REVISIONS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_is_tried_or_exempt(name):
    command = COMMANDS[name]
    parameters = inspect.signature(command.function).parameters.keys()
    listed = command.options.keys() | (command.exempt or {}).keys()
    assert listed == parameters - EXEMPT.keys()


def every_option():
    """Yield the test parameters for every option of every command."""
    for name, command in COMMANDS.items():
        for parameter in command.options:
            takes_long = name.startswith(("model ", "asm ", "decompile "))
            is_slow = takes_long and (name, parameter) not in QUICK_MODEL_OPTIONS
            yield pytest.param(name, parameter, marks=pytest.mark.slow if is_slow else ())


@pytest.mark.parametrize(("name", "parameter"), list(every_option()))
def test_another_value_is_another_job(name, parameter, tmp_path, request):
    """Run without the option, then with each of its values, and then without it again."""
    command = COMMANDS[name]
    option = command.options[parameter]
    for fixture in command.fixtures:
        request.getfixturevalue(fixture)
    output = tmp_path / "out"
    without_option = {**command.arguments, **option.given, "output": output}

    def replace_output(arguments):
        """Check that the job needs `overwrite`, run it, and return the digest of its data."""
        with pytest.raises(TokenmillError, match="holds the work of a different run"):
            command.function(**arguments)
        command.function(**arguments, overwrite=True)
        # The output is this job's, so the same call is accepted without `overwrite`.
        command.function(**arguments)
        return data_digest(output)

    command.function(**without_option)
    digests = [data_digest(output)]
    for value in option.values:
        digests.append(replace_output({**without_option, parameter: value}))
    assert replace_output(without_option) == digests[0]
    if option.changes_data:
        assert len(set(digests)) == len(digests), "data was reused, or a value has no effect"


@pytest.mark.parametrize("other", [{"format": "megatron"}, {"format": "nano", "number": 1}])
def test_another_export_in_the_same_folder_is_not_taken_for_finished(other, tmp_path):
    first = tokenmill.export("web", tmp_path, format="nano")
    with pytest.raises(TokenmillError, match="--overwrite"):
        tokenmill.export("web", tmp_path, **other)
    second = tokenmill.export("web", tmp_path, **other, overwrite=True)
    assert not second.reused
    assert second.files.keys() != first.files.keys()
    assert all((tmp_path / name).is_file() for name in second.files)


@pytest.mark.parametrize("command", ["pretrain", "split"])
@pytest.mark.parametrize("piped", [True, False], ids=["piped", "file"])
def test_the_same_bytes_read_in_another_format_are_another_job(command, piped, tmp_path):
    # The first line makes it plain text, unless a prefix says that it is JSON Lines.
    lines = ["exporting 3 rows", *(json.dumps({"text": f"Sack {n} holds rye."}) for n in range(3))]
    content = "\n".join(lines) + "\n"
    source = "-"
    if not piped:
        source = tmp_path / "export.txt"
        source.write_text(content)

    def run(source, *flags):
        arguments = [source, "-t", TOKENIZER, "-o", tmp_path / "out", "--json", *flags]
        return run_cli(command, *arguments, input=content)

    assert json.loads(run(source).stdout)["records"]["kept"] == 1
    assert "holds the work of a different run" in run(f"jsonl:{source}").stderr
    summary = json.loads(run(f"jsonl:{source}", "--overwrite").stdout)
    assert not summary["reused"]
    assert summary["records"]["kept"] == 3


def test_split_names_each_of_two_files_with_the_same_content(tmp_path):
    texts = {"a.txt": "Rye.", "b.txt": "Oats.", "c.txt": "Rye."}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    files = [tmp_path / name for name in texts]
    output = tmp_path / "pieces.jsonl"
    tokenmill.split(files, TOKENIZER, output, file_field="source", workers=1)
    assert [Path(piece["source"]).name for piece in read_jsonl(output)] == list(texts)
