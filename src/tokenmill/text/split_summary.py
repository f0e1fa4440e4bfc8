"""What `split` returns, and how it is printed."""

from collections import Counter

import msgspec

from tokenmill.build.sharded_runner import ShardedRunner
from tokenmill.core.table import reused_suffix
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.text.split_shard import SplitCounters, SplitShard, SplitShardResult
from tokenmill.tokenizer.fast.report import engine_lines


class SplitSummary(msgspec.Struct, kw_only=True):
    """What `split` wrote: `unchanged` lines, and the `pieces` of the `divided` documents.

    `fill` is the mean share of `max_tokens` in a piece, leaving out each document's last.
    `reused` says that the output was already finished, and `resumed_shards` how many of its shards
    an earlier run had done. `fields` counts the documents by the field that held their text.
    `guesses` has what reading had to guess about the input.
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
    fields: dict[str, int] = {}
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the summary as the command prints it."""
        overlap = f", overlapping by up to {self.overlap:,}" if self.overlap else ""
        reserve = f", {self.reserve:,} of them reserved" if self.reserve else ""
        fill = (
            f" ({self.fill:.1%} full on average, excluding each document's last piece)"
            if self.fill
            else ""
        )
        lines = [
            f"Output     {self.output}{reused_suffix(self.reused)}",
            f"Limit      {self.max_tokens:,} tokens{reserve}{overlap}",
            f"Tokenizer  {self.tokenizer}",
            *engine_lines(self.engine, self.checked_share, self.engine_fault),
            f"Records    {self.records.describe()}",
            f"Fields     {', '.join(map(repr, self.fields))}",
            *guess_lines(self.guesses),
            f"Unchanged  {self.unchanged:,}",
            f"Divided    {self.divided:,} into {self.pieces:,} pieces{fill}",
            f"Written    {self.unchanged + self.pieces:,} lines, {self.tokens:,} tokens",
        ]
        return "\n".join(lines)


def summarise_split(
    runner: ShardedRunner[SplitShardResult],
    work: SplitShard,
    output: str,
    tokenizer: str,
    guesses: set[Guess],
) -> SplitSummary:
    """Return the summary of a `runner` that has finished `work`, whose limits it reports.

    `output` and `tokenizer` are the names to show. `guesses` are those made in finding the input
    files. The summary has those and the runner's own, and the set is not changed.
    """
    counters = SplitCounters.total(shard.value.counters for shard in runner.finished)
    fields = Counter[str]()
    for shard in runner.finished:
        fields.update(shard.value.fields)
    pieces_before_last = counters.pieces - counters.divided
    fill = None
    if pieces_before_last:
        fill = counters.tokens_before_last / pieces_before_last / work.max_tokens
    return SplitSummary(
        output=output,
        tokenizer=tokenizer,
        max_tokens=work.max_tokens,
        overlap=work.overlap,
        reserve=work.reserve,
        records=runner.counts,
        unchanged=counters.unchanged,
        divided=counters.divided,
        pieces=counters.pieces,
        tokens=counters.tokens,
        fill=fill,
        engine=runner.engine.name,
        checked_share=runner.engine.checked_share,
        engine_fault=runner.engine.fault,
        fields=dict(sorted(fields.items())),
        guesses=sorted(guesses | runner.guesses()),
    )
