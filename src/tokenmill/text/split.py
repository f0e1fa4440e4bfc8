"""`tokenmill split`: cut long documents into pieces within a token limit."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tokenmill.build.sharded_runner import (
    Checkpointing,
    ShardedRunner,
    enforce_rules,
    tokenizing_job,
)
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.hashing import checked_file
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import OutputFile, Separator, Where
from tokenmill.core.progress import log, printable, warn
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.runner.file_output import FileOutput
from tokenmill.runner.job import Job
from tokenmill.runner.ledger import Ledger
from tokenmill.sources.accounting import RecordCounts, read_rejections
from tokenmill.sources.find import Inputs, find_files
from tokenmill.sources.guesses import Guess, guesses_of_rerun
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.records import TEXT_FIELDS, utf8
from tokenmill.sources.rules import RejectionRules
from tokenmill.sources.spool import Spool
from tokenmill.sources.versions import with_versions
from tokenmill.text.chunk import Span, Splitter, room_for_text
from tokenmill.text.split_shard import SplitShard, SplitShardResult
from tokenmill.text.split_summary import SplitSummary, summarise_split
from tokenmill.tokenizer import EngineChoice, Tokenizer
from tokenmill.tokenizer.core import TokenizerSource, local_paths
from tokenmill.tokenizer.files.configs import parse_json_file
from tokenmill.tokenizer.files.names import EMBEDDING_CONFIG_FILE
from tokenmill.tokenizer.transformers_check import warn_if_transformers_differs

# In bytes. A larger plain text is read in sections, each of which is cut on its own.
_LARGEST_WHOLE_TEXT = 128 * 2**20
_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_OTHER_FORMATS = (".bz2", ".xz", ".zip", ".parquet", ".pq", ".arrow", ".feather", ".csv", ".tsv")


@with_shared_help
def split_text(
    text: str,
    tokenizer: str | Path | Tokenizer,
    *,
    max_tokens: int = 4096,
    overlap: int = 0,
    reserve: int = 0,
    parse_special: bool = False,
) -> list[Span]:
    """Return the spans of the pieces that `split` would cut a text into. An empty text has none.

    Each span has a piece's `start` and `end` as character offsets, and its number of `tokens`.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")  # once, if there are many texts
    >>> [text[span.start : span.end] for span in split_text(text, tokenizer, max_tokens=512)]

    Args:
        text: The text to cut.
    """
    loaded = Tokenizer.load(tokenizer)
    splitter = Splitter(
        loaded, max_tokens, overlap=overlap, reserve=reserve, parse_special=parse_special
    )
    try:
        utf8(text)
    except RecordError as error:
        raise TokenmillError(f"The text has {error}. Remove or replace it.") from None
    if not text:
        return []
    [spans] = splitter.split([text])
    return spans


@with_shared_help
def split(
    inputs: Inputs,
    tokenizer: TokenizerSource,
    output: OutputFile,
    *,
    max_tokens: int = 4096,
    overlap: int = 0,
    reserve: int = 0,
    parse_special: bool = False,
    field: str | None = None,
    file_field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    engine: EngineChoice = "auto",
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> SplitSummary:
    """Cut long documents to a token limit, and write JSON Lines.

    >>> summary = split("corpus.jsonl", "openai-community/gpt2", "pieces.jsonl", max_tokens=1024)
    >>> summary.pieces, summary.fill

    Args:
        output: The file to write, or - for standard output. It is compressed if its name ends in
            .gz or .zst.
        field: The field that contains the text. Default: text or content.
        file_field: Add a field with this name to each output record. Its value is the path of the
            input file.
    """
    rules = RejectionRules(strict=strict, max_rejected=max_rejected)
    pool = Workers(count=workers, executor=executor)
    to_standard_output = output == "-"
    with ExitStack() as stack:
        target = output
        if to_standard_output:
            target = stack.enter_context(Spool()).new_path() / "pieces.jsonl"
        file_output = FileOutput(target, overwrite=overwrite)
        work = SplitShard(
            max_tokens=max_tokens,
            overlap=overlap,
            reserve=reserve,
            parse_special=parse_special,
            field=field,
            compression=_compression_of(Path(target)),
            file_field=file_field,
        )
        loaded = Tokenizer.load(tokenizer, engine)
        warn_if_transformers_differs(loaded)
        room_for_text(loaded, max_tokens, overlap, reserve)  # fails early if there is none
        _warn_if_model_takes_less(loaded, max_tokens)
        reading = ReadOptions(
            text_field=field or TEXT_FIELDS[0],
            separator=loaded.default_separator if separator is None else separator,
            encoding=encoding,
            limit=limit,
            huge_document=_LARGEST_WHOLE_TEXT,
            where=where,
        )

        spool = stack.enter_context(Spool(file_output.spool_folder(), reading))
        guesses: set[Guess] = set()
        found = _input_files(inputs, file_output, spool, guesses)
        files = with_versions(found, preview=bool(limit))
        job = _split_job(work, loaded, files, reading)
        locations = [file.location for file in files]
        stack.enter_context(file_output.open(job, [*locations, *local_paths(tokenizer)]))
        if file_output.finished:
            summary = _finished_summary(file_output, file_output.finished, rules)
            summary.guesses = guesses_of_rerun(summary.guesses, guesses)
            return msgspec.structs.replace(summary, output=str(output))

        checkpointing = Checkpointing(file_output, job)
        runner = ShardedRunner(work, SplitShardResult, files, reading, checkpointing)
        runner.run(loaded, pool, "Splitting", strict=strict)
        rejected_name = _rejected_name(file_output)
        with checked_file(file_output.staged, rejected_name, {}) as rejected_file:
            runner.write_rejections(rejected_file, rejected_name)
        summary = summarise_split(runner, work, str(output), loaded.name, guesses)
        if to_standard_output:
            _print_lines(runner, rules, file_output.staged / rejected_name)
        else:
            _publish(runner, rules, file_output, summary)
    return msgspec.structs.replace(summary, resumed_shards=runner.tasks.reused)


def _split_job(
    work: SplitShard, tokenizer: Tokenizer, files: list[InputFile], reading: ReadOptions
) -> Job:
    """Return the identity of a `split` job. With `--file-field`, it has the files' names."""
    job = tokenizing_job("split", tokenizer, files, reading, work)
    if work.file_field:
        job.inputs = [
            msgspec.structs.replace(each, read_as=f"{each.read_as} named {each.name}")
            for each in job.inputs
        ]
    return job


