"""The files that `decompile run` and `decompile score` read and write."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.records import Record

# The fields that name a task and its answer. The last is the level.
Key = tuple[str, ...]


def every_record(path: str | Path) -> Iterator[Record]:
    """None may be skipped: a score over some of the tasks would pass for the score of all."""
    corpus = Corpus([path], CorpusOptions(max_rejected=1))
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


def write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with path.open("wb") as file:
        file.writelines(json.dumps(record, default=str).encode() + b"\n" for record in records)
