"""`model distill`: train the new rows, so that a model reads them as it read the old tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.hashing import checksum
from tokenmill.core.options import Flag, OutputFolder, Separator, Where, select
from tokenmill.core.progress import log, warn
from tokenmill.model import embeddings, loading
from tokenmill.model.notes import Notes
from tokenmill.model.read_only import ordinary_new_tokens, silence
from tokenmill.model.recipe import Schedule, deciding_options, process_count
from tokenmill.model.runs import Run
from tokenmill.model.snippets import Snippets
from tokenmill.runner.job import Job, is_first_process
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.records import RecordCounts
from tokenmill.tokenizer.core import local_paths
from tokenmill.vocab.passages import corpus_texts, hold_out, sample_passages

_HELD_OUT_SHARE, _HELD_OUT_SNIPPETS = 0.05, 32


class _Asked(msgspec.Struct):
    """What decides the rows, besides the schedule. The model and the text are there as hashes."""

    model: str
    on: str
    processes: int
    read_only: bool
    seq_len: int
    layer: int | None


class Distilled(msgspec.Struct):
    """What `distill` wrote. `unseen_rows` are those of new tokens that the text does not have."""

    output: str
    records: RecordCounts
    new_rows: int
    unseen_rows: int
    read_only: bool
    steps: int
    resumed_from_step: int
    val_loss_before: float | None
    val_loss: float | None
    seconds: float

    def describe(self) -> str:
        resumed = f", resuming from step {step:,}" if (step := self.resumed_from_step) else ""
        lines = [
            f"Wrote {self.output}: a whole model, whose {self.new_rows:,} new tokens are "
            f"{'read-only' if self.read_only else 'to be read and written'}.",
            f"Distilled from {self.records.kept:,} records ({self.records.rejected:,} rejected), "
            f"which hold {self.new_rows - self.unseen_rows:,} of them, "
            f"to step {self.steps:,} in {self.seconds:,.0f} s{resumed}.",
        ]
        if self.val_loss is not None:
            lines.append(
                f"Loss on held-out text: {self.val_loss_before:.4f} -> {self.val_loss:.4f}"
            )
        return "\n".join(lines)


def distill(
    model: str | Path,
    on: Annotated[Inputs, Flag("INPUT", "--on")],
    output: OutputFolder,
    *,
    read_only: bool = False,
    steps: int = 1000,
    batch_size: int = 4,
    seq_len: int = 96,
    layer: int | None = None,
    learning_rate: float = 0.03,
    precision: loading.Precision = "auto",
    save_every: int = 200,
    sample_mb: float = 32,
    seed: int = 0,
    trainer_option: Annotated[Mapping[str, Any] | None, Flag("KEY=VALUE")] = None,
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    overwrite: bool = False,
    callbacks: Annotated[Sequence[Any], Flag(python_only=True)] = (),
) -> Distilled:
    """Train a resized model's new rows, so that it reads them as it read the old tokens.

    No other weight changes. The same call again resumes, or does nothing if it finished.

    >>> distill("out/resized", "asm.jsonl", "out/distilled", read_only=True).val_loss

    Args:
        model: The output of `model resize`.
        on: Text that has the new tokens, such as that from which they were learnt.
        output: The folder to write: a whole model.
        read_only: The model is only to read the new tokens, as a decompiler does. That is faster.
        steps: Steps to train for.
        batch_size: Snippets in a step, in each process.
        seq_len: The length of a snippet, in old tokens.
        layer: Compare the two readings after so many layers. Default: a fifth of them.
        learning_rate: The peak of a cosine schedule, as a share of a typical entry of a row.
        precision: `auto` is bf16 on a GPU that has it, else fp32.
        save_every: Steps between checkpoints, and between validations.
        sample_mb: Draw snippets from a random sample of at most so many megabytes of text.
        seed: The seed of every random choice.
        trainer_option: Any other of transformers' `TrainingArguments`: report_to=tensorboard.
        field: The field with the text. Default: text, content or the assembly.
        separator: Divide plain text files into documents at this text.
        where: Keep only records that meet this Jinja condition, such as 'score >= 3'.
        encoding: The input's encoding, if not UTF-8 or UTF-16.
        strict: Stop at the first bad record.
        max_rejected: Fail when more than 20 records and more than this share are rejected.
        overwrite: Replace the output of a different run, once the new one is whole.
        callbacks: More callbacks for transformers' `Trainer`.
    """
    loading.require_training_libraries()
    require_range("--seq-len", seq_len, 4)
    if layer is not None:
        require_range("--layer", layer, 1)
    options = dict(trainer_option or {})
    fixed = {"epochs": 1.0, "accumulate": 1, "warmup": 0.05, "weight_decay": 0.0}
    schedule = select(Schedule, locals() | fixed | {"trainer_option": deciding_options(options)})
    tokenizer, corpus = loading.load_tokenizer(model), Corpus(on, select(CorpusOptions, locals()))
    sample = sample_passages(corpus_texts(corpus), sample_mb=sample_mb, seed=seed).passages
    passages, held_out = hold_out(sample, _HELD_OUT_SHARE, seed)
    sources = loading.weights_version(model), checksum(map(str.encode, sample)), process_count()
    asked = _Asked(*sources, bool(read_only), int(seq_len), layer)
    job = Job.of("model distill", schedule, asked, tokenizer=tokenizer.content_hash)
    run, count = Run(output, job, tokenizer, overwrite), steps * batch_size * process_count()
    inputs = [*local_paths(model), *corpus.locations]
    with run.open(inputs, schedule, rows=count, save_every=save_every, options=options):
        if run.out.finished:
            return msgspec.convert(run.out.finished.result | {"output": str(output)}, Distilled)
        from transformers import set_seed

        from tokenmill.model.student import Student, collate

        log.info("Loading %s", model)
        network = loading.load_network(model, "bfloat16" if run.arguments.bf16 else "float32")
        loading.require_rows_for(network, tokenizer, model)
        new = embeddings.new_rows(network, tokenizer)
        if not (tokens := ordinary_new_tokens(new, tokenizer)):
            raise TokenmillError(f"{model} has no new tokens. Run tokenmill model resize first.")
        spellings = embeddings.old_spellings(tokenizer, new)
        snippets = partial(
            Snippets,
            tokenizer=tokenizer,
            spellings={token: ids for token in tokens if (ids := spellings[token - new.start])},
            start=loading.start_ids(tokenizer, model),
            length=min(seq_len, (loading.context_length(network) or 2 * seq_len) // 2),
            seed=seed,
        )
        training, validation = (
            snippets(passages, count=count),
            snippets(held_out, count=_HELD_OUT_SNIPPETS),
        )
        unseen = _require_seen(len(training.tokens), len(tokens))
        set_seed(seed)
        student = Student(network.to(run.arguments.device), new, spellings, layer, not read_only)
        if not read_only:
            student.calibrate(training)
        advice = "Lower --batch-size or --seq-len."
        run.fit(student, training, validation, collate, advice, callbacks)
        distilled = Distilled(
            str(output),
            corpus.counts,
            len(tokens),
            unseen,
            bool(read_only),
            run.trainer.state.global_step,
            run.first_step,
            *run.val_losses(),
            run.seconds,
        )
        if is_first_process():
            # Loaded again, so that the old weights are saved as they were, whatever the precision.
            network = loading.load_network(model, "auto")
            student.write_rows(network)
            notes = Notes.of(network, tokenizer)
            notes.read_only = tokens if read_only else []
            notes.put_in(network, tokenizer)
            silence(network, notes.read_only)
            loading.save_model(network, tokenizer, run.out.staged)
            run.publish(distilled)
        run.trainer.accelerator.wait_for_everyone()
    return distilled


def _require_seen(seen: int, tokens: int) -> int:
    """Returns how many of the new tokens the text lacks."""
    advice = "Give --on text like that from which they were learnt"
    if not seen:
        raise TokenmillError(f"The text has none of the model's {tokens:,} new tokens. {advice}.")
    if seen < tokens / 2:
        warn(f"The text has only {seen:,} of the model's {tokens:,} new tokens. {advice}.")
    return tokens - seen