def _rejected_name(output: FileOutput) -> str:
    """Return the name of the list of rejected records, which lies beside the output."""
    return f"{output.path.name}.rejected"


def _advice(counts: RecordCounts) -> str:
    """Return the fix to suggest for the rejected records, or "" to use the general one."""
    if counts.commonest_reason() in ("no text field", "text is not a string"):
        return (
            "Name the text's field with --field. split needs the text in a field of its own, at "
            "the top of each record, and takes no dotted path."
        )
    return ""


def _finished_summary(output: FileOutput, ledger: Ledger, rules: RejectionRules) -> SplitSummary:
    """Return the summary that `ledger` stores for a finished output, marked as `reused`.

    Raises `TokenmillError` if `rules` do not tolerate the records that were rejected then.
    """
    summary = msgspec.convert(ledger.result, SplitSummary)
    rejected_file = output.final_path(_rejected_name(output))
    rules.enforce(
        summary.records, read_rejections(rejected_file), rejected_file, _advice(summary.records)
    )
    return msgspec.structs.replace(summary, reused=True)


def _publish(
    runner: ShardedRunner[SplitShardResult],
    rules: RejectionRules,
    output: FileOutput,
    summary: SplitSummary,
) -> None:
    """Join the lines of the finished `runner`'s shards into the output file, and publish it.

    `summary` is stored for a rerun. The list of rejections must already be staged, and is dropped
    if it is empty. Raises `TokenmillError` if `rules` do not tolerate the rejected records.
    """
    rejected_name = _rejected_name(output)
    enforce_rules(rules, runner.counts, output, rejected_name, _advice(runner.counts))
    if runner.counts.kept == runner.counts.read:
        (output.staged / rejected_name).unlink()
    receipts = runner.receipts()
    runner.tasks.join(receipts, "lines", output.path.name)
    output.publish(summary, receipts)


