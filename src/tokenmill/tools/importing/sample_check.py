"""Warn if imported ids do not look like those of the dataset's tokenizer.

A tokenizer gives each text one encoding, so its own ids survive being decoded and encoded again.
Another tokenizer's ids decode to a jumble of fragments, many of which then merge or divide
differently. The check takes short windows from every input file, and counts the tokens that change.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.core.progress import warn
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.tables import DOCUMENT, Table, shard_file
from tokenmill.sources.splits import abbreviate_paths
from tokenmill.tokenizer import Tokenizer

_WINDOW_TOKENS = 256
_WINDOWS_IN_ALL = 64
_FEWEST_WINDOWS_OF_A_FILE = 4
# At the ends of a run of text, a character may be cut in two, or a leading space added or dropped.
_EDGE_TOKENS = 3
# Text is often encoded a line or a sentence at a time, which changes the tokens at those seams.
_SEAM = re.compile(rb"[\n.!?]|\A\s+\Z")
# The right tokenizer changes almost no tokens. A wrong one usually changes more than this share.
# On very repetitive text a wrong one can stay below it, and is then missed.
_TOLERATED_SHARE = 0.025
_TOLERATED_CHANGES = 8
# The upper 16 bits of a 32-bit id are at most this, in a vocabulary of up to 524,288 tokens.
_LARGEST_UPPER_HALF = 7
_FEWEST_IDS_FOR_WIDTH = 16
_CHARACTERS_SHOWN = 60


class _SampledIds(NamedTuple):
    """Consecutive stored `ids` of one input file, and the offsets in them of documents' starts."""

    ids: Table
    document_starts: Table


class _RoundTrip(NamedTuple):
    """How many sampled tokens were `compared` with their text's encoding, and how many differed."""

    compared: int
    changed: int

    @property
    def is_suspect(self) -> bool:
        return self.changed > max(_TOLERATED_SHARE * self.compared, _TOLERATED_CHANGES)


def warn_of_foreign_ids(folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    """Warn of the input files whose ids seem to have another width, or another tokenizer.

    It checks a sample of the finished dataset in `folder`: whether every second id is close to 0,
    and whether the ids change when `tokenizer` decodes and encodes them again.
    """
    names = [file.name for file in manifest.job.inputs]
    windows_by_file = _sample_windows(folder, manifest)
    halved = [file for file, windows in windows_by_file.items() if _are_halves(windows)]
    if halved:
        warn(
            f"In {abbreviate_paths([names[file] for file in halved])}, every second id is 0 or "
            "close to it, so wider ids seem to have been read in halves. If so, import again with "
            "--dtype uint32 (or int64) and --overwrite."
        )
    trips = {
        file: _round_trip(windows, tokenizer)
        for file, windows in windows_by_file.items()
        if file not in halved
    }
    suspects = [file for file, trip in trips.items() if trip.is_suspect]
    # Many tiny files may show together what none of them shows alone.
    files = suspects or list(trips)
    total = _RoundTrip(
        compared=sum(trips[file].compared for file in files),
        changed=sum(trips[file].changed for file in files),
    )
    if total.is_suspect:
        text = tokenizer.decode(windows_by_file[files[0]][0].ids)[:_CHARACTERS_SHOWN]
        warn(
            f"The ids of {abbreviate_paths([names[file] for file in files])} do not look like "
            f"those of {tokenizer.name}: {total.changed / total.compared:.0%} of a sample change "
            f"when it is decoded and encoded again. It starts {text!r}. If that is not your text, "
            "import again with the right tokenizer and --overwrite."
        )


def _sample_windows(folder: Path, manifest: Manifest) -> dict[int, list[_SampledIds]]:
    """Return evenly spaced windows of a dataset's stored ids, by the index of their input file.

    The keys are indices into `manifest.job.inputs`. Each window has up to `_WINDOW_TOKENS` `ids`,
    and the offsets in them at which documents start.
    """
    parts_of_file = Counter(part.file for shard in manifest.shards for part in shard.parts)
    windows_per_file = max(_WINDOWS_IN_ALL // len(parts_of_file), _FEWEST_WINDOWS_OF_A_FILE)
    windows = defaultdict(list)
    for number, shard in enumerate(manifest.shards):
        ids = map_table(folder / shard_file(number, "ids"), manifest.dtype)
        documents = map_table(folder / shard_file(number, "docs"), DOCUMENT)
        bounds = np.append(documents["start"].astype(np.int64), len(ids))
        files = np.array(documents["file"])
        for part in shard.parts:
            start, end = bounds[files.searchsorted([part.file, part.file + 1])].tolist()
            count = math.ceil(windows_per_file / parts_of_file[part.file])
            step = max(math.ceil((end - start) / count), _WINDOW_TOKENS)
            for first in range(start, end, step):
                last = min(first + _WINDOW_TOKENS, end)
                inner_bounds = bounds[slice(*bounds.searchsorted([first, last]))]
                windows[part.file].append(
                    _SampledIds(np.array(ids[first:last]), inner_bounds - first)
                )
    return dict(windows)


def _are_halves(windows: list[_SampledIds]) -> bool:
    """Return True if in each of a file's windows, every second id is tiny and many others are not.

    That is how 32-bit ids look when they are read as 16-bit ones, or 64-bit ids as 32-bit ones.
    """
    pairs = [window.ids[: len(window.ids) // 2 * 2].reshape(-1, 2) for window in windows]
    is_tiny = [each <= _LARGEST_UPPER_HALF for each in pairs]
    if np.count_nonzero(~np.concatenate(is_tiny)) < _FEWEST_IDS_FOR_WIDTH:
        return False
    return all(flags.all(axis=0).any() for flags in is_tiny)


def _round_trip(windows: list[_SampledIds], tokenizer: Tokenizer) -> _RoundTrip:
    """Decode the sampled ids and encode them again, and return `(compared, changed)` token counts.

    Special tokens are not compared. Nor are the tokens near the ends of a run of text, or at the
    end of a line or a sentence, which may change even with the right tokenizer.
    """

    @cache
    def is_seam(token_id: int) -> bool:
        return bool(_SEAM.search(tokenizer.file_kind.id_to_bytes(token_id)))

    special_ids = {tokenizer.unk_id, *map(tokenizer.token_to_id, tokenizer.special_tokens)}
    runs = [run for window in windows for run in _text_runs(window, special_ids)]
    compared = 0
    changed = 0
    for run in runs:
        neighbours = pairwise(run[_EDGE_TOKENS - 1 : -_EDGE_TOKENS])
        inner = [each for before, each in neighbours if not (is_seam(before) or is_seam(each))]
        encoded_again = tokenizer.encode(tokenizer.decode(run))
        compared += len(inner)
        changed += (Counter(inner) - Counter(encoded_again)).total()
    return _RoundTrip(compared, changed)


def _text_runs(window: _SampledIds, special_ids: set[int | None]) -> Iterator[list[int]]:
    """Yield the window's ids in runs, cut at each document's start and at any of `special_ids`.

    Special tokens are left out, and so are runs of at most `2 * _EDGE_TOKENS` ids.
    """
    ids = window.ids.tolist()
    cuts = {0, len(ids), *window.document_starts.tolist()}
    for offset, token_id in enumerate(ids):
        if token_id in special_ids:
            cuts.update((offset, offset + 1))
    for start, end in pairwise(sorted(cuts)):
        if end - start > 2 * _EDGE_TOKENS:
            yield ids[start:end]
