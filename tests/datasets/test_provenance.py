"""`inspect` shows how a dataset was made. Its command is run, and must give the same bytes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from compatibility.releases import RELEASES
from helpers import read_jsonl, run_cli, write_jsonl

import tokenmill
from tokenmill.cli.groups import top_command
from tokenmill.core.command_line import shell_command

ODD_NAME = "-it's $(touch hacked) \x1b[2J\n龘!.jsonl"
TEMPLATE = (
    "{% for m in messages %}{{ prefix }}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ prefix }}assistant: {% endif %}"
)
TOKENS = {"tokenizer": "inputs/tokenizer", "workers": 1}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a folder that has the inputs and the outputs of the latest release."""
    monkeypatch.chdir(RELEASES[-1].copy_outputs(tmp_path / "my project"))
    Path("chat.jinja").write_text(TEMPLATE)


def words_from_shell(command):
    """Return the folder in which a real shell would run `tokenmill`, and its arguments."""
    stand_in = 'tokenmill() { printf "%s\\0" "$PWD" "$@"; }; '
    printed = subprocess.run(["bash", "-c", stand_in + command], capture_output=True, check=True)
    folder, *words = os.fsdecode(printed.stdout).split("\0")[:-1]
    return folder, words


def rebuild(dataset):
    """Run the command that `inspect` prints, and return the new dataset's folder."""
    inspection = tokenmill.inspect(dataset)
    command = inspection.provenance.command
    assert command in inspection.describe().split("\n")
    assert not [note for note in inspection.provenance.notes if "a different dataset" in note]
    folder, words = words_from_shell(command)
    os.chdir(folder)
    top_command()(words, standalone_mode=False)
    return Path(words[words.index("-o") + 1])


def checksums(dataset):
    return tokenmill.open_dataset(dataset).manifest.files


def build_pretrain():
    shutil.copy("inputs/text.jsonl", ODD_NAME)
    tokenmill.pretrain(
        [ODD_NAME, Path("inputs/formats")],
        tokenmill.Tokenizer.load("inputs/tokenizer"),
        "out",
        seq_len=np.int64(40),
        val=0.25,
        dedup=True,
        bos="<|im_start|>",
        separator="\n---\n",
        where="'it''s' != \"$HOME\"",
        exclude="inputs/test-set.jsonl",
        exclude_ngram=5,
        workers=1,
    )


def build_code():
    Path("inputs/c/link.c").symlink_to("nowhere.c")
    Path("inputs/c/empty.c").touch()
    markers = ["<|im_start|>", "<|im_end|>", "~"]
    tokenmill.pretrain("code:inputs/c", output="out", fim=0.5, fim_tokens=markers, **TOKENS)


def build_joined():
    tokenmill.pretrain("inputs/text.jsonl", output="out", join_by="site", **TOKENS)


def build_import():
    tokenmill.import_tokens("megatron/train", output="out", seq_len=24, **TOKENS)


def build_sft():
    variables = {"prefix": "1", "unused": {"a": [True, None]}}
    options = {"template": Path("chat.jinja"), "template_var": variables, "per_turn": True}
    rename = {"query": "history"}
    tokenmill.sft("inputs/chat*.jsonl", output="out", rename=rename, **options, **TOKENS)


def build_preference():
    shutil.copy("inputs/pairs.jsonl", "pairs.data")
    tokenmill.preference("jsonl:pairs.data", output="out", seq_len=256, seed=4, **TOKENS)


def build_mix():
    exclude = ["inputs/test-set.jsonl"]
    tokenmill.mix({"dataset": 0.7, Path("sft"): "2x"}, "out", exclude=exclude, workers=1)


def build_stage():
    loader = tokenmill.Loader(tokenmill.open_dataset("mix"), batch_size=2, seed=1)
    next(loader)
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    tokenmill.mix("dataset=1", "out", after="mix", state="state.json", tokens=1e3, min_tokens=20)


def build_repack():
    tokenmill.repack("mix", "out", seq_len=300, seed=7, max_tokens="0.2k", compact=True)


@pytest.mark.parametrize(
    "build",
    [
        build_pretrain,
        build_code,
        build_joined,
        build_import,
        build_sft,
        build_preference,
        build_mix,
        build_stage,
        build_repack,
    ],
)
def test_the_command_gives_the_same_bytes_from_another_folder(build, tmp_path):
    build()
    dataset = Path("out").absolute()
    os.chdir(tmp_path)
    assert tokenmill.inspect(dataset).provenance.notes == []
    assert checksums(rebuild(dataset)) == checksums(dataset)
    assert not Path("hacked").exists()


