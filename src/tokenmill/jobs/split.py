"""`tokenmill split`: cut long documents into pieces within a token limit."""

import os
import re
import shutil
from pathlib import Path

import msgspec

from tokenmill.atomic import atomic_file, write_atomically
from tokenmill.checksums import FileInfo
from tokenmill.errors import RecordError, TokenmillError
from tokenmill.jobs.split_shard import SplitShard
from tokenmill.prepare.chunk import Chunker, Span, room_for_text
from tokenmill.records import TEXT_FIELDS, RecordCounts, Rejection, utf8
from tokenmill.run.executor import ExecutorChoice, check_executor
from tokenmill.run.shards import Processed, process_shards
from tokenmill.run.workspace import Workspace, another_job, locked
from tokenmill.sources.files import InputFile, Inputs, find_files, with_versions
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import RejectionRules
from tokenmill.store.manifest import Job
from tokenmill.tokenizer import EngineChoice, Tokenizer

_LARGEST_WHOLE_TEXT = 128 * 2**20
_COMPRESSION = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_OTHER_FORMATS = (".bz2", ".xz", ".zip", ".parquet", ".pq", ".csv", ".tsv")


class SplitSummary(msgspec.Struct, kw_only=True):
    """The output has `unchanged` + `pieces` lines, the pieces being those of `divided` documents.

    `fill` is the mean share of `max_tokens` in a piece, leaving out each document's last.
    `reused` says that the output was already finished, and `resumed_shards` how many of its shards
    an earlier run had done.
    """

    output: str
    tokenizer: str
    max_tokens: int
    overlap: int
    reserve: int
    records: RecordCounts
    unchanged: int
    divided: int
    pieces: int
    tokens: int
    fill: float | None
    engine: str
    checked_share: float
    engine_fault: str | None
    reused: bool = False
    resumed_shards: int = 0


class _Finished(msgspec.Struct):
    """Kept beside the output, so that the same command again knows that it has nothing to do."""

    job: Job
    output: FileInfo
    summary: SplitSummary
    examples: list[Rejection]


def split_text(
    text: str,
    tokenizer: str | Path | Tokenizer,
    *,
    max_tokens: int = 4096,
    overlap: int = 0,
    reserve: int = 0,
    parse_special: bool = False,
) -> list[Span]:
    """The spans of the pieces that `split` would cut `text` into; none for an empty string.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")  # once, if there are many texts
    >>> [text[span.start : span.end] for span in split_text(text, tokenizer, max_tokens=512)]
    """
    loaded = Tokenizer.load(tokenizer)
    chunker = Chunker(
        loaded, max_tokens, overlap=overlap, reserve=reserve, parse_special=parse_special
    )
    try:
        utf8(text)
    except RecordError as error:
        raise TokenmillError(f"The text has {error}. Remove or replace it.") from None
    return list(chunker.split([text])[0]) if text else []