def _print_lines(
    runner: ShardedRunner[SplitShardResult], rules: RejectionRules, rejected_file: Path
) -> None:
    """Write the lines of the finished `runner`'s shards to standard output.

    The runner's rejections must already be in `rejected_file`, which is only read. Each is logged
    first. If `rules` do not tolerate them, this raises `TokenmillError` and writes no line, since a
    pipe's reader may not see the failure.
    """
    for rejection in read_rejections(rejected_file):
        log.info("%s", printable(str(rejection)))
    rules.enforce(runner.counts, read_rejections(rejected_file), advice=_advice(runner.counts))
    sys.stdout.flush()
    for receipt in runner.receipts():
        sys.stdout.buffer.writelines(runner.tasks.read(receipt.files["lines"]))
    sys.stdout.buffer.flush()


def _compression_of(output: Path) -> str:
    """Return "gzip", "zstd" or "none", by the suffix of the output's name.

    Raises `TokenmillError` if the name suggests a format that `split` cannot write, such as
    `.parquet`, `.csv` or `.xz`.
    """
    if any(suffix.lower() in _OTHER_FORMATS for suffix in output.suffixes[-2:]):
        raise TokenmillError(
            f"split writes JSON Lines, which {output.name} would misname. "
            "End the name in .jsonl, .jsonl.gz or .jsonl.zst."
        )
    return _COMPRESSION_BY_SUFFIX.get(output.suffix.lower(), "none")


def _warn_if_model_takes_less(tokenizer: Tokenizer, max_tokens: int) -> None:
    """Warn if the tokenizer's folder gives its model a limit below `max_tokens`."""
    files = tokenizer.origin.found.files if tokenizer.origin else {}
    # sentence-transformers truncates at a limit of its own, often below the tokenizer's.
    embedding_limit = parse_json_file(files, EMBEDDING_CONFIG_FILE).get("max_seq_length")
    limit = embedding_limit or tokenizer.config.get("model_max_length")
    if type(limit) is int and limit < max_tokens:
        warn(
            f"{tokenizer.name} says that its model takes {limit:,} tokens, and pieces may have "
            f"{max_tokens:,}. If they are for that model, pass --max-tokens {limit}, or less."
        )


def _input_files(
    inputs: Inputs, output: FileOutput, spool: Spool, guesses: set[Guess]
) -> list[InputFile]:
    """Find the input files, leaving out an earlier `output` that a folder or a glob takes in.

    That output is left out only if it was made from some of the same files, and is not named
    itself. Input that can be read only once is copied to `spool`. What is guessed on the way is
    added to `guesses`, except about the earlier output's own files. This also sets
    `output.earlier`.
    """
    files = find_files(inputs, output.work, spool, guesses=guesses)
    output.read_earlier(None)
    if not (output.earlier and output.earlier.job):
        return files
    arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
    named = {
        os.path.realpath(each)
        for each in arguments
        if isinstance(each, str | Path) and os.path.exists(each)
    }
    written = {os.path.realpath(output.root / name) for name in output.earlier.files} - named
    guesses -= {guess for guess in guesses if os.path.realpath(guess.file) in written}
    other_files = [file for file in files if file.location not in written]
    read_before = {file.location for file in output.earlier.job.inputs}
    if any(file.location in read_before for file in other_files):
        return other_files
    return files
