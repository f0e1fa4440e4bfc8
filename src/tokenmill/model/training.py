"""`model train`: train a causal model on a tokenmill dataset, through transformers' `Trainer`."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill.core.errors import TokenmillError, require_extra, require_range
from tokenmill.core.hashing import checksum
from tokenmill.core.options import Flag, OutputFolder, select
from tokenmill.core.progress import log, warn
from tokenmill.dataset.reader import Dataset
from tokenmill.model import embeddings, loading
from tokenmill.model.batches import Collator, TorchDataset
from tokenmill.model.loss_plot import plot_losses
from tokenmill.model.recipe import Recipe, process_count, trainer_arguments
from tokenmill.model.tuning import Tune, make_trainable
from tokenmill.runner.job import Job, is_first_process
from tokenmill.runner.output import Output
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.habits import as_trained, with_bos

_HISTORY_FILE, _PLOT_FILE, _CARD_FILE = "training.json", "loss.svg", "README.md"


class _Sources(msgspec.Struct):
    """What a run starts from: local inputs by their content, so that they may move."""

    model: str
    dataset: str
    processes: int

    @classmethod
    def of(cls, model: str | Path, rows: Dataset) -> "_Sources":
        content = msgspec.json.encode([rows.seq_len, rows.manifest.files], order="sorted")
        return cls(loading.weights_version(model), checksum([content]), process_count())


class Trained(msgspec.Struct):
    """How a training run ended. `train_loss` is the mean of its last tenth."""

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

    def describe(self) -> str:
        several = f", on {self.processes} processes" if self.processes > 1 else ""
        resumed = f", resuming from step {step:,}" if (step := self.resumed_from_step) else ""
        lines = [
            f"Wrote {self.output}: {'a whole model' if self.tune == 'full' else 'an adapter'}, "
            f"with its loss in loss.svg.",
            f"Trained {self.trained_parameters:,} parameters ({self.new_rows:,} new rows) "
            f"to step {self.steps:,} in {self.seconds:,.0f} s{several}{resumed}.",
            f"Training loss at the end: {self.train_loss:.4f}",
        ]
        if self.val_loss is not None:
            lines.append(f"Validation loss: {self.val_loss_before:.4f} -> {self.val_loss:.4f}")
        return "\n".join(lines)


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
    warmup: float = 0.05,
    weight_decay: float = 0.01,
    lora_rank: int = 8,
    lora_alpha: float = 32.0,
    lora_dropout: float = 0.05,
    precision: loading.Precision = "auto",
    gradient_checkpointing: bool = False,
    save_every: int = 200,
    val_rows: int = 256,
    seed: int = 0,
    overwrite: bool = False,
    callbacks: Annotated[Sequence[Any], Flag(python_only=True)] = (),
) -> Trained:
    """Train a model on a dataset, with its loss masks and with packed documents kept apart.

    The same call again resumes, or does nothing if it finished. For several processes, run
    `torchrun --nproc-per-node N -m tokenmill model train`.

    >>> train("out/resized", "out/pairs", "out/adapter", epochs=2).val_loss

    Args:
        model: A causal model's hub name or folder.
        dataset: A tokenmill dataset.
        output: The folder to write: an adapter, or with `full` a whole model.
        tune: `lora` is LoRA and the new tokens' rows; `rows` is those alone; `embeddings` is LoRA
            and all rows; `full` is every weight.
        epochs: Passes over the training rows.
        steps: Steps, in place of `epochs`.
        batch_size: Rows at once, in each process.
        accumulate: Batches that make one step.
        learning_rate: The peak of a cosine schedule.
        warmup: The share of steps before the peak.
        weight_decay: AdamW's weight decay.
        lora_rank: The rank of each update.
        lora_alpha: Updates are scaled by alpha / rank.
        lora_dropout: Dropout on the input of each update.
        precision: `auto` is bf16 on a GPU that has it, else fp32.
        gradient_checkpointing: Spend time to save memory.
        save_every: Steps between checkpoints, and between validations.
        val_rows: Validate on at most so many rows.
        seed: The seed of every random choice.
        overwrite: Replace the output of a different run, once the new one is whole.
        callbacks: More callbacks for transformers' `Trainer`.
    """
    recipe = select(Recipe, locals())
    loading.require_training_libraries()
    require_extra("train", "matplotlib")
    require_range("--save-every", save_every, 1)
    training, validation = TorchDataset(dataset), TorchDataset(dataset, "val", val_rows)
    if training.rows.manifest.paired:
        raise TokenmillError(
            f"{dataset} holds preference pairs, and this would train the rejected answers too. "
            "Export it to a DPO trainer, or build the chosen answers with `tokenmill sft --chosen`."
        )
    if not len(training):
        raise TokenmillError(f"{dataset} has no training rows. Rebuild it with a smaller --val.")
    used = training.rows.load_tokenizer()
    tokenizer = _tokenizer_to_serve(model, used, training.rows)
    also = [_HISTORY_FILE, _PLOT_FILE, *tokenizer.files]
    out = loading.model_output(output, overwrite=overwrite, also=also)
    # Neither a model card nor a plot is worth training again, and checkpoints fit only their run.
    out.incidental, out.shares_work = (_CARD_FILE, _PLOT_FILE), False
    job = Job.of("model train", recipe, _Sources.of(model, training.rows))
    folder = out.kept / job.task_key(job.options)
    # The first process takes charge of the output, and the others look at it once they have joined.
    with out.open(job, local_paths(model, dataset)) if is_first_process() else nullcontext():
        if process_count() > 1 or not out.finished:
            arguments = trainer_arguments(
                recipe,
                folder / "checkpoints",
                rows=len(training),
                validates=len(validation) > 0,
                save_every=save_every,
                gradient_checkpointing=gradient_checkpointing,
            )
            with arguments.main_process_first(local=False):
                if not is_first_process():
                    out.look(job)
                elif not out.finished:
                    _prepare(out, job, folder)
        if out.finished:
            return msgspec.convert(out.finished.result | {"output": str(output)}, Trained)
        if not len(validation):
            warn(f"{dataset} has no validation rows, so there will be no validation loss.")
        network, new_rows = _load_trainable(
            model, used, recipe, arguments.bf16, training.rows.seq_len
        )
        trainer, first_step, seconds = _fit(
            network, arguments, training, validation, callbacks, folder
        )
        trained = _summarise(trainer, str(output), tune, len(new_rows), first_step, seconds)
        if is_first_process():
            history = trainer.state.log_history
            loading.save_model(network, tokenizer, out.staged)
            if out.is_users(_CARD_FILE):  # PEFT's blank card gives way to the user's
                (out.staged / _CARD_FILE).unlink(missing_ok=True)
            plot_losses(history, out.staged / _PLOT_FILE)
            record = {
                "settings": job.options,
                "summary": msgspec.to_builtins(trained),
                "history": history,
            }
            (out.staged / _HISTORY_FILE).write_text(json.dumps(record, indent=1))
            out.publish(trained)
        trainer.accelerator.wait_for_everyone()
    return trained


def _prepare(output: Output, job: Job, folder: Path) -> None:
    """Make the run's own `folder`, and let its checkpoints and its plot be seen in the output."""
    checkpoints, earlier = output.root / "checkpoints", output.earlier
    folder.mkdir(parents=True, exist_ok=True)
    # Release 7f576cd kept the checkpoints of an unfinished run in the output itself.
    unfinished = earlier and earlier.job == job and earlier.result is None
    if unfinished and checkpoints.is_dir() and not (folder / "checkpoints").exists():
        checkpoints.rename(folder / "checkpoints")
    for name in ("checkpoints", _PLOT_FILE):
        output.show(name, folder / name)


