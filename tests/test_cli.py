import inspect
import subprocess
import sys
from importlib.metadata import version

import pytest
from helpers import run_cli

import tokenmill
from tokenmill.cli import build_app

FUNCTIONS = {
    ("tokenizer",): tokenmill.vocab,
    ("asm",): tokenmill.asm,
    ("model",): tokenmill.model,
    ("decompile",): tokenmill.asm,
    (): tokenmill,
}


def commands():
    app = build_app()
    groups = [((), app), *(((g.name,), g.typer_instance) for g in app.registered_groups)]
    for group, each in groups:
        for command in each.registered_commands:
            yield (*group, command.name or command.callback.__name__), command.callback


COMMANDS = dict(commands())


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_has_its_functions_options_and_defaults(words):
    """`call` passes arguments by name, so one that the function lacks would be dropped silently."""
    name = "decompile" if words == ("decompile", "run") else words[-1]
    function = getattr(FUNCTIONS[words[:-1]], name)
    typed, taken = (
        {name: each.default for name, each in inspect.signature(f).parameters.items()}
        for f in (COMMANDS[words], function)
    )
    assert typed.pop("as_json") is False
    if words == ("tokenizer", "compare"):  # the page is a view of what `curve` adds to the result
        typed["curve"] = typed.pop("html")
    taken.pop("callbacks", None)  # Python objects
    assert typed.keys() == taken.keys()
    assert {n for n in typed if (typed[n] or None) != (taken[n] or None)} == set()


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tokenmill", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "pretrain" in done.stdout
    assert not imported & {"numpy", "tokenizers", "pyarrow", "torch", "rich", "msgspec", "jinja2"}


def test_the_version_is_the_packages():
    assert run_cli("--version").stdout == f"tokenmill {version('tokenmill')}\n"


def test_a_separator_may_be_typed_with_backslash_n(tiny, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"red\n\nblue\r\n\r\nfox\n")
    options = ["-t", tiny, "-o", tmp_path / "o", "--separator", r"\n\n"]
    assert "3 read, 3 kept" in run_cli("pretrain", tmp_path / "a.txt", *options).stdout
