"""The files that `decompile run` and `decompile score` read and write."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenmill.atomic import atomic_file
from tokenmill.errors import TokenmillError
from tokenmill.records import Record
from tokenmill.sources import Corpus


def every_record(path: str | Path) -> Iterator[Record]:
    """None may be skipped: a score over some of the tasks would pass for the score of all."""
    corpus = Corpus([path], max_rejected=1)
    sections: list[str] = []
    for record in corpus.records():
        if record.unfinished:  # A huge text comes in sections, which may end inside a function.
            sections.append(record.fields["text"])
            continue
        if sections:
            record.fields["text"], sections = "".join([*sections, record.fields["text"]]), []
        yield record
    if corpus.counts.rejected:
        raise TokenmillError(f"Every record of {path} is needed. Correct those that are rejected.")


def require_free(output: str | Path | None, overwrite: bool, *inputs: str | Path) -> None:
    """Checked before the work, which may take hours."""
    if output is None or not (path := Path(output)).exists():
        return
    if path.is_dir():
        raise TokenmillError(f"{path} is a folder. Give -o a file.")
    if any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise TokenmillError(f"{path} is an input of this command. Give -o another file.")
    if not overwrite:
        raise TokenmillError(f"{path} exists. Choose another file, or pass --overwrite.")


def write_answers(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with atomic_file(path) as file:
        file.writelines(json.dumps(record, default=str).encode() + b"\n" for record in records)