def _load_trainable(
    model: str | Path, tokenizer: Tokenizer, recipe: Recipe, bf16: bool, seq_len: int
) -> tuple[Any, range]:
    """The model as it is to be trained, and the rows of its new tokens."""
    from transformers import set_seed

    log.info("Loading %s", model)
    set_seed(recipe.seed)
    network = loading.load_network(
        model, "bfloat16" if bf16 and recipe.tune != "full" else "float32"
    )
    _check_fit(network, tokenizer, model, seq_len)
    new_rows = embeddings.new_rows(network, tokenizer)
    lora = recipe.lora_rank, recipe.lora_alpha, recipe.lora_dropout
    return make_trainable(network, recipe.tune, new_rows, *lora), new_rows


def _fit(
    network: Any,
    arguments: Any,
    training: TorchDataset,
    validation: TorchDataset,
    callbacks: Sequence[Any],
    folder: Path,
) -> tuple[Any, int, float]:
    """Train to the end. Returns the `Trainer`, the step that it began at, and its seconds."""
    import torch
    from transformers import Trainer
    from transformers.trainer_callback import PrinterCallback

    from tokenmill.model.monitor import Monitor

    checkpoint, caches = _last_checkpoint(folder), getattr(network.config, "use_cache", True)
    arguments.eval_on_start = len(validation) > 0 and checkpoint is None
    trainer = Trainer(
        model=network,
        args=arguments,
        data_collator=Collator(),
        train_dataset=training,
        eval_dataset=validation if len(validation) else None,
        callbacks=[*callbacks, monitor := Monitor(folder / _PLOT_FILE)],
    )
    trainer.remove_callback(PrinterCallback)
    with torch.autocast(network.device.type, torch.bfloat16, enabled=arguments.bf16):
        _warn_if_documents_mix(network)
    if checkpoint and is_first_process():
        log.info("Resuming from %s", checkpoint.name)
    advice = "Pass --gradient-checkpointing, or lower --batch-size and raise --accumulate."
    with loading.no_progress_bars(), loading.memory_advice(advice):
        result = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    network.config.use_cache = caches  # Trainer turned it off, which would slow generation.
    return trainer, monitor.first_step, result.metrics["train_runtime"]


