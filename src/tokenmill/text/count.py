"""`tokenmill count`: how many tokens the input would give, and how they would fit in rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from tokenmill.build.encoder import EncoderOptions
from tokenmill.build.field_tally import PlacedTally, report_fields
from tokenmill.build.options import LONGEST_ROW
from tokenmill.build.sharded_runner import ShardedRunner
from tokenmill.chat.advice import rejection_advice, warn_of_fields
from tokenmill.chat.building import check_chat_options, warn_of_chats
from tokenmill.chat.counters import ChatCounters
from tokenmill.chat.encoder import ChatOptions
from tokenmill.chat.resolve import chat_eos, field_names, template_sources, template_variables
from tokenmill.chat.samples import TrainOn
from tokenmill.core.counters import Counters
from tokenmill.core.errors import TokenmillError, whole_number
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, Separator, Template, Where, flag_of
from tokenmill.dataset.field_report import FieldReport
from tokenmill.runner.executor import ExecutorChoice, Workers
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.find import Inputs, find_sources
from tokenmill.sources.formats.stored import is_plain_text
from tokenmill.sources.guesses import Guess
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import RejectionRules
from tokenmill.sources.spool import Spool
from tokenmill.text.count_estimate import SourceEstimate, add_up
from tokenmill.text.count_shard import CountedShard, CountShard
from tokenmill.text.count_summary import Counted, LongestDocument
from tokenmill.text.encoder import TextOptions
from tokenmill.text.fields import TextExtractor
from tokenmill.text.resolve import choose_eos, field_paths, load_for_text, reading_for_text
from tokenmill.text.warnings import warn_of_texts
from tokenmill.tokenizer import EngineChoice, Tokenizer
from tokenmill.tokenizer.core import TokenizerSource

# A sample with fewer records than this is drawn again, larger.
_SMALLEST_SAMPLE = 100


@with_shared_help
def count(
    inputs: Inputs,
    tokenizer: TokenizerSource,
    *,
    chat: bool = False,
    sample: Annotated[float | None, Flag("SHARE")] = None,
    seed: int = 0,
    field: Annotated[str | Sequence[str] | None, Flag("PATH")] = None,
    text: Template = None,
    where: Where = None,
    separator: Separator = None,
    bos: Annotated[str | None, Flag("TOKEN|none")] = None,
    eos: Annotated[str | None, Flag("TOKEN")] = None,
    parse_special: bool = False,
    template: Annotated[str | Path | None, Flag("FILE")] = None,
    template_var: Annotated[Mapping[str, Any] | None, Flag("KEY=VALUE")] = None,
    train_on: TrainOn = "assistant",
    per_turn: bool = False,
    rename: Annotated[Mapping[str, str] | None, Flag("YOURS=OURS")] = None,
    ignore_field: Annotated[Sequence[str] | None, Flag("NAME")] = None,
    system: Template = None,
    user: Template = None,
    assistant: Template = None,
    chosen: bool = False,
    skip_media: bool = False,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    engine: EngineChoice = "auto",
    workers: int | None = None,
    executor: ExecutorChoice = "local",
) -> Counted:
    """Count the tokens that `pretrain` or `sft` would store, without writing a dataset.

    >>> counted = count(["web/", "code/"], "Qwen/Qwen3-8B", sample=0.01)
    >>> counted.tokens, counted.tokens_error, counted.sources[0].percentiles[99]

    Args:
        inputs: Files, folders, globs, URLs, or - for standard input. The summary has a count for
            each input, and the total.
        chat: Read the input as chats, as `sft` does, and also count the tokens that have loss. The
            options for chats, such as --train-on, require it.
        sample: Estimate the counts from this share of the records, such as 0.01.
        seed: The seed that chooses the sample.
        field: The field that contains the text. It may be a dotted path. The texts of several
            fields are joined by an empty line. Default: text or content.
    """
    if sample is not None and not 0 < sample <= 1:
        raise TokenmillError(
            f"--sample is a share above 0 and up to 1, such as 0.01, not {sample}."
        )
    rules = RejectionRules(strict=strict, max_rejected=max_rejected)
    pool = Workers(count=workers, executor=executor)
    options: EncoderOptions[Any]
    if chat:
        _refuse_options(
            "plain text. Leave out --chat", field=field, text=text, separator=separator, bos=bos
        )
        reading = ReadOptions(encoding=encoding, limit=limit, where=where)
        loaded = Tokenizer.load(tokenizer, engine)
        options = ChatOptions(
            template=template_sources(template, loaded),
            template_given=template is not None,
            template_var=template_variables(template_var),
            eos=chat_eos(loaded, eos),
            rename=dict(rename or {}),
            ignore_field=field_names(ignore_field),
            system=system,
            user=user,
            assistant=assistant,
            chosen=chosen,
            skip_media=skip_media,
            train_on=train_on,
            per_turn=per_turn,
            parse_special=parse_special,
            seq_len=LONGEST_ROW,
        )
        check_chat_options(options, loaded)
    else:
        _refuse_options(
            "conversations. Add --chat",
            template=template,
            template_var=template_var,
            per_turn=per_turn,
            rename=rename,
            ignore_field=ignore_field,
            system=system,
            user=user,
            assistant=assistant,
            chosen=chosen,
            skip_media=skip_media,
            train_on=train_on != "assistant",
        )
        loaded = load_for_text(tokenizer, engine, bos)
        options = TextOptions(
            field=field_paths(field),
            text=text,
            group_by=None,
            eos=choose_eos(loaded, eos),
            parse_special=parse_special,
        )
        reading = reading_for_text(
            loaded,
            TextExtractor(field, text),
            other_fields=(),
            separator=separator,
            encoding=encoding,
            limit=limit,
            where=where,
        )

    work = CountShard(options, share=sample or 1, seed=whole_number("seed", seed))
    guesses: set[Guess] = set()
    with Spool(None, reading) as spool:
        found = find_sources(inputs, None, spool, guesses=guesses)
        sources = _count_sources(found, work, loaded, reading, pool, strict=strict)
    for source in sources:
        guesses |= source.runner.guesses()
    return _summarise(sources, options, loaded, rules, guesses)


def _refuse_options(purpose: str, **options: object) -> None:
    """Raise `TokenmillError` if one of `options` is set, saying that it is for `purpose`."""
    for name, value in options.items():
        if value:
            raise TokenmillError(f"{flag_of(name)} is for {purpose}.")


class _CountedSource(NamedTuple):
    """One of the inputs, with its files and the runner that has finished counting them."""

    name: str
    files: list[InputFile]
    runner: ShardedRunner[CountedShard]


def _count_sources(
    sources: list[tuple[str, list[InputFile]]],
    work: CountShard,
    tokenizer: Tokenizer,
    reading: ReadOptions,
    workers: Workers,
    *,
    strict: bool,
) -> list[_CountedSource]:
    """Count each `(name, files)` of `sources` in turn, and return each with its finished runner.

    The limit in `reading` applies to all of them together, and the sources after it is reached are
    left out of the result. With `strict`, the first faulty record raises `TokenmillError`.
    """
    counted = []
    for name, files in sources:
        runner = _count_files(files, work, tokenizer, reading, workers, strict=strict)
        counted.append(_CountedSource(name, files, runner))
        if reading.limit is not None:
            records_left = reading.limit - runner.counts.read
            if records_left <= 0:
                break
            reading = msgspec.structs.replace(reading, limit=records_left)
    return counted


def _count_files(
    files: list[InputFile],
    work: CountShard,
    tokenizer: Tokenizer,
    reading: ReadOptions,
    workers: Workers,
    *,
    strict: bool,
) -> ShardedRunner[CountedShard]:
    """Run `work` on one source's `files`, and return the finished runner.

    If the sample comes out too small to estimate from, it runs again with a larger share. With
    `strict`, the first faulty record raises `TokenmillError`.
    """
    while True:
        runner = ShardedRunner(work, CountedShard, files, reading, checkpointing=None)
        runner.run(tokenizer, workers, "Counting", strict=strict)
        sums = [shard.value.sums for shard in runner.finished]
        if work.share == 1 or sum(each.sampled for each in sums) >= _SMALLEST_SAMPLE:
            return runner
        readable = sum(each.readable for each in sums)
        larger_share = max(2 * _SMALLEST_SAMPLE / max(readable, 1), 2 * work.share)
        work = msgspec.structs.replace(work, share=min(larger_share, 1))
        if runner.engine.fault:
            tokenizer = Tokenizer.load(tokenizer, "reference")


def _summarise(
    sources: list[_CountedSource],
    options: EncoderOptions[Any],
    tokenizer: Tokenizer,
    rules: RejectionRules,
    guesses: set[Guess],
) -> Counted:
    """Add up the counted sources, and give the warnings that a build would.

    `guesses` are only copied into the result, so they must already include those of the sources'
    runners. Raises `TokenmillError` if `rules` do not tolerate the rejected records.
    """
    estimates = [
        SourceEstimate(
            source.name,
            sum(file.size for file in source.files),
            [shard.value for shard in source.runner.finished],
        )
        for source in sources
    ]
    total, lengths = add_up("total", estimates)
    counters = type(options.new_counters()).total(
        shard.value.counters for source in sources for shard in source.runner.finished
    )
    examples = [example for source in sources for example in source.runner.example_rejections()]
    rules.enforce(total.records, examples, advice=_advice(total.records, counters, tokenizer))

    fields = _report_fields(sources)
    is_chat = isinstance(options, ChatOptions)
    if isinstance(options, ChatOptions):
        warn_of_chats(total.records, counters, tokenizer, options)
        warn_of_fields(fields, options.rename)
    elif isinstance(options, TextOptions):
        files = (file.as_job_input() for source in sources for file in source.files)
        has_plain_text = any(is_plain_text(file, guesses) for file in files)
        warn_of_texts(counters.shown(), options.eos, has_plain_text=has_plain_text)

    source_counts = [add_up(estimate.name, [estimate])[0] for estimate in estimates]
    for source_count, source in zip(source_counts, sources, strict=True):
        source_count.longest = _longest_document(source)
    candidates = (each.longest for each in source_counts if each.longest)
    total.longest = max(candidates, key=lambda each: each.tokens, default=None)
    return Counted(
        **msgspec.structs.asdict(total),
        tokenizer=tokenizer.name,
        chat=is_chat,
        sources=source_counts,
        rows=lengths.row_fits(cut=not is_chat),
        fields=fields,
        guesses=sorted(guesses),
    )


def _longest_document(source: _CountedSource) -> LongestDocument | None:
    """Return the longest of the source's documents that were encoded, or None if none was."""
    candidates = [
        LongestDocument(
            longest.tokens, source.files[longest.file].name, shard.lines_before + longest.line
        )
        for shard in source.runner.finished
        if (longest := shard.value.longest)
    ]
    return max(candidates, key=lambda each: each.tokens, default=None)


def _report_fields(sources: list[_CountedSource]) -> FieldReport:
    """Return the report on the used and unread fields of all the sources together."""
    tallies = []
    file_names: list[str] = []
    for source in sources:
        for shard in source.runner.finished:
            first_file = len(file_names) + shard.parts[0].file
            tallies.append(PlacedTally(shard.value.fields, first_file, shard.lines_before))
        file_names += [file.name for file in source.files]
    return report_fields(tallies, file_names)


def _advice(counts: RecordCounts, counters: Counters, tokenizer: Tokenizer) -> str:
    """Return the fix to suggest for the rejected records, or "" to use the general one."""
    if isinstance(counters, ChatCounters):
        advice = rejection_advice(counts, counters, tokenizer)
        return advice.replace("use `tokenmill pretrain`", "leave out --chat")
    if "no text field" in counts.reasons:
        return "Name the text's field with --field. For chats, add --chat."
    return ""
