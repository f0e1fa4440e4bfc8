"""Tokenize a build's input again in a temporary folder, for `verify --retokenize`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from tokenmill.build.shard_task import ShardWork
from tokenmill.build.sharded_runner import Checkpointing, ShardedRunner
from tokenmill.core.errors import TokenmillError
from tokenmill.dataset.manifest import Origin
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import shard_file
from tokenmill.runner.executor import Workers
from tokenmill.runner.output import Output
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.plan import Shard
from tokenmill.tokenizer import Tokenizer

Value = TypeVar("Value")


@contextmanager
def tokenized_again(
    origin: Origin,
    files: list[InputFile],
    work: ShardWork[Value],
    value_type: type[Value],
    *,
    tokenizer: Tokenizer,
    workers: Workers,
    shards: list[Shard] | None = None,
) -> Iterator[tuple[ShardedRunner[Value], Output]]:
    """Run `work` on a build's input, and yield the finished runner and its temporary output.

    The output's folder is deleted when the block ends.

    Args:
        origin: The build, whose options for reading are used again.
        files: Its input files, as they were found now.
        work: What to do with each shard.
        value_type: The type of what `work` returns for a shard.
        tokenizer: The tokenizer that `work` is started with.
        workers: Where the shards are processed.
        shards: The ranges of the input to process. By default, all of it is divided anew.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        Output(scratch, overwrite=False).open() as output,
    ):
        runner = ShardedRunner(
            work,
            value_type,
            files,
            origin.reading.as_options(),
            Checkpointing(output, origin.job),
            shards=shards,
        )
        runner.run(tokenizer, workers, "Tokenizing again", strict=False)
        yield runner, output


def wrong_ids_error(dataset: Dataset, number: int, place: str) -> TokenmillError:
    """Return the error for shard `number`, whose ids are not those of the reference engine.

    `place` is " for FILE, line N", or "" if the first difference is not known.
    """
    return TokenmillError(
        f"{dataset.folder / shard_file(number, 'ids')} does not have the reference's ids{place}. "
        "Build the dataset again with --engine reference --overwrite."
    )
