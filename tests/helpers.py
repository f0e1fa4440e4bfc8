"""Small functions that tests in many folders use."""

import json
import shutil
import subprocess
import sys

import pytest
import tokenizers

COMMAND = [sys.executable, "-m", "tokenmill"]


def torchrun(processes):
    """Return the start of a command that runs this many processes under torchrun, on loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]


def slow(*values):
    """Return test parameters that run only with `-m slow`, one for each of the `values`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def slow_case(*values):
    """Return one test case, with a value for each parameter, that runs only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """Return test parameters that run only with `-m exhaustive`, which CI leaves out."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def require_programs(*names):
    """Skip the test unless all these programs are on PATH."""
    missing = [name for name in names if not shutil.which(name)]
    if missing:
        pytest.skip(f"needs {' and '.join(missing)}")


def run_cli(*arguments, **options):
    """Run the real command, and return the finished process. `options` go to `subprocess.run`.

    A traceback fails the test. Checking the exit status is left to the caller.
    """
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def with_read_only(*paths):
    """Return the start of a command line whose program sees `paths` as read-only mounts.

    Permission bits would not do, since root ignores them. Skips the test without bubblewrap.
    """
    require_programs("bwrap")
    mounts = [argument for path in paths for argument in ("--ro-bind", str(path), str(path))]
    return ["bwrap", "--dev-bind", "/", "/", *mounts]


def write_jsonl(path, records):
    """Write `records` as JSON Lines, and return `path`."""
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def read_jsonl(path):
    """Return the records of a JSON Lines file."""
    with path.open("rb") as file:
        return [json.loads(line) for line in file]


def import_datasets():
    """Return Hugging Face's `datasets` library, or skip the test if it is not installed."""
    # Without the library, the bare name would import the folder tests/datasets.
    pytest.importorskip("datasets.arrow_dataset")
    return pytest.importorskip("datasets")


def stock_tokenizer(folder):
    """Load the tokenizer.json in `folder` with the `tokenizers` library, and without tokenmill."""
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
