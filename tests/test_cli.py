import ast
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from click.testing import CliRunner
from helpers import run_cli

import tokenmill
from tokenmill.cli.commands import COMMANDS
from tokenmill.cli.signatures import command_for, read_docstring
from tokenmill.core.lazy import resolve
from tokenmill.core.options import Flag, OutputFile
from tokenmill.sources.find import Inputs

PACKAGES = [tokenmill, tokenmill.asm, tokenmill.model, tokenmill.vocab]
PUBLIC = [getattr(package, name) for package in PACKAGES for name in package.__all__]
METHODS = [
    *(tokenmill.Tokenizer.load, tokenmill.Tokenizer.encode, tokenmill.Tokenizer.encode_batch),
    *(tokenmill.Tokenizer.decode, tokenmill.Tokenizer.save, tokenmill.Loader.load_state_dict),
    tokenmill.model.TorchDataset.batch_sampler,
]


@pytest.mark.parametrize("words", COMMANDS)
def test_each_command_is_a_public_function(words):
    assert resolve(COMMANDS[words][0]) in PUBLIC


@pytest.mark.parametrize(
    "function",
    [each for each in PUBLIC + METHODS if callable(each) and each is not tokenmill.TokenmillError],
    ids=lambda function: f"{function.__module__}.{function.__qualname__}",
)
def test_every_parameter_is_explained(function):
    description, explained = read_docstring(function)
    parameters = [name for name in inspect.signature(function).parameters if name != "self"]
    if explained:
        assert list(explained) == parameters
    else:
        assert [name for name in parameters if f"`{name}`" not in description] == []


def test_a_command_follows_its_function():
    def sample(
        inputs: Inputs,
        output: OutputFile,
        *,
        size: int = 3,
        mode: Literal["a", "b"] = "a",
        check: bool = True,
        names: Annotated[Mapping[str, Any] | None, Flag("KEY=VALUE")] = None,
        hook: Annotated[object, Flag(python_only=True)] = None,
    ):
        """Do a thing.

        >>> sample("in", "out")

        Args:
            inputs: What to read.
            output: Where to write.
            size: How many, whatever
                the `mode`.
            mode: How.
            check: Whether to check.
            names: More.
            hook: A callback.
        """
        return locals()

    def run(line):
        return CliRunner().invoke(command_for("sample", sample), line)

    given = json.loads(
        run("x y -o z --size 0 --no-check --names k=False --names j=a=b --json").output
    )
    assert given == {
        **{"inputs": ["x", "y"], "output": "z", "size": 0, "mode": "a", "check": False},
        **{"names": {"k": False, "j": "a=b"}, "hook": None},
    }
    assert [run(line).exit_code for line in ("x", "-o z", "x -o z --mode c")] == [2, 2, 2]
    help = " ".join(run("--help").output.split())
    assert "--size N How many, whatever the --mode. [default: 3]" in help
    assert "INPUT: What to read." in help and "hook" not in help and ">>>" not in help


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tokenmill", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "pretrain" in done.stdout
    assert not imported & {"numpy", "tokenizers", "pyarrow", "torch", "rich", "msgspec", "jinja2"}


def test_the_version_is_the_packages():
    assert run_cli("--version").stdout == f"tokenmill {version('tokenmill')}\n"


def test_a_separator_may_be_typed_with_backslash_n(tiny, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"red\n\nblue\r\n\r\nfox\n")
    options = ["-t", tiny, "-o", tmp_path / "o", "--separator", r"\n\n"]
    assert "3 read, 3 kept" in run_cli("pretrain", tmp_path / "a.txt", *options).stdout


def test_messages_name_only_options_that_exist():
    commands = (command_for(words, resolve(home)) for words, (home, _) in COMMANDS.items())
    known = {name for c in commands for p in c.params for name in (*p.opts, *p.secondary_opts)}
    said = [
        part.value
        for path in Path(tokenmill.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("warn", "TokenmillError")
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    ]
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", " ".join(said)))
    assert len(named) > 50 and named - known == set()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pre", "pretrain preference"),
        ("tokenizer ex", "extend"),
        ("pretrain a --seq", "--seq-len"),
        ("pretrain a --pack b", "best-fit"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""eval "$(tokenmill --completion bash)"
        COMP_WORDS=(tokenmill {typed}) COMP_CWORD={len(typed.split())}
        _tokenmill_completion tokenmill; echo "${{COMPREPLY[*]}}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.stdout.strip() == offered, done.stderr


@pytest.mark.parametrize("words", ["pretrain ", "pretrain a -t "])
def test_paths_are_left_to_the_shell_to_complete(words):
    asked = {"COMP_WORDS": f"tokenmill {words}", "COMP_CWORD": str(len(words.split()) + 1)}
    done = run_cli(env=os.environ | asked | {"_TOKENMILL_COMPLETE": "bash_complete"})
    assert done.stdout == "file,\n"
