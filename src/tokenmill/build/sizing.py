"""Fit the tokenizer engine and the numbers of processes and threads to the size of a job."""

from functools import partial

import msgspec

from tokenmill.core.cpus import usable_cpus
from tokenmill.runner.executor import Workers
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.plan import Shard, cost_of, workers_worth_starting
from tokenmill.tokenizer import Tokenizer

# The reference encodes about a sixteenth of a tokenizer's own size while a fast engine loads it.
TINY_SHARE = 1 / 16
_LONG_SHARD = 32 * 2**20
# With `--limit`, records are assumed to have at most this many bytes on average.
_LARGE_RECORD = 2**14
# With fewer documents each, threads spend more time passing the GIL around than they save.
_FEWEST_DOCUMENTS_PER_THREAD = 2**18
# Each thread holds tens of megabytes, and more would mostly wait for the index to be written.
_MOST_THREADS = 8


def engine_for(
    tokenizer: Tokenizer, shards: list[Shard], files: list[InputFile], limit: int | None
) -> Tokenizer:
    """Return a copy of `tokenizer` that uses the fastest engine for the size of these shards.

    An engine is the implementation that encodes the text. Pass all of the job's shards, so that a
    resumed run has the same engine as a fresh one. `limit` is the most records that will be read,
    if there is a limit.
    """
    costs = [cost_of(shard, files) for shard in shards]
    if limit:
        costs = [min(sum(costs), limit * _LARGE_RECORD)]
    tokenizer_bytes = sum(map(len, tokenizer.files.values()))
    if sum(costs) < TINY_SHARE * tokenizer_bytes:
        return tokenizer.for_workload("tiny")
    if max(costs) > max(sum(costs) / 2, _LONG_SHARD):
        return tokenizer.for_workload("undivided")
    return tokenizer.for_workload("divided")


def workers_for(
    workers: Workers,
    shards: list[Shard],
    files: list[InputFile],
    tokenizer: Tokenizer,
    parse_special: bool,
) -> Workers:
    """Return a copy of `workers`, with no more processes than the size of `shards` justifies.

    The result also loads the tokenizer's engine before forking, so that the workers share it. It
    does so by calling `tokenizer.encode` with `parse_special`, so pass the value that the workers
    will use.
    """
    cost = sum(cost_of(shard, files) for shard in shards)
    return msgspec.structs.replace(
        workers,
        most_processes=workers_worth_starting(cost),
        preload=partial(tokenizer.encode, "", parse_special=parse_special),
    )


def threads_for(documents: int, cores: int | None = None) -> int:
    """Return how many threads the driver should use to scan, shuffle or pack this many documents.

    `cores` is the value of `--workers`, and None means all that this process may use.
    """
    worth_starting = max(documents // _FEWEST_DOCUMENTS_PER_THREAD, 1)
    return min(worth_starting, cores or usable_cpus(), _MOST_THREADS)