def split(
    inputs: Inputs,
    tokenizer: str | Path | Tokenizer,
    output: str | Path,
    *,
    max_tokens: int = 4096,
    overlap: int = 0,
    reserve: int = 0,
    parse_special: bool = False,
    field: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    engine: EngineChoice = "auto",
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> SplitSummary:
    """Write the input as JSON Lines, with every text over `max_tokens` cut into pieces that fit.

    >>> summary = split("corpus.jsonl", "openai-community/gpt2", "pieces.jsonl", max_tokens=1024)
    >>> summary.pieces, summary.fill
    """
    check_executor(workers, executor)
    rules = RejectionRules(strict, max_rejected)
    path = _checked_output(output)
    loaded = Tokenizer.load(tokenizer, engine)
    room_for_text(loaded, max_tokens, overlap, reserve)
    if separator is None:
        separator = loaded.default_separator
    reading = ReadOptions(
        field or TEXT_FIELDS[0], separator, encoding, None, limit, _LARGEST_WHOLE_TEXT
    )
    chunking = {
        "max_tokens": max_tokens,
        "overlap": overlap,
        "reserve": reserve,
        "parse_special": parse_special,
    }
    options = {
        **chunking,
        **{"field": field, "separator": separator, "encoding": encoding, "limit": limit},
        "engine": loaded.engine,
    }
    work = SplitShard(chunking, field, _COMPRESSION.get(path.suffix.lower(), "none"))
    note = path.with_name(f".{path.name}.tokenmill")
    listing = path.with_name(f"{path.name}.rejected")
    workspace = Workspace(path.with_name(f"{note.name}-work"))
    files = _input_files(inputs, path, listing, Workspace(path.parent).load(note.name, _Finished))
    job = Job("split", options, loaded.content_hash, with_versions(files, preview=bool(limit)))

    with locked(path.with_name(f"{note.name}.lock"), path):
        if finished := _already_finished(path, note, job, overwrite=overwrite):
            workspace.remove()
            rules.enforce(finished.summary.records, finished.examples, str(listing))
            return msgspec.structs.replace(finished.summary, output=str(output), reused=True)
        if not workspace.resumes(job, path, overwrite=overwrite):
            workspace.start(job)
        with workspace.running():
            processed = process_shards(
                work,
                loaded,
                job.inputs,
                reading,
                workspace,
                workspace.folder,
                label="Splitting",
                parse_special=parse_special,
                strict=strict,
                workers=workers,
                executor=executor,
            )
            summary = _summarise(processed, job, str(output), loaded.name)
            listing.unlink(missing_ok=True)
            if summary.records.rejected:
                with atomic_file(listing) as rejected:
                    processed.write_rejections(rejected.write)
            rules.enforce(summary.records, processed.examples(), str(listing))
            whole = _join_parts(processed)
            finished = _Finished(job, FileInfo.of(whole), summary, processed.examples())
            write_atomically(note, msgspec.json.encode(finished))
            whole.replace(path)
    return msgspec.structs.replace(summary, resumed_shards=processed.resumed)


def _checked_output(output: str | Path) -> Path:
    path = Path(output)
    if re.match(r"\w{2,}:/", str(output)):
        raise TokenmillError(f"{output} is a URL. Give -o a local file, and upload it afterwards.")
    if not path.name or (path.exists() and not path.is_file()):
        raise TokenmillError(f"{path} is not a regular file. Give -o one, such as pieces.jsonl.")
    if any(suffix in _OTHER_FORMATS for suffix in map(str.lower, path.suffixes[-2:])):
        raise TokenmillError(
            f"split writes JSON Lines, which {path.name} would misname. "
            "End the name in .jsonl, .jsonl.gz or .jsonl.zst."
        )
    return path


def _input_files(
    inputs: Inputs, output: Path, listing: Path, earlier: _Finished | None
) -> list[InputFile]:
    """A folder or glob may take in what this very input gave before, but nothing else we write."""
    files = find_files(inputs)
    written = {os.path.realpath(path) for path in (output, listing)}
    others = [file for file in files if file.location not in written]
    if len(others) < len(files):
        typed = [inputs] if isinstance(inputs, str | Path) else inputs
        named = not written.isdisjoint(map(os.path.realpath, typed))
        read_before = [file.location for file in earlier.job.inputs] if earlier else None
        if named or read_before != [file.location for file in others]:
            clash = next(file.name for file in files if file.location in written)
            raise TokenmillError(f"{clash} is both input and output. Choose another output.")
    return others


def _already_finished(output: Path, note: Path, job: Job, *, overwrite: bool) -> _Finished | None:
    if not output.exists():
        return None
    earlier = Workspace(note.parent).load(note.name, _Finished)
    if earlier is None or earlier.output.damage(output):
        if overwrite:
            return None
        state = "has changed since split wrote it" if earlier else "exists"
        raise TokenmillError(f"{output} {state}. Choose another output, or pass --overwrite.")
    if (differences := job.differences(earlier.job)) and not overwrite:
        raise another_job(output, differences)
    return None if differences else earlier


def _join_parts(processed: Processed) -> Path:
    folder = processed.workspace.folder
    with (folder / "whole").open("wb") as whole:
        for receipt in processed.receipts:
            [name] = receipt.output.files
            with (folder / name).open("rb") as part:
                shutil.copyfileobj(part, whole, 2**20)
    return folder / "whole"


def _summarise(processed: Processed, job: Job, output: str, tokenizer: str) -> SplitSummary:
    counters, engine, max_tokens = (
        processed.counters(),
        processed.engine(),
        job.options["max_tokens"],
    )
    divided, pieces = counters.get("divided", 0), counters.get("pieces", 0)
    return SplitSummary(
        output=output,
        tokenizer=tokenizer,
        max_tokens=max_tokens,
        overlap=job.options["overlap"],
        reserve=job.options["reserve"],
        records=processed.counts(),
        unchanged=counters.get("unchanged", 0),
        divided=divided,
        pieces=pieces,
        tokens=counters.get("tokens", 0),
        fill=counters["tokens_before_last"] / (pieces - divided) / max_tokens if pieces else None,
        engine=engine.name,
        checked_share=engine.checked_share,
        engine_fault=engine.fault,
    )
