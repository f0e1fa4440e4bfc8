"""Divide the input into shards. The plan depends on the input alone, never on the workers.

A shard is several whole small files, or one part of a large file. So that a rebuild can reuse
shards, a change to one file must leave those of the others as they were:

1. Each file draws a number from 0 to 1, by a hash of its content.
2. A small file ends its shard if that number is below its share of a shard. No file's neighbours
   have a say, so the cuts stay where they are when one comes or goes.
3. Shards grow with the corpus. A large file's parts double in size, and its number decides when.
   A corpus that grows by a tenth thus has about a tenth of its files divided anew, and never all.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

from tokenmill.core.permutation import derive_key
from tokenmill.sources.formats import open_input
from tokenmill.sources.formats.format import Part
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions

SMALLEST_SHARD = 4 * 2**20
LARGEST_SHARD = 256 * 2**20
_SHARDS_AIMED_AT = 256
_SHARDS_OF_A_SMALL_CORPUS = 64
_MOST_OVERSHOOT = 4
_USUAL_COMPRESSION = 4
_BEST_COMPRESSION = 16
_COST_OF_A_FILE = 4096
_SHARE_WORTH_FEEDING = 1 / 3

Shard = list[Part]


def plan_shards(files: list[InputFile], options: ReadOptions, *, fed: bool = False) -> list[Shard]:
    """With `fed`, a `Feed` will serve the parts, so a compressed file may be divided too."""
    if options.limit:
        return [[Part(index, file.size) for index, file in enumerate(files)]]
    total = sum(file.size for file in files)
    shard_bytes = max(min(total // _SHARDS_AIMED_AT, LARGEST_SHARD), SMALLEST_SHARD)
    total_cost = sum(map(_cost, files))
    aim = min(total_cost / _SHARDS_OF_A_SMALL_CORPUS, shard_bytes)
    shards: list[Shard] = []
    room = 0.0
    for index, file in enumerate(files):
        draw, cost = derive_key(file.version or file.location, file.size) / 2**64, _cost(file)
        if cost >= aim:
            step = SMALLEST_SHARD << int(math.log2(shard_bytes / SMALLEST_SHARD) + draw)
            # Many archives are unpacked sooner by a worker each than by one reader.
            unpacks = fed and cost > _SHARE_WORTH_FEEDING * total_cost
            shards += [[part] for part in _parts(index, file, options, step, unpacks)]
            room = 0
            continue
        if room <= 0:
            shards.append([])
            room = _MOST_OVERSHOOT * aim
        shards[-1].append(Part(index, file.size))
        room = 0 if draw < cost / aim else room - cost
    return shards


def lines_before(shards: list[Shard], lines: Iterable[int]) -> list[int]:
    """For each shard, the lines of its file that earlier ones cover. `lines` are each one's own."""
    before = [0]
    for shard, earlier in zip(shards[1:], lines, strict=False):
        before.append(before[-1] + earlier if shard[0].start else 0)
    return before


def cost_of(shard: Shard, files: list[InputFile]) -> int:
    """About as many bytes of text as take the same time."""
    return sum(_cost(files[p.file]) * p.size // max(files[p.file].size, 1) for p in shard)


def workers_worth_starting(cost: int) -> int:
    """A process takes as long to start as the smallest part of a large file takes to encode."""
    return max(math.ceil(cost / SMALLEST_SHARD), 1)


def _cost(file: InputFile) -> int:
    return _COST_OF_A_FILE + file.size * (_USUAL_COMPRESSION if file.is_named_compressed else 1)


def _parts(
    index: int, file: InputFile, options: ReadOptions, step: int, unpacks: bool
) -> list[Part]:
    starts = [(0, False)]
    if file.size > step and not file.is_named_compressed:
        with open_input(file, options.encoding) as (format, stream):
            if stream.plain:
                starts = list(format.starts(stream, step, options))
    elif unpacks and file.is_named_compressed:
        starts = [(start, False) for start in range(0, _unpacked_size(file, options), step)]
    sizes = [file.size * n // len(starts) for n in range(len(starts) + 1)]
    ends = [start for start, _ in starts[1:]] + [None]
    return [
        Part(index, last - first, start, end, inside)
        for (start, inside), end, (first, last) in zip(starts, ends, pairwise(sizes), strict=True)
    ]


def _unpacked_size(file: InputFile, options: ReadOptions) -> int:
    """A guess from how its start unpacks, or 1 if it is not to be divided.

    A guess that is too high leaves empty parts, and one that is too low a large last part.
    """
    with open_input(file, options.encoding) as (format, stream):
        wanted = 2 * SMALLEST_SHARD
        if not format.is_lines(stream) or len(stream.reader.read(wanted)) < wanted:
            return 1
        return file.size * min(math.ceil(wanted / stream.stored_position()), _BEST_COMPRESSION)