@pytest.mark.parametrize(
    ("release", "name"),
    [(RELEASES[0], "dataset")]
    + [(RELEASES[1], name) for name in ("dataset", "excluded", "sft", "preference", "mix")],
    ids=str,
)
def test_the_command_of_a_release_gives_the_same_rows(release, name, tmp_path):
    os.chdir(release.copy_outputs(tmp_path / "release"))
    assert "Another release" in tokenmill.inspect(name).provenance.notes[0]
    rebuilt = checksums(rebuild(name))
    for file, info in checksums(name).items():
        if file.endswith((".ids", ".mask", ".pairs", ".order", ".spans", ".rows")):
            assert rebuilt[file] == info, file


def test_every_word_survives_the_shell():
    words = [
        "",
        "a b",
        "'",
        '"',
        "\\",
        "\n",
        "\t1",
        "\x1b[2Ja",
        "!!",
        "~",
        "*",
        "\u202e龘",
        "\\'\n",
    ]
    command = shell_command(["tokenmill", *words])
    assert command.isprintable()
    assert words_from_shell(command)[1] == words


def test_inputs_and_the_tokens_of_each_source(tmp_path):
    tokenmill.pretrain("inputs/text.jsonl", output="a", bos="<|im_start|>", **TOKENS)
    tokenmill.pretrain("inputs/text.jsonl", output="b", eos="<|im_end|>", **TOKENS)
    shown = json.loads(run_cli("inspect", "a", "--json").stdout)["provenance"]
    assert (shown["bos"], shown["eos"]) == ("<|im_start|>", "<|endoftext|>")
    assert [(each["name"], each["size"]) for each in shown["inputs"]] == [
        ("inputs/text.jsonl", os.path.getsize("inputs/text.jsonl"))
    ]
    tokenmill.mix({"a": 1, "b": 1}, "both")
    text = tokenmill.inspect("both", html=tmp_path / "page.html").describe()
    assert "BOS: <|im_start|>, EOS: <|endoftext|> in a\nBOS: none, EOS: <|im_end|> in b" in text
    assert "tokenmill mix a=1 b=1 -o" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"inputs": ["A private sentence.", "And another one."]}, "<list> came from a pipe"),
        ({"exclude": ["A private sentence with enough words."]}, "<list> came from a pipe"),
        ({"separator": "private\\n"}, "would become a line end"),
        ({"separator": "private\0"}, "has a NUL"),
    ],
)
def test_what_cannot_be_typed_gives_no_command(arguments, reason):
    tokenmill.pretrain(**{"inputs": "inputs/text.jsonl", "output": "out", **TOKENS, **arguments})
    provenance = tokenmill.inspect("out").provenance
    assert provenance.command is None
    assert reason in provenance.notes[0]
    assert tokenmill.open_dataset("out").manifest.invocation.words == []


def test_a_pipe_or_a_tokenizer_without_a_name_gives_no_command():
    run_cli("pretrain", "jsonl:-", "-t", "inputs/tokenizer", "-o", "piped", input='{"text": "a"}')
    shown = tokenmill.inspect("piped").describe()
    assert "No command can build it again: <stdin> came from a pipe" in shown
    assert "tokenmill pretrain" not in shown

    made = tokenmill.Tokenizer(tokenmill.Tokenizer.load("inputs/tokenizer").files, "inputs/base")
    tokenmill.pretrain("inputs/text.jsonl", made, "out", workers=1)
    assert "made in Python" in tokenmill.inspect("out").provenance.notes[0]


@pytest.mark.parametrize("inputs", ["chats", "chats/*.jsonl"])
@pytest.mark.parametrize(
    "file", ["chats/a.jsonl", "chats/new.jsonl", "chat.jinja", "inputs/tokenizer/tokenizer.json"]
)
def test_a_change_since_the_build_is_named(inputs, file):
    Path("chats").mkdir()
    write_jsonl(Path("chats/a.jsonl"), read_jsonl(Path("inputs/completions.jsonl")))
    tokenmill.sft(inputs, output="out", template="chat.jinja", **TOKENS)
    content = Path(file).read_bytes() if Path(file).exists() else b"{}"
    Path(file).write_bytes(content[::-1])
    [note] = tokenmill.inspect("out").provenance.notes
    assert note.startswith("A rebuild would give a different dataset")
    assert note.endswith(f"{file}.")


def test_three_missing_inputs_are_all_named():
    files = [write_jsonl(Path(f"{name}.jsonl"), [{"text": name}]) for name in "abc"]
    tokenmill.pretrain(files, output="out", val=0, **TOKENS)
    for file in files:
        file.unlink()
    [note] = tokenmill.inspect("out").provenance.notes
    assert note.endswith("Missing or changed: a.jsonl, b.jsonl, c.jsonl.")


def test_a_rebuilt_source_is_named():
    build_repack()
    tokenmill.mix({"dataset": 1}, "mix", overwrite=True)
    assert "Missing or changed: mix." in tokenmill.inspect("out").provenance.notes[0]
