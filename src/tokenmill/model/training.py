"""`model train`: train a causal model on a tokenmill dataset, through transformers' `Trainer`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder
from tokenmill.core.progress import log, warn
from tokenmill.dataset.location import public_name
from tokenmill.dataset.reader import Dataset
from tokenmill.model import embeddings, loading, preflight, read_only, saving, sharding
from tokenmill.model.attention import require_known_attention, set_attention
from tokenmill.model.batches import Collator, TorchDataset
from tokenmill.model.devices import process_count
from tokenmill.model.metadata import ModelMetadata
from tokenmill.model.options import FineTuningOptions
from tokenmill.model.recipe import is_checkpointing_option, trainer_options_in_job
from tokenmill.model.run_record import dataset_checksum
from tokenmill.model.runs import TrainingRun
from tokenmill.model.tuning import LoraSettings, Tune, make_trainable
from tokenmill.runner.job import Job, is_first_process
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.training_config import with_bos, with_training_config
from tokenmill.vocab.summaries import first_tokens

_MEMORY_ADVICE = "Pass --gradient-checkpointing, or lower --batch-size and raise --accumulate."
_TOKENS_SHOWN = 8


class Trained(msgspec.Struct):
    """How a training run ended. Losses are in nats for each token.

    Attributes:
        output: The folder of the adapter or the model.
        tune: Which weights were trained.
        trained_parameters: The number of those weights.
        new_rows: The number of tokens that the pretrained model never saw.
        processes: How many processes trained together.
        steps: The last step.
        resumed_from_step: The step of the checkpoint from which the run resumed, or 0.
        train_loss: The mean training loss over the last tenth of the run.
        val_loss_before: The validation loss before the first step. None without validation rows.
        val_loss: The validation loss after the last step. None without validation rows.
        seconds: The time spent training, since the run last resumed.
        read_only_tokens: How many new tokens the model will never write.
        untrained_tokens: The dataset's tokens that the base model had never learnt, and whose rows
            were trained.
    """

    output: str
    tune: str
    trained_parameters: int
    new_rows: int
    processes: int
    steps: int
    resumed_from_step: int
    train_loss: float
    val_loss_before: float | None
    val_loss: float | None
    seconds: float
    read_only_tokens: int = 0
    untrained_tokens: list[str] = []

    def describe(self) -> str:
        """Return the summary as the command line prints it."""
        kind = "a whole model" if self.tune == "full" else "an adapter"
        details = ""
        if self.processes > 1:
            details += f", on {self.processes} processes"
        if self.resumed_from_step:
            details += f", resuming from step {self.resumed_from_step:,}"
        lines = [
            f"Wrote {self.output}: {kind}, with its loss in loss.svg.",
            f"Trained {self.trained_parameters:,} parameters ({self.new_rows:,} new embeddings) to "
            f"step {self.steps:,} in {self.seconds:,.0f} s{details}.",
            f"Mean training loss over the last tenth of the run: {self.train_loss:.4f}",
        ]
        if self.val_loss is not None:
            lines.append(f"Validation loss: {self.val_loss_before:.4f} -> {self.val_loss:.4f}")
        if self.untrained_tokens:
            lines.append(
                f"Trained the embeddings of {len(self.untrained_tokens):,} token(s) that the base "
                f"model had never learnt: {first_tokens(self.untrained_tokens, _TOKENS_SHOWN)}"
            )
        if self.read_only_tokens:
            lines.append(
                f"No answer in the dataset contains a new token, so {self.read_only_tokens:,} new "
                "tokens are read-only: the model will not generate them."
            )
        return "\n".join(lines)


class _FineTuningInputs(msgspec.Struct):
    """What identifies a `train` job besides its options. Inputs count by content, so they may move.

    Attributes:
        model: A checksum of the model's weights, or its hub name.
        dataset: A checksum of the dataset's files.
        processes: The number of processes, which multiplies the batch size.
    """

    model: str
    dataset: str
    processes: int


class _TrainableModel(NamedTuple):
    """A model that is ready for `Trainer`.

    Attributes:
        network: The module to train, which is a `PeftModel` unless all weights train.
        new_ids: The tokens that the pretrained model never saw.
        metadata: What to save with the result.
        base: The folder or hub name from which it was loaded.
        loss: Its `ChunkedLoss`, which is installed.
        trained_parameters: How many weights train, counted before any are sharded.
    """

    network: Any
    new_ids: range
    metadata: ModelMetadata
    base: str | Path
    loss: Any
    trained_parameters: int


@with_shared_help
def train(
    model: str | Path,
    dataset: Annotated[str | Path, Flag("DATASET")],
    output: OutputFolder,
    *,
    tune: Tune = "lora",
    epochs: float = 1.0,
    steps: int | None = None,
    batch_size: int = 4,
    accumulate: int = 1,
    learning_rate: float = 2e-4,
    rows_learning_rate: float | None = None,
    keep_writable: bool = False,
    freeze_untrained: bool = False,
    warmup: float = 0.05,
    weight_decay: float = 0.01,
    lora_rank: int = 8,
    lora_alpha: float = 32.0,
    lora_dropout: float = 0.05,
    precision: loading.Precision = "auto",
    attention: Annotated[str, Flag("NAME")] = "auto",
    gradient_checkpointing: bool = False,
    save_every: int = 200,
    val_rows: int = 256,
    seed: int = 0,
    trainer_option: Annotated[Mapping[str, Any] | None, Flag("KEY=VALUE")] = None,
    overwrite: bool = False,
    callbacks: Annotated[Sequence[Any], Flag(python_only=True)] = (),
) -> Trained:
    """Train a model on a dataset, with its loss masks and with packed documents kept apart.

    Running it again with the same arguments resumes an interrupted run, and does nothing after a
    finished one. For several processes, run `torchrun --nproc-per-node N -m tokenmill model train`.

    >>> train("out/resized", "out/pairs", "out/adapter", epochs=2).val_loss

    Args:
        output: The folder to write. It contains a PEFT adapter, or a whole model if `tune` is
            `full`.
        tune: What to train. `lora` trains LoRA, and also the embeddings of new tokens and of
            untrained ones, which the base model has but never learnt. `rows` trains only those
            embeddings, without LoRA. `embeddings` trains LoRA, all embeddings and the head. `full`
            trains every weight, without LoRA.
        epochs: The number of passes over the training split.
        steps: The number of optimizer steps. It overrides `epochs`.
        batch_size: The number of rows in a forward pass, in each process.
        accumulate: The number of batches whose gradients are accumulated for one step.
        learning_rate: The peak learning rate of the cosine schedule.
        rows_learning_rate: A separate peak learning rate for the embeddings of new and
            untrained tokens, if `tune` is `lora`. Default: `learning_rate`.
        keep_writable: Let the model generate new tokens even if they occur only in the dataset's
            prompts. By default, such tokens become read-only, so the model never generates them.
        freeze_untrained: Do not train the embeddings of tokens that the base model never learnt,
            such as reserved chat markers. By default, those that occur in the dataset are trained
            like new tokens.
        warmup: The share of the steps that is used for learning rate warmup. It is rounded down to
            whole steps, so by default a run of fewer than 20 steps has no warmup.
        weight_decay: AdamW's weight decay.
        lora_rank: LoRA's rank.
        lora_alpha: LoRA's alpha. Its updates are scaled by alpha / rank.
        lora_dropout: The dropout rate on the input of each LoRA layer.
        attention: transformers' attention implementation, such as `sdpa`, `eager` or
            `flash_attention_2`. `auto` uses FlashAttention-2 if it is installed and the GPU, the
            precision and the model support it, and otherwise the model's default.
        gradient_checkpointing: Always use gradient checkpointing. By default it is used only if a
            step might not fit in memory without it.
        val_rows: Validate on at most this many rows.
        seed: The seed of every random choice.
    """
    loading.require_training_libraries()
    require_known_attention(attention)
    trainer_options = dict(trainer_option or {})
    options = FineTuningOptions(
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        accumulate=accumulate,
        learning_rate=learning_rate,
        warmup=warmup,
        weight_decay=weight_decay,
        precision=precision,
        seed=seed,
        trainer_option=trainer_options_in_job(trainer_options),
        tune=tune,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_dropout=lora_dropout,
        val_rows=val_rows,
        rows_learning_rate=rows_learning_rate,
        keep_writable=keep_writable,
        freeze_untrained=freeze_untrained,
    )
    if gradient_checkpointing:
        trainer_options["gradient_checkpointing"] = True
    train_split = TorchDataset(dataset)
    val_split = TorchDataset(dataset, "val", limit=options.val_rows)
    dataset_name = public_name(dataset)
    _require_trainable_rows(dataset_name, train_split)
    own_tokenizer = loading.load_tokenizer(model)
    preflight.require_same_ids(own_tokenizer, model, train_split.rows)
    tokenizer = _tokenizer_to_serve(own_tokenizer, train_split.rows)

    inputs = _identify_inputs(model, train_split.rows)
    job = Job.of("model train", options, inputs, tokenizer=own_tokenizer.content_hash)
    run = TrainingRun(output, job, tokenizer, overwrite=overwrite)
    with run.open(
        local_paths(model, train_split.rows.folder),
        options,
        rows=len(train_split),
        save_every=save_every,
        trainer_options=trainer_options,
    ):
        if run.out.finished:
            return msgspec.convert(run.out.finished.result | {"output": str(output)}, Trained)
        if not len(val_split):
            warn(
                f"{dataset_name} has no validation rows, so there will be no validation loss. "
                "To get one, build it with a larger --val."
            )
        trainable = _load_trainable(model, [train_split.rows, val_split.rows], options, run)
        collator = _prepare_for_device(
            trainable,
            run.arguments,
            train_split.rows,
            attention=attention,
            may_enable_checkpointing=not any(map(is_checkpointing_option, trainer_options)),
        )
        run.record_dataset(train_split.rows.location)
        _fit(
            run, trainable, options, train_split, val_split, collator=collator, callbacks=callbacks
        )
        summary = _summarize(run, trainable, tokenizer, output=str(output), tune=options.tune)
        _save_and_publish(run, trainable, tokenizer, summary)
    return summary


def _require_trainable_rows(dataset: str | Path, train_split: TorchDataset) -> None:
    """Raise TokenmillError if `train_split` is empty, or holds preference pairs.

    `dataset` only names the dataset in the message.
    """
    if train_split.rows.manifest.paired:
        raise TokenmillError(
            f"{dataset} holds preference pairs, and this would train the rejected answers too. "
            "Export it to a DPO trainer, or build the chosen answers with `tokenmill sft --chosen`."
        )
    if not len(train_split):
        raise TokenmillError(f"{dataset} has no training rows. Rebuild it with a smaller --val.")


def _identify_inputs(model: str | Path, dataset: Dataset) -> _FineTuningInputs:
    """Return what identifies a run's inputs: the model, the dataset and the number of processes.

    A local model is a checksum, for which all its weights are read, and a hub model is its name.
    The dataset is a checksum of its manifest's file list and row length.
    """
    return _FineTuningInputs(
        model=loading.weights_version(model),
        dataset=dataset_checksum(dataset),
        processes=process_count(),
    )


def _tokenizer_to_serve(tokenizer: Tokenizer, dataset: Dataset) -> Tokenizer:
    """Return the tokenizer to save with the result, so that it is served as it was trained.

    It is the model's own `tokenizer` with the dataset's BOS and stop tokens. If the dataset has
    loss masks, it also gets the dataset's chat templates. `tokenizer` itself is not changed.
    """
    dataset_tokenizer = dataset.load_tokenizer()
    bos = None
    if dataset_tokenizer.prefix_ids:
        bos = dataset_tokenizer.id_to_token(dataset_tokenizer.prefix_ids[0])
    tokenizer = with_bos(tokenizer, bos)
    stops = {}
    for stop_id in dataset_tokenizer.stop_ids:
        if token := dataset_tokenizer.id_to_token(stop_id):
            stops[token] = stop_id
    templates = dataset_tokenizer.chat_templates if dataset.manifest.masked else {}
    # If the model keeps a template of its own that uses the EOS, the EOS must not change.
    keep_eos = not templates and "eos_token" in str(tokenizer.chat_template)
    return with_training_config(tokenizer, templates, stops, keep_eos=keep_eos)


def _load_trainable(
    model: str | Path, splits: list[Dataset], options: FineTuningOptions, run: TrainingRun
) -> _TrainableModel:
    """Load `model`, check that it suits the dataset, and prepare it for `Trainer`.

    It gets the adapter that `options.tune` asks for, and a `forward` that computes the loss.
    `splits`, the training and then the validation split, are scanned for added tokens that the
    model need never generate. That list is saved with the checkpoints of the open `run`, and so is
    that of the base's untrained tokens. All random number generators are seeded.
    """
    from transformers import set_seed

    from tokenmill.model.loss import ChunkedLoss
    from tokenmill.model.padding_row import require_padding_row_kept
    from tokenmill.model.untrained_tokens import prepare_untrained_tokens

    if options.rows_learning_rate is not None:
        sharding.require_own_optimizer(run.arguments)
    sharding.configure_loading(run.arguments, with_adapter=options.tune != "full")
    log.info("Loading %s", model)
    set_seed(options.seed)
    # Weights that train stay in float32, so only a frozen base is loaded in bf16.
    dtype = "bfloat16" if run.arguments.bf16 and options.tune != "full" else "float32"
    network = loading.load_network(model, dtype)
    train_split = splits[0]
    tokenizer = train_split.load_tokenizer()
    embeddings.require_row_for_each_token(network, tokenizer, model)
    preflight.require_rows_fit_context(network, model, train_split)
    new_ids = embeddings.new_token_ids(network, tokenizer)
    untrained_ids = []
    if not options.freeze_untrained:
        resumed = ModelMetadata.read(run.job_folder).untrained if run.last_checkpoint() else None
        untrained_ids = prepare_untrained_tokens(network, train_split, resumed_with=resumed)
    row_ids = [*untrained_ids, *new_ids]
    if options.rows_learning_rate is not None and (options.tune != "lora" or not row_ids):
        raise TokenmillError(
            "--rows-learning-rate is for --tune lora when it also trains the embeddings of new "
            "tokens, or of tokens that the base model never learnt. Use --learning-rate alone."
        )
    trains_all_rows = options.tune in ("embeddings", "full")
    require_padding_row_kept(network, row_ids, trains_all_rows=trains_all_rows)

    metadata = ModelMetadata.from_network(network, tokenizer)
    if train_split.manifest.listing:
        metadata.listing = train_split.manifest.listing
        metadata.func0 = train_split.manifest.func0
    metadata.untrained = untrained_ids
    if run.last_checkpoint():
        # A run resumes with the tokens that it began with. Release 7f576cd began with none.
        metadata.read_only = ModelMetadata.read(run.job_folder).read_only
    elif options.keep_writable:
        metadata.read_only = []
    else:
        candidates = read_only.non_special_ids(new_ids, tokenizer)
        metadata.read_only = read_only.choose_read_only_tokens(
            candidates, splits, previous=metadata.read_only
        )
    if is_first_process():
        metadata.write(run.job_folder)

    _, base_revision = loading.hub_source(model)
    adapted = make_trainable(
        network,
        options.tune,
        row_ids,
        LoraSettings(options.lora_rank, options.lora_alpha, options.lora_dropout),
        writes_new_tokens=len(metadata.read_only) < len(row_ids),
        base_revision=base_revision,
    )
    _make_reloadable(adapted, options.tune, run)
    loss = ChunkedLoss(network, metadata.read_only)
    loss.install()
    trained_parameters = sum(each.numel() for each in adapted.parameters() if each.requires_grad)
    return _TrainableModel(adapted, new_ids, metadata, model, loss, trained_parameters)


def _make_reloadable(network: Any, tune: Tune, run: TrainingRun) -> None:
    """Make sure, before the first step, that what the open `run` saves can be loaded again.

    Raises if PEFT could not load the adapter, or if the run's last checkpoint does not fit.

    With a `tune` of `full`, `network` is changed to save checkpoints under the names that its
    weights have in memory, and not those with which they were published. Otherwise it must be a
    `PeftModel`.
    """
    from tokenmill.model import checkpoints
    from tokenmill.model.adapter_check import require_reloadable

    if tune == "full":
        checkpoints.save_under_loaded_names(network)
    if checkpoint := run.last_checkpoint():
        checkpoints.require_resumable(network, checkpoint)
    if tune != "full" and is_first_process():
        require_reloadable(network)


def _prepare_for_device(
    trainable: _TrainableModel,
    arguments: Any,
    dataset: Dataset,
    *,
    attention: str,
    may_enable_checkpointing: bool,
) -> Collator:
    """Fit the model to the run's devices and to the rows of `dataset`, and return its collator.

    The model is changed in place, including the way in which it keeps packed documents apart.
    Except under DeepSpeed or FSDP, it is moved to its device and run on a few tokens as a check.
    Every process must call this.

    Args:
        arguments: The run's `TrainingArguments`.
        attention: The name of transformers' attention implementation, or "auto".
        may_enable_checkpointing: Turn gradient checkpointing on in `arguments`, if a step would
            hardly fit without it.

    Raises:
        TokenmillError: The model cannot use that attention, is not causal, or cannot learn its
            added tokens.
    """
    from tokenmill.model.layouts import Layout

    network = trainable.network
    set_attention(network, attention, arguments)
    layout = preflight.probe_before_training(
        network,
        arguments,
        dataset.seq_len,
        may_enable_checkpointing=may_enable_checkpointing,
        packed=dataset.manifest.pack != "none",
        new_ids=trainable.new_ids,
    )
    if layout is Layout.UNPACKED:
        trainable.loss.install(unpack=True, sharded=sharding.shards_weights(arguments))
    sharding.partition_for_zero3(network, arguments)
    return layout.collator()


def _fit(
    run: TrainingRun,
    trainable: _TrainableModel,
    options: FineTuningOptions,
    train_split: TorchDataset,
    val_split: TorchDataset,
    *,
    collator: Collator,
    callbacks: Sequence[Any],
) -> None:
    """Train the model in place to the run's last step, with the user's `Trainer` callbacks.

    `run` must be open, and resumes from its last checkpoint if it has one. An empty `val_split`
    turns validation off. Of `options`, only `rows_learning_rate` is read.
    """
    from tokenmill.model.callbacks import CheckpointMetadataWriter

    network = trainable.network
    use_cache = getattr(network.config, "use_cache", True)
    run.fit(
        network,
        train_dataset=train_split,
        val_dataset=val_split,
        collate=collator,
        callbacks=[*callbacks, CheckpointMetadataWriter(trainable.metadata)],
        memory_advice=_MEMORY_ADVICE,
        rows_learning_rate=options.rows_learning_rate,
    )
    network.config.use_cache = use_cache  # Trainer turned it off, which would slow generation.


def _summarize(
    run: TrainingRun, trainable: _TrainableModel, tokenizer: Tokenizer, *, output: str, tune: str
) -> Trained:
    """Return the result of `train` for a `run` that has trained to its end.

    `output` and `tune` are only copied into the result, and `tokenizer` names the untrained tokens.
    """
    from tokenmill.model.untrained_tokens import token_names

    val_loss_before, val_loss = run.val_losses()
    return Trained(
        output=output,
        tune=tune,
        trained_parameters=trainable.trained_parameters,
        new_rows=len(trainable.new_ids),
        processes=run.arguments.world_size,
        steps=run.trainer.state.global_step,
        resumed_from_step=run.first_step,
        train_loss=run.final_train_loss(),
        val_loss_before=val_loss_before,
        val_loss=val_loss,
        seconds=run.seconds,
        read_only_tokens=len(trainable.metadata.read_only),
        untrained_tokens=token_names(trainable.metadata.untrained, tokenizer),
    )


def _save_and_publish(
    run: TrainingRun, trainable: _TrainableModel, tokenizer: Tokenizer, summary: Trained
) -> None:
    """Save the trained adapter or model with its tokenizer and metadata, and publish the output.

    `run` must be open, and have trained to its end. `summary.tune` decides between an adapter and a
    whole model, and `summary` is stored for a rerun to return. Every process must call this. Rank 0
    writes, and the others wait for it.
    """
    from tokenmill.model.full_tuning import save_fully_tuned

    trainer = run.trainer
    network = trainable.network
    metadata = trainable.metadata
    gathered_weights = None
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # Each process holds a share.
        gathered_weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    if is_first_process():
        folder = run.out.staged
        if summary.tune == "full":
            save_fully_tuned(
                trainable.base,
                network,
                gathered_weights,
                tokenizer=tokenizer,
                metadata=metadata,
                folder=folder,
            )
            if summary.new_rows:
                saving.check_serving(folder)
        else:
            metadata.write(folder)
            saving.save_model(network, tokenizer, folder, gathered_weights)
        run.publish(summary)
    trainer.accelerator.wait_for_everyone()
