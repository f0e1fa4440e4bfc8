"""What `sft` and `preference` both do: check their options, run the build, and warn."""

from functools import cache, partial
from pathlib import Path

from tokenmill.build.hybrid_models import is_from_hybrid_model, warn_of_mixed_documents
from tokenmill.build.options import BuildOptions
from tokenmill.build.output import DatasetOutput
from tokenmill.build.pipeline import DatasetBuild
from tokenmill.build.summary import DatasetSummary
from tokenmill.chat.advice import (
    rejection_advice,
    warn_of_counters,
    warn_of_fields,
    warn_of_template_use,
)
from tokenmill.chat.counters import ChatCounters
from tokenmill.chat.encoder import ChatOptions
from tokenmill.chat.mask.template import ChatTemplate
from tokenmill.chat.read.records import ShapeReader
from tokenmill.chat.reasoning_advice import dropped_reasoning_advice, unprompted_reasoning_advice
from tokenmill.chat.serving import (
    trained_tokenizer,
    turn_end,
    warn_unless_it_stops,
    warn_unless_rendered_alike,
)
from tokenmill.core.errors import require_choice
from tokenmill.core.progress import warn
from tokenmill.listings.counters import warn_of_mixed_forms
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.find import Inputs
from tokenmill.sources.options import ReadOptions
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.transformers_check import warn_if_transformers_differs


def build_chats(
    command: str,
    inputs: Inputs,
    output: DatasetOutput,
    tokenizer: Tokenizer,
    *,
    reading: ReadOptions,
    chat_options: ChatOptions,
    build_options: BuildOptions,
    template: str | Path | None,
) -> DatasetSummary:
    """Build the dataset of the `command` "sft" or "preference", warn, and return its summary.

    `output` must not be open yet. `template` is `--template` as it was typed. It serves only to
    keep the output from replacing that file, since `chat_options` has the template's source.
    """
    check_chat_options(chat_options, tokenizer)
    # Finding this renders a probe chat, which a dataset of only completions does not need.
    end_of_turn = cache(lambda: turn_end(tokenizer, chat_options))

    def tokenizer_to_store(counters: ChatCounters, eos_id: int | None) -> Tokenizer:
        return trained_tokenizer(tokenizer, chat_options, end_of_turn() if counters.chats else None)

    build = DatasetBuild(
        command=command,
        output=output,
        tokenizer=tokenizer,
        reading=reading,
        encoder_options=chat_options,
        options=build_options,
        tokenizer_to_store=tokenizer_to_store,
        other_inputs=local_paths(template) if template else [],
        advise=partial(rejection_advice, tokenizer=tokenizer),
    )
    summary, counters = build.run(inputs)
    if build_options.rows.pack != "none" and is_from_hybrid_model(tokenizer):
        warn_of_mixed_documents(tokenizer.name, "To keep them apart, use --pack none.")
    if counters.chats:
        warn_unless_it_stops(tokenizer, end_of_turn())
    warn_of_chats(
        summary.records,
        counters,
        tokenizer,
        chat_options,
        before_dedup=summary.has_dropped_duplicates(),
    )
    warn_of_mixed_forms(summary.counters)
    warn_of_fields(summary.fields, chat_options.rename, paired=chat_options.paired)
    return summary


def check_chat_options(options: ChatOptions, tokenizer: Tokenizer) -> None:
    """Raise `TokenmillError` for an invalid option or template, before any work starts.

    It also warns if transformers would encode or render differently from tokenmill.
    """
    require_choice("--overlong", options.overlong, ("reject", "truncate"))
    # These are made only for the errors that they raise.
    ShapeReader(options)
    for source in options.template.values():
        ChatTemplate(source, options.template_var)
    comparison = warn_if_transformers_differs(tokenizer)
    warn_unless_rendered_alike(tokenizer, options, comparison.chat)


def warn_of_chats(
    counts: RecordCounts,
    counters: ChatCounters,
    tokenizer: Tokenizer,
    options: ChatOptions,
    *,
    before_dedup: bool = False,
) -> None:
    """Warn of overlong samples and of lost text, with the advice that fits the chat template.

    `counts` has the finished run's rejections by reason, and `counters` what happened to the
    records that it kept. `tokenizer` and `options` must be the run's own: made-up chats are
    rendered with them, to find the options that would keep lost reasoning. `before_dedup` says
    that `counters` includes duplicates that were then dropped.
    """
    if options.template:
        warn_of_template_use(counters, template_given=options.template_given)
    if counters.dropped_reasoning_turns:
        warn(
            f"The template dropped the reasoning of {counters.dropped_reasoning_turns:,} turn(s), "
            f"{counters.dropped_reasoning_characters:,} characters in all. "
            + dropped_reasoning_advice(tokenizer, options)
        )
    if counters.unprompted_reasoning_turns:
        warn(
            f"{counters.unprompted_reasoning_turns:,} turn(s) have reasoning that the template's "
            "generation prompt does not ask for. " + unprompted_reasoning_advice(tokenizer, options)
        )
    warn_of_counters(counts, counters, tokenizer, before_dedup=before_dedup)
