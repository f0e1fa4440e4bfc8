"""`model distill`: train the new rows, so that a model reads them as it read the base tokens.

This module has the command. `student.py` explains the method.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import checksum
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder, Separator, Where
from tokenmill.core.progress import log, warn
from tokenmill.model import embeddings, loading, preflight, sharding
from tokenmill.model.devices import explain_out_of_memory, process_count
from tokenmill.model.metadata import ModelMetadata
from tokenmill.model.new_tokens import decompose_new_tokens
from tokenmill.model.options import DistillOptions, ScheduleOptions
from tokenmill.model.read_only import non_special_ids, suppress_in_weights
from tokenmill.model.recipe import trainer_options_in_job
from tokenmill.model.runs import TrainingRun
from tokenmill.model.snippets import SnippetDataset
from tokenmill.runner.job import Job, is_first_process
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.vocab.passages import corpus_texts, hold_out, sample_passages

if TYPE_CHECKING:
    from tokenmill.model.student import Student

_VAL_SHARE = 0.05
_VAL_SNIPPETS = 32
_WARMUP_SHARE = 0.05


class Distilled(msgspec.Struct):
    """What `distill` wrote.

    Attributes:
        output: The new model's folder.
        records: How many records of the text were kept and rejected.
        new_rows: The number of new tokens, without special ones.
        unseen_rows: How many of them never occur in the training text.
        read_only: Whether the model will only read the new tokens, and never write them.
        steps: The last step.
        resumed_from_step: The step of the checkpoint from which the run resumed, or 0.
        val_loss_before: The loss on held-out text before the first step. None if that text has no
            new token.
        val_loss: The same loss after the last step.
        seconds: The time spent training, since the run last resumed.
        guesses: What reading had to guess about the input.
    """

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
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the summary as the command line prints it."""
        use = "read-only" if self.read_only else "to be read and written"
        resumed = ""
        if self.resumed_from_step:
            resumed = f", resuming from step {self.resumed_from_step:,}"
        lines = [
            f"Wrote {self.output}: a whole model, whose {self.new_rows:,} new tokens are {use}.",
            f"Distilled from {self.records.kept:,} records ({self.records.rejected:,} rejected) to "
            f"step {self.steps:,} in {self.seconds:,.0f} s{resumed}. The training text contains "
            f"{self.new_rows - self.unseen_rows:,} of the new tokens.",
            *guess_lines(self.guesses),
        ]
        if self.val_loss is not None:
            lines.append(
                f"Loss on held-out text: {self.val_loss_before:.4f} -> {self.val_loss:.4f}"
            )
        return "\n".join(lines)


class _DistillInputs(msgspec.Struct):
    """What identifies a `distill` job besides its options.

    Attributes:
        model: A checksum of the model's weights, or its hub name.
        on: A checksum of the sampled text. It stands for all the options that choose that text.
        processes: The number of processes, which multiplies the batch size.
    """

    model: str
    on: str
    processes: int


class _ResizedModel(NamedTuple):
    """A loaded model that has new tokens.

    Attributes:
        network: The model.
        tokenizer: Its extended tokenizer.
        new_ids: The ids of all its new tokens.
        ordinary_ids: Those of them that are not special tokens.
        base_ids: For each of `new_ids`, the base tokens that it replaces.
    """

    network: Any
    tokenizer: Tokenizer
    new_ids: range
    ordinary_ids: list[int]
    base_ids: list[list[int]]


