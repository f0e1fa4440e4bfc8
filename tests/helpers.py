import json
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "tokenmill"]


def slow(*values):
    """Parameters that run only with `-m slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def run_cli(*arguments, **options):
    """Run the real command, and fail the test on a traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write_jsonl(path, records):
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def read_jsonl(path):
    with path.open("rb") as file:
        return [json.loads(line) for line in file]


def import_datasets():
    """Where the library is missing, its name would import tests/datasets."""
    pytest.importorskip("datasets.arrow_dataset")
    return pytest.importorskip("datasets")
