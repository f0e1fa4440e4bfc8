"""Large input is hashed in parallel ranges, and in a fork while the tokenizer's engine loads."""

import os
import random
import subprocess
import sys
import textwrap

import pytest
import xxhash
from corpora import data_bytes, sentences, write_texts

import tokenmill
from tokenmill import TokenmillError
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.versions import with_versions


@pytest.fixture
def use_small_ranges(monkeypatch):
    """A function after whose call any file of over 2,000 bytes is hashed in ranges of 1,000."""

    def use():
        monkeypatch.setattr("tokenmill.sources.input_file._LARGEST_HASHED_WHOLE", 2000)
        monkeypatch.setattr("tokenmill.core.hashing._RANGE_BYTES", 1000)
        monkeypatch.setattr("tokenmill.core.hashing._RANGE_BLOCK_BYTES", 300)

    return use


def test_only_large_files_are_hashed_in_ranges(tmp_path, use_small_ranges):
    use_small_ranges()
    files = []
    expected = []
    for size in (5000, 10, 4321, 2000):
        content = random.Random(size).randbytes(size)
        (tmp_path / str(size)).write_bytes(content)
        files.append(InputFile.at(str(tmp_path / str(size))))
        if size > 2000:
            ranges = [content[start : start + 1000] for start in range(0, size, 1000)]
            digests = b"".join(map(xxhash.xxh3_128_digest, ranges))
            expected.append(f"ranges {xxhash.xxh3_128_hexdigest(digests)}")
        else:
            expected.append(xxhash.xxh3_128_hexdigest(content))
    assert [file.version for file in with_versions(files)] == expected


@pytest.mark.parametrize("built_with_ranges", [False, True])
def test_verify_recognises_large_input_by_either_hash(
    tiny, tmp_path, use_small_ranges, built_with_ranges
):
    """Earlier releases stored the plain checksum of a file of any size."""
    source = tmp_path / "in.jsonl"
    write_texts(source, sentences(200))
    if built_with_ranges:
        use_small_ranges()
    tokenmill.pretrain(source, tiny, tmp_path / "out", workers=1)
    use_small_ranges()
    tokenmill.verify(tmp_path / "out", retokenize=True)

    source.write_bytes(source.read_bytes()[:-4] + b'#"}\n')
    with pytest.raises(TokenmillError, match="missing or has changed"):
        tokenmill.verify(tmp_path / "out", retokenize=True)


@pytest.mark.parametrize("is_same_file", [True, False])
def test_a_later_stage_recognises_large_input_by_either_hash(
    tiny, tmp_path, use_small_ranges, caplog, is_same_file
):
    source = write_texts(tmp_path / "in.jsonl", sentences(200))
    tokenmill.pretrain(source, tiny, tmp_path / "old", workers=1)
    tokenmill.mix({tmp_path / "old": 1}, tmp_path / "first")
    use_small_ranges()
    if not is_same_file:
        write_texts(source, sentences(300, seed=1))
    tokenmill.pretrain(source, tiny, tmp_path / "new", workers=1, limit=150)
    tokenmill.mix({tmp_path / "new": 1}, tmp_path / "second", after=tmp_path / "first")
    assert ("may repeat what was trained on" in caplog.text) == is_same_file


def test_touching_a_large_file_is_no_change(tmp_path, use_small_ranges):
    use_small_ranges()
    path = tmp_path / "large"
    path.write_bytes(b"a" * 3000)
    [file] = with_versions([InputFile.at(str(path))])
    os.utime(path, (1, 1))
    assert file.require_unchanged() != file.stamp

    path.write_bytes(b"a" * 2999 + b"b")
    os.utime(path, (2, 2))  # With a coarse clock, both writes could get the same time.
    with pytest.raises(TokenmillError, match="changed while it was read"):
        file.require_unchanged()


def run_script(script, *arguments):
    """Run Python code in a new process, which has one thread and so can fork. Return its output."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("sigchld_handler", ["SIG_DFL", "SIG_IGN"])
def test_a_forked_call_is_repeated_in_the_driver_if_the_child_fails(sigchld_handler):
    output = run_script(f"""
        import os
        import signal
        import psutil
        from tokenmill.runner.forked_call import call_in_fork

        signal.signal(signal.SIGCHLD, signal.{sigchld_handler})
        driver = os.getpid()
        for action_in_child in (lambda: "child", lambda: 1 / 0, lambda: os._exit(1)):
            def function():
                return "driver" if os.getpid() == driver else action_in_child()

            print(call_in_fork(function, meanwhile=lambda: print("meanwhile")))
        print(psutil.Process().children())
    """)
    assert output.split() == ["meanwhile", "child", *["meanwhile", "driver"] * 2, "[]"]


def test_loading_the_engine_during_the_hashing_changes_no_byte(tiny, tmp_path, monkeypatch):
    """The driver is no worker here, as on a machine with many cores."""
    source = tmp_path / "in.jsonl"
    write_texts(source, sentences(2000))
    script = """
        import sys
        import tokenmill
        from tokenmill.runner import local
        from tokenmill.sources import plan, versions

        plan.SMALLEST_SHARD = 20_000
        versions._SMALLEST_HASHED_IN_FORK = 1
        local._MOST_WORKERS_WITH_DRIVER = 1
        forks = []
        sys.addaudithook(lambda event, _: event == "os.fork" and forks.append(event))
        tokenmill.pretrain(*sys.argv[1:], workers=2)
        print(len(forks))
    """
    forks = int(run_script(script, source, tiny, tmp_path / "forked"))
    assert forks == 3  # one that hashes, and two workers

    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 20_000)
    tokenmill.pretrain(source, tiny, tmp_path / "alone", workers=1)
    assert data_bytes(tmp_path / "forked") == data_bytes(tmp_path / "alone")
    assert tokenmill.pretrain(source, tiny, tmp_path / "forked").reused