@with_shared_help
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
    """Train the embeddings of a resized model's new tokens to act like the tokens they replace.

    No other weight changes. Running it again with the same arguments resumes an interrupted run,
    and does nothing after a finished one.

    >>> distill("out/resized", "asm.jsonl", "out/distilled", read_only=True).val_loss

    Args:
        model: The output of `model resize`.
        on: Text in which the new tokens occur, such as the corpus that they were learnt from.
        output: The folder to write. It contains a whole model, not an adapter.
        read_only: Train the model only to read the new tokens, and prevent it from generating them.
            This is faster, and suits a decompiler.
        steps: The number of training steps.
        batch_size: The number of text snippets in a step, in each process.
        seq_len: The length of a snippet, in the base tokenizer's tokens.
        layer: Compare the hidden states after this many layers. Default: a fifth of the model's
            layers.
        learning_rate: The peak learning rate of the cosine schedule, relative to the size of a
            typical value in the embeddings.
        sample_mb: Draw snippets from a random sample of at most this many megabytes of text.
        seed: The seed of every random choice.
    """
    loading.require_training_libraries()
    options = DistillOptions(read_only=bool(read_only), seq_len=int(seq_len), layer=layer)
    trainer_options = dict(trainer_option or {})
    schedule = ScheduleOptions(
        epochs=1.0,
        steps=steps,
        batch_size=batch_size,
        accumulate=1,
        learning_rate=learning_rate,
        warmup=_WARMUP_SHARE,
        weight_decay=0.0,
        precision=precision,
        seed=seed,
        trainer_option=trainer_options_in_job(trainer_options),
    )
    tokenizer = loading.load_tokenizer(model)
    corpus_options = CorpusOptions(
        field=field,
        separator=separator,
        encoding=encoding,
        strict=strict,
        max_rejected=max_rejected,
        where=where,
    )
    corpus = Corpus(on, corpus_options)
    passages = sample_passages(corpus_texts(corpus), sample_mb=sample_mb, seed=seed).passages
    inputs = _DistillInputs(
        model=loading.weights_version(model),
        on=checksum(map(str.encode, passages)),
        processes=process_count(),
    )

    job = Job.of("model distill", schedule, inputs, options, tokenizer=tokenizer.content_hash)
    run = TrainingRun(output, job, tokenizer, overwrite=overwrite)
    snippet_count = steps * batch_size * process_count()
    with run.open(
        [*local_paths(model), *corpus.locations],
        schedule,
        rows=snippet_count,
        save_every=save_every,
        trainer_options=trainer_options,
    ):
        if run.out.finished:
            stored = msgspec.convert(run.out.finished.result, Distilled)
            return msgspec.structs.replace(stored, output=str(output), guesses=corpus.guesses)
        if sharding.shards_weights(run.arguments):
            raise TokenmillError(
                "model distill needs the whole model in each process. Start it without FSDP or "
                "DeepSpeed's stage 3, for example with plain torchrun."
            )
        resized = _load_resized(model, tokenizer, bf16=run.arguments.bf16)
        train_snippets, val_snippets = _snippet_datasets(
            model, resized, passages, seq_len=options.seq_len, count=snippet_count, seed=seed
        )
        new_token_count = len(resized.ordinary_ids)
        seen_count = len(train_snippets.seen_tokens)
        _check_coverage(seen_count, new_token_count)
        student = _train_student(
            run, resized, options, train_snippets, val_snippets, seed=seed, callbacks=callbacks
        )
        val_loss_before, val_loss = run.val_losses()
        summary = Distilled(
            output=str(output),
            records=corpus.counts,
            guesses=corpus.guesses,
            new_rows=new_token_count,
            unseen_rows=new_token_count - seen_count,
            read_only=options.read_only,
            steps=run.trainer.state.global_step,
            resumed_from_step=run.first_step,
            val_loss_before=val_loss_before,
            val_loss=val_loss,
            seconds=run.seconds,
        )
        if is_first_process():
            read_only_ids = resized.ordinary_ids if options.read_only else []
            _save_distilled(model, tokenizer, student, read_only_ids, run.out.staged)
            run.publish(summary)
        run.trainer.accelerator.wait_for_everyone()
    return summary


def _load_resized(model: str | Path, tokenizer: Tokenizer, *, bf16: bool) -> _ResizedModel:
    """Load `model` on the CPU, and return it with the tokens that were added to its vocabulary.

    The result has the `network`, the `tokenizer`, all the `new_ids`, the `ordinary_ids` among them
    that are not special, and the `base_ids` that each new token replaces. `tokenizer` is the
    model's own. The weights are float32, unless `bf16`. Raises if only special tokens were added,
    or none.
    """
    log.info("Loading %s", model)
    network = loading.load_network(model, "bfloat16" if bf16 else "float32")
    embeddings.require_row_for_each_token(network, tokenizer, model)
    new_ids = embeddings.new_token_ids(network, tokenizer)
    ordinary_ids = non_special_ids(new_ids, tokenizer)
    if not ordinary_ids:
        raise TokenmillError(f"{model} has no new tokens. Run tokenmill model resize first.")
    return _ResizedModel(
        network=network,
        tokenizer=tokenizer,
        new_ids=new_ids,
        ordinary_ids=ordinary_ids,
        base_ids=decompose_new_tokens(tokenizer, new_ids),
    )


