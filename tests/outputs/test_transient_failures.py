"""A failure of the machine is never stored as if it were a result."""

import errno
import shutil
import sys

import pytest
from compatibility import cases
from helpers import require_programs

from tokenmill import Tokenizer, TokenmillError, asm
from tokenmill.core.errors import TransientError
from tokenmill.tokenizer import cache
from tokenmill.tokenizer.fast import native
from tokenmill.tokenizer.transformers_check import TransformersComparison, compare_with_transformers


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_killed_comparison_with_transformers_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ASK_TRANSFORMERS", "1")
    tokenizer = Tokenizer.load(cases.STORED / "inputs/tokenizer")
    dying_python = write_script(tmp_path / "python", "kill -9 $$")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", dying_python)
        assert "killed by signal 9" in compare_with_transformers(tokenizer).failure
    comparison = compare_with_transformers(tokenizer)
    assert comparison.name and comparison.failure is None

    monkeypatch.setattr(sys, "executable", dying_python)
    assert compare_with_transformers(tokenizer) == comparison  # a success is cached


def test_each_comparison_with_transformers_says_what_is_new_about_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TOKENMILL_ASK_TRANSFORMERS", "1")
    monkeypatch.setattr(
        "tokenmill.tokenizer.transformers_check._compare_uncached",
        lambda *arguments: TransformersComparison(name="TokenizersBackend"),
    )
    alone = cases.STORED / "inputs/tokenizer"
    model = shutil.copytree(alone, tmp_path / "model")
    (model / "config.json").write_text('{"model_type": "gpt2"}')

    with caplog.at_level("INFO", "tokenmill"):
        for folder, model_type in [(alone, "gpt2"), (model, "gpt2"), (alone, None)] * 2:
            compare_with_transformers(Tokenizer.load(folder), model_type)

    first, second, third = [each for each in caplog.messages if each.startswith("Comparing")]
    assert "this tokenizer for a 'gpt2' model" in first
    assert "this model's folder" in second
    assert "this tokenizer without a model" in third


def test_a_full_disk_does_not_make_the_slower_engine_permanent(tiny, monkeypatch):
    monkeypatch.setattr(cache, "_SMALLEST_CACHED_BYTES", 0)

    def engine_used():
        tokenizer = Tokenizer.load(tiny).for_workload("divided")
        tokenizer.encode("a line")
        return tokenizer.take_report().name

    def fail(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(native.Gigatoken, "_load", fail)
        assert engine_used() == "fastokens"
    assert engine_used() == "gigatoken"


def test_a_compiler_that_was_killed_is_run_again(tmp_path):
    """The kernel kills `cc1`, which uses the memory, and `gcc` then ends with an ordinary error."""
    require_programs("gcc", "objdump")
    sources = tmp_path / "c"
    sources.mkdir()
    (sources / "small.c").write_text("int one(void) { return 1; }")
    (sources / "large.c").write_text("int two(void) { return 2; }")
    low_memory = tmp_path / "low-memory"
    wrapper = write_script(
        tmp_path / "wrapper",
        f'case "$*" in *" -E "*) ;; *cc1*large.c*) [ -e {low_memory} ] && kill -9 $$;; esac\n'
        'exec "$@"',
    )
    compiler = write_script(tmp_path / "gcc", f'exec {shutil.which("gcc")} -wrapper {wrapper} "$@"')
    options = {"compiler": compiler, "opt": ["O0"], "workers": 1}

    low_memory.touch()
    with pytest.raises(TransientError, match=r"Killed.*run it again"):
        asm.build(sources, tmp_path / "out.jsonl", **options)
    low_memory.unlink()
    summary = asm.build(sources, tmp_path / "out.jsonl", **options)
    assert (summary.records, summary.failed) == (2, 0)


@pytest.mark.parametrize("has_another_file", [True, False])
def test_a_compilation_that_timed_out_is_run_again(tmp_path, has_another_file):
    require_programs("gcc", "objdump")
    sources = tmp_path / "c"
    sources.mkdir()
    (sources / "large.c").write_text("int two(void) { return 2; }")
    if has_another_file:
        (sources / "small.c").write_text("int one(void) { return 1; }")
    busy = tmp_path / "busy"
    compiler = write_script(
        tmp_path / "gcc",
        f'case "$*" in *" -c "*large.c) [ -e {busy} ] && sleep 60;; esac\n'
        f'exec {shutil.which("gcc")} "$@"',
    )

    def build():
        options = {"compiler": compiler, "opt": ["O0"], "timeout": 2, "workers": 1}
        return asm.build(sources, tmp_path / "out.jsonl", **options)

    busy.touch()
    if has_another_file:
        assert "The same command again retries the 1 that timed out" in build().describe()
    else:
        with pytest.raises(TokenmillError, match=r"large\.c timed out"):
            build()
    busy.unlink()
    summary = build()
    assert (summary.failed, summary.records) == (0, summary.files)
    assert summary.files_resumed == summary.files - 1
    assert not (tmp_path / "out.failed.jsonl").exists()
    assert build().files_resumed == summary.files