def _last_checkpoint(folder: Path) -> Path | None:
    """The newest whole one: `Trainer` writes its state last."""
    steps = {}
    for state in folder.glob("checkpoints/checkpoint-*/trainer_state.json"):
        with suppress(ValueError, KeyError):
            steps[json.loads(state.read_bytes())["global_step"]] = state.parent
    return steps[max(steps)] if steps else None


def _summarise(
    trainer: Any, output: str, tune: str, new_rows: int, first_step: int, seconds: float
) -> Trained:
    history = trainer.state.log_history
    val_losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    last_tenth = losses[-math.ceil(len(losses) / 10) :]
    return Trained(
        output=output,
        tune=tune,
        trained_parameters=trainer.get_num_trainable_parameters(),
        new_rows=new_rows,
        processes=trainer.args.world_size,
        steps=trainer.state.global_step,
        resumed_from_step=first_step,
        train_loss=sum(last_tenth) / len(last_tenth),
        val_loss_before=val_losses[0] if val_losses else None,
        val_loss=val_losses[-1] if val_losses else None,
        seconds=seconds,
    )


def _tokenizer_to_serve(model: str | Path, used: Tokenizer, rows: Dataset) -> Tokenizer:
    """The model's own, with the BOS, the stop tokens and the templates that the rows have."""
    own, dataset, chats = loading.load_tokenizer(model), rows.folder, rows.manifest.masked
    if not own.has_ids_of(used):
        raise TokenmillError(
            f"{dataset} was made with another tokenizer ({used.vocab_size:,} tokens) than that of "
            f"{model} ({own.vocab_size:,} tokens). Rebuild it with -t {model}, or, if its "
            f"tokenizer extends the model's, run: tokenmill model resize {model} "
            f"-t {Path(dataset, 'tokenizer')} -o DIR"
        )
    own = with_bos(own, next(map(used.id_to_token, used.prefix_ids), None))
    stops = {token: i for i in used.stop_ids if (token := used.id_to_token(i))}
    templates = used.chat_templates if chats else {}
    keep_eos = not templates and "eos_token" in str(own.chat_template)
    return as_trained(own, templates, stops, keep_eos=keep_eos)


def _check_fit(network: Any, tokenizer: Tokenizer, model: str | Path, seq_len: int) -> None:
    loading.require_rows_for(network, tokenizer, model)
    if (context := loading.context_length(network)) and seq_len > context:
        raise TokenmillError(
            f"The dataset's rows have {seq_len:,} tokens, and {model} takes {context:,}. "
            f"Run: tokenmill repack DATASET -o DIR --seq-len {context}"
        )


def _warn_if_documents_mix(network: Any) -> None:
    """Some architectures ignore `position_ids` without a word, so try it."""
    import torch

    ids = torch.tensor([[1, 2, 5, 6], [3, 4, 5, 6]], device=network.device)
    positions = torch.tensor([[0, 1, 0, 1]] * 2, device=network.device)
    with torch.no_grad():
        logits = network.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits
    if not torch.allclose(logits[0, 2:], logits[1, 2:], atol=1e-4, rtol=1e-3):
        warn(
            f"A {network.config.model_type} model lets each document of a row see those before "
            "it. To keep samples apart, build the dataset with sft --pack none."
        )
