"""Files of samples, as MDS and litdata both lay them out: a count, offsets, and the bytes."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from tokenmill.exporters.flat import Flat
from tokenmill.exporters.writer import Export

FILE_BYTES = 2**26


class Chunk(NamedTuple):
    name: str
    samples: int
    size: int


def write_chunks(
    export: Export, folder: str, pattern: str, samples: Iterable[bytes], preface: bytes = b""
) -> list[Chunk]:
    """`pattern` makes a file's name of its number. `preface` goes before its first sample."""
    chunks = []
    for number, held in enumerate(_in_files(iter(samples))):
        header = 4 * (len(held) + 2) + len(preface)
        offsets = np.cumsum([header, *map(len, held)])
        chunks.append(Chunk(pattern.format(number), len(held), int(offsets[-1])))
        with export.file(f"{folder}/{chunks[-1].name}").open("wb") as file:
            file.writelines([np.append(len(held), offsets).astype("<u4").data, preface, *held])
        held.clear()  # or two files' worth would be in memory
    return chunks


def _in_files(samples: Iterator[bytes]) -> Iterator[list[bytes]]:
    for first in samples:
        held, size = [], 0
        for sample in chain([first], samples):
            held.append(sample)
            if (size := size + len(sample)) >= FILE_BYTES:
                break
        yield held


def window_samples(export: Export, flat: Flat, dtype: str) -> dict[str, Iterator[bytes]]:
    """A sample for each `seq_len` ids, of the splits that have so many."""
    return {
        name: (row.tobytes() for block in split.windows(dtype) for row in block)
        for name, split in flat.splits.items()
        if split.tokens >= export.manifest.seq_len
    }


def notes_on_windows(export: Export, flat: Flat) -> list[str]:
    seq_len = export.manifest.seq_len
    left = [f"{s.tokens % seq_len:,} of {n}" for n, s in flat.splits.items() if s.tokens % seq_len]
    note = f"The last tokens fill no row, and are left out: {' and '.join(left)}."
    return [*flat.notes(), note] if left else flat.notes()
