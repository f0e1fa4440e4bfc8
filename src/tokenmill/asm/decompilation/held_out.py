"""`asm held-out`: select the records of a corpus that a dataset kept out of training.

A dataset puts each group of records, by default those of one source file, in one split, and
stores a hash of each document's group. Hashing a record's group in the same way tells its split.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.asm.decompilation.records import read_all_records, write_records
from tokenmill.build.groups import group_hash
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import DatasetFolder, OutputFile
from tokenmill.core.table import format_counts
from tokenmill.dataset.location import public_name
from tokenmill.dataset.reader import Dataset, open_dataset
from tokenmill.listings.c_tokens import code_tokens
from tokenmill.runner.file_output import FileOutput
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.sources.records import Record, content_hash

# A dataset's tables store this many bytes of a group's hash, as an integer.
_GROUP_ID_BYTES = 8


class HeldOut(msgspec.Struct):
    """What `asm.held_out` wrote.

    Attributes:
        output: The path of the file.
        records: The records in it.
        left_out: The number of other records, for each reason.
        guesses: What reading had to guess about the input.
    """

    output: str
    records: int
    left_out: dict[str, int]
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the report that the command line prints."""
        others = f" Left out: {format_counts(self.left_out)}." if self.left_out else ""
        report = f"Wrote {self.output}: {self.records:,} records.{others}"
        return "\n".join([report, *guess_lines(self.guesses)])


@with_shared_help
def held_out(
    records: str | Path, dataset: DatasetFolder, output: OutputFile, *, overwrite: bool = False
) -> HeldOut:
    """Write the `asm build` records that are in a dataset's validation split, for scoring.

    A function is left out if the training split has the same C, as can happen with a function from
    a shared header.

    >>> held_out("asm.jsonl", "out/pairs", "held-out.jsonl").records

    Args:
        records: The output of `asm build`.
        dataset: The dataset that `sft` made from those records, or a mix that includes it.
        output: The file to write.
    """
    out = FileOutput(output, overwrite=overwrite)
    train_split = open_dataset(dataset, "train")
    val_split = train_split.other_split("val")
    jobs = [origin.job for origin in train_split.manifest.origins]
    group_fields = {job.options.get("group_by") or "source_file" for job in jobs}
    train_groups, val_groups = _groups_by_split(train_split, val_split)
    counts = Counter[str]()
    guesses: set[Guess] = set()

    def held_out_records() -> Iterator[dict[str, Any]]:
        """Yield the fields of each record that is in validation, and whose C is not in training.

        Every record is also tallied in `counts`, as `kept` or under the reason for leaving it out.
        """
        c_hashes_in_training = {
            _c_hash(record)
            for record in read_all_records(records)
            if _groups_of_record(record, group_fields) & train_groups
        }
        for record in read_all_records(records, guesses):
            groups = _groups_of_record(record, group_fields)
            c_hash = _c_hash(record)
            if groups & train_groups:
                counts["in training"] += 1
            elif not groups & val_groups:
                counts["not in the dataset"] += 1
            elif c_hash is None:
                counts["no C"] += 1
            elif c_hash in c_hashes_in_training:
                counts["the same C is in training"] += 1
            else:
                counts["kept"] += 1
                yield record.fields

    with out.open(inputs=[records, train_split.folder]):
        write_records(out.staged_file, held_out_records())
        kept = counts.pop("kept", 0)
        if not kept:
            raise TokenmillError(
                f"No record of {records} is held out by {public_name(dataset)} "
                f"({format_counts(counts)}). Give the records that `sft` read, or build the "
                "dataset with a larger --val."
            )
        out.publish()
    return HeldOut(
        output=str(output),
        records=kept,
        left_out=dict(counts.most_common()),
        guesses=sorted(guesses),
    )


def _groups_by_split(train_split: Dataset, val_split: Dataset) -> tuple[set[int], set[int]]:
    """Return the ids of the groups that count as training, and of those seen in validation.

    A group is the records that a dataset keeps in one split, by default those of one source file,
    and its id is a 64-bit hash. A function that several files share, such as one from a header, is
    moved to the split of its first copy. That alone does not make the rest of a validation file
    count as training. But a group may be in both sets, and should then be treated as training.
    """
    in_train, unshared_in_train = _groups_in_split(train_split)
    in_val, unshared_in_val = _groups_in_split(val_split)
    validation_groups = unshared_in_val - unshared_in_train
    return in_train - validation_groups, in_val


def _groups_in_split(split: Dataset) -> tuple[set[int], set[int]]:
    """Return the ids of all of a split's groups, and of those that have an unshared document.

    A group is the records that a dataset keeps together, by default those of one source file, and
    its id is a 64-bit hash. The second set is a subset of the first. A document is unshared if no
    other group in this split has a document with the same content.
    """
    groups_by_content: defaultdict[int, set[int]] = defaultdict(set)
    for spans in split.document_spans():
        entries = split.entries(spans)
        contents = entries["content"][:, 0].tolist()
        for content, group in zip(contents, entries["group"].tolist(), strict=True):
            groups_by_content[content].add(group)

    all_groups: set[int] = set()
    unshared_groups: set[int] = set()
    for groups in groups_by_content.values():
        all_groups |= groups
        if len(groups) == 1:
            unshared_groups |= groups
    return all_groups, unshared_groups


def _groups_of_record(record: Record, group_fields: set[str]) -> set[int]:
    """Return the hash of the record's value for each of the `group_fields`, as a 64-bit integer.

    A dataset stores these ids to keep a group of records in one split. Fields that the record lacks
    are skipped, since they belong to the other sources of a mix.
    """
    groups = set()
    for field in group_fields:
        with suppress(RecordError):
            digest = group_hash(record, b"", field)
            groups.add(int.from_bytes(digest[:_GROUP_ID_BYTES], "little"))
    return groups


def _c_hash(record: Record) -> bytes | None:
    """Return a hash of a record's C that ignores comments and spacing, or None if it has no C."""
    c = record.value("c")
    if not isinstance(c, str) or not c:
        return None
    tokens = (token[0] for token in code_tokens(c))
    return content_hash(" ".join(tokens))
