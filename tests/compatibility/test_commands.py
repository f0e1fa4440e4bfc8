"""The release's command lines still parse, print the same keys and write the same data."""

import re
import shutil
import subprocess
import sys
from itertools import islice

import pytest
from compatibility import cases

import tokenmill

COMMANDS = cases.recorded("commands")
CASES = cases.recorded("cases")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture(scope="module")
def observed(folder):
    return cases.observe(folder)


def succeeded(result):
    if "error" in result:
        pytest.fail(result["error"], pytrace=False)
    return result


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command or "tokenmill")
def test_flags_and_arguments_remain(command, observed):
    then, text = COMMANDS[command], succeeded(observed["help"][command])["text"]
    options = [set(spellings) for spellings in cases.flags(text)]
    for spellings in map(str.split, then["flags"]):
        assert set(spellings) <= set().union(*options)
        if not all(flag.startswith("--") for flag in spellings):
            assert any(set(spellings) <= option for option in options), f"{spellings} have parted"
    words = iter(cases.usage_words(text))
    assert all(argument in words for argument in then["arguments"]), then["arguments"]
    for flag, choices in then["choices"].items():
        entry = re.search(rf"^ {{1,4}}(-\w, )?{flag} .*(\n {{5,}}.*)*", text, re.MULTILINE)[0]
        assert set(choices.split("|")) <= set(re.findall(r"[\w-]+", entry)), flag


@pytest.mark.parametrize("name", CASES)
def test_json_keys_remain(name, observed):
    if name == "build" and not (shutil.which("gcc") and shutil.which("objdump")):
        pytest.skip("needs gcc and objdump")
    assert set(CASES[name]["keys"]) - set(succeeded(observed["cases"][name])["keys"]) == set()


@pytest.mark.parametrize("name", [name for name in CASES if "digests" in CASES[name]])
def test_output_is_the_same(name, observed):
    then, now = CASES[name]["digests"], succeeded(observed["cases"][name])["digests"]
    assert {key: now.get(key) for key in then} == then


@pytest.mark.usefixtures("observed")
def test_a_stored_loader_state_resumes_on_a_rebuilt_dataset(folder):
    then = cases.recorded("stored")
    loader = tokenmill.Loader(tokenmill.open_dataset(folder / "concat"), batch_size=4, seed=9)
    loader.load_state_dict(then["loader state"])
    assert cases.digest_batches(islice(loader, 20)) == then["next batches"]


def test_the_module_runs_as_the_command():
    command = [sys.executable, "-m", "tokenmill", "--version"]
    assert re.fullmatch(r"tokenmill \d\S*\n", subprocess.check_output(command, text=True))