def _snippet_datasets(
    model: str | Path,
    resized: _ResizedModel,
    passages: list[str],
    *,
    seq_len: int,
    count: int,
    seed: int,
) -> tuple[SnippetDataset, SnippetDataset]:
    """Return (training, validation) datasets of short stretches of text around the new tokens.

    The first has `count` snippets, and the second has 32, from the 5% of `passages` that are held
    out. Either is empty if its text has no new token. A snippet is about `seq_len` tokens of the
    original vocabulary, at most half the model's context. `model` is named in error messages.
    """
    base_ids_by_token = {}
    for token in resized.ordinary_ids:
        if base_ids := resized.base_ids[token - resized.new_ids.start]:
            base_ids_by_token[token] = base_ids
    # A snippet overshoots its length by the start ids and by part of a new token.
    context = loading.context_length(resized.network)
    length = min(seq_len, context // 2) if context else seq_len
    snippets_from = partial(
        SnippetDataset,
        tokenizer=resized.tokenizer,
        base_ids_by_token=base_ids_by_token,
        start_ids=loading.start_ids(resized.tokenizer, model),
        length=length,
        seed=seed,
    )
    train_passages, val_passages = hold_out(passages, _VAL_SHARE, seed)
    train_snippets = snippets_from(train_passages, count=count)
    val_snippets = snippets_from(val_passages, count=_VAL_SNIPPETS)
    return train_snippets, val_snippets


def _check_coverage(seen: int, total: int) -> None:
    """Raise if the training text has none of the model's new tokens, and warn if under half.

    `total` is the number of new tokens, and `seen` is how many of them occur in the text.
    """
    advice = "Give --on text like the corpus from which the new tokens were learnt"
    if not seen:
        raise TokenmillError(f"The text has none of the model's {total:,} new tokens. {advice}.")
    if seen < total / 2:
        warn(f"The text has only {seen:,} of the model's {total:,} new tokens. {advice}.")


def _train_student(
    run: TrainingRun,
    resized: _ResizedModel,
    options: DistillOptions,
    train_snippets: SnippetDataset,
    val_snippets: SnippetDataset,
    *,
    seed: int,
    callbacks: Sequence[Any],
) -> "Student":
    """Distill the new tokens' embedding rows, and return the `Student` module that holds them.

    Training goes on to the last step of `run`, which must be open, from its last checkpoint if it
    has one. All random number generators are seeded. `resized.network` is moved to the run's device
    and frozen, and its weights do not change.
    """
    from transformers import set_seed

    from tokenmill.model.student import Student, collate_snippets

    set_seed(seed)
    network = resized.network.to(run.arguments.device)
    preflight.require_causal_text_model(network, resized.new_ids)
    student = Student(
        network,
        resized.new_ids,
        resized.base_ids,
        layer=options.layer,
        writes_new_tokens=not options.read_only,
    )
    if not options.read_only:
        # Calibration takes a fixed number of snippets, whatever the batch size.
        with explain_out_of_memory("Lower --seq-len."):
            student.calibrate(train_snippets)
    # The loss adds two means over different tokens, so a batch's loss depends on its grouping.
    run.arguments.per_device_eval_batch_size = 1
    run.fit(
        student,
        train_dataset=train_snippets,
        val_dataset=val_snippets,
        collate=collate_snippets,
        callbacks=callbacks,
        memory_advice="Lower --batch-size or --seq-len.",
    )
    return student


def _save_distilled(
    model: str | Path,
    tokenizer: Tokenizer,
    student: "Student",
    read_only_ids: list[int],
    folder: Path,
) -> None:
    """Save `model` and `tokenizer` in `folder`, with the embedding rows that `student` trained.

    The saved model is kept from generating `read_only_ids`, which may untie its head. All its other
    tensors are copied as they are stored, whatever the precision of training.
    """
    from tokenmill.model.stored.model import StoredModel
    from tokenmill.model.stored.writing import write_model

    stored = StoredModel(model)
    network = stored.network
    student.write_rows(network)
    metadata = ModelMetadata.from_network(network, tokenizer)
    metadata.read_only = read_only_ids
    metadata.store_in_network(network, tokenizer)
    suppress_in_weights(network, read_only_ids)
    change = "`model distill` trained the embeddings of the new tokens."
    write_model(stored, tokenizer, folder, change=change)
