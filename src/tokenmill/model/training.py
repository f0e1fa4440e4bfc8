"""`model train`: train a causal model on a tokenmill dataset, through transformers' `Trainer`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
import xxhash

from tokenmill.errors import TokenmillError, require_choice, require_extra, require_range
from tokenmill.model import loading, rows
from tokenmill.model.batches import Collator, TorchDataset
from tokenmill.model.loss_plot import plot_losses
from tokenmill.model.run_folder import RunFolder
from tokenmill.model.tuning import Tune, make_trainable
from tokenmill.progress import log, warn
from tokenmill.tokenizer import Tokenizer

_POINTS_IN_PLOT = 200
_MAY_CHANGE = {"output", "overwrite", "callbacks", "save_every", "gradient_checkpointing"}


class Trained(msgspec.Struct):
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


def train(
    model: str | Path,
    dataset: str | Path,
    output: str | Path,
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
    callbacks: Sequence[Any] = (),
) -> Trained:
    """Train `model` on `dataset`, with its loss masks and with packed documents kept apart.

    `tune` is `lora` (LoRA and the rows of new tokens), `rows` (those rows alone), `embeddings`
    (LoRA and all rows) or `full`. The output is an adapter, or with `full` a whole model.
    Every `save_every` steps come a checkpoint and the loss on `val_rows` validation rows.
    The same call again resumes, or does nothing if finished. `callbacks` go to `Trainer`.
    """
    settings = dict(locals())
    loading.require_training_libraries()
    require_extra("train", "matplotlib")
    _check_options(settings)
    loading.require_apart(Path(output), model, dataset)
    training, validation = TorchDataset(dataset), TorchDataset(dataset, "val", val_rows)
    if not len(training):
        raise TokenmillError(f"{dataset} has no training rows. Rebuild it with a smaller --val.")
    tokenizer = _shared_tokenizer(model, dataset)
    folder = RunFolder(Path(output), _identity(settings, training))
    if summary := folder.finished():
        return msgspec.convert(summary | {"output": str(output)}, Trained)

    if not len(validation):
        warn(f"{dataset} has no validation rows, so there will be no validation loss.")
    log.info("Loading %s", model)
    import torch
    from transformers import Trainer, TrainingArguments, set_seed
    from transformers.trainer_callback import PrinterCallback

    from tokenmill.model.monitor import Monitor

    # Joining the other processes comes after the check, and the first write after the joining.
    folder.check(overwrite=overwrite)
    rows_a_step = batch_size * accumulate * _process_count()
    planned = steps or math.ceil(epochs * math.ceil(len(training) / rows_a_step))
    bf16, on_cpu = loading.use_bf16(precision), loading.best_device() == "cpu"
    # The option was renamed within transformers 5.
    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    recompute = "activation_checkpointing" if renamed else "gradient_checkpointing"
    arguments = TrainingArguments(
        output_dir=str(folder.checkpoints),
        max_steps=planned,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        gradient_accumulation_steps=accumulate,
        learning_rate=learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=int(warmup * planned),
        weight_decay=weight_decay,
        bf16=bf16,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and _process_count() > 1 else None,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=loading.best_device() == "cuda",
        remove_unused_columns=False,
        label_names=["labels"],
        prediction_loss_only=True,
        eval_strategy="steps" if len(validation) else "no",
        eval_on_start=len(validation) > 0 and folder.last_checkpoint() is None,
        eval_steps=save_every,
        save_steps=save_every,
        save_total_limit=2,
        logging_steps=max(1, min(planned // _POINTS_IN_PLOT, 10)),
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        seed=seed,
        **{recompute: gradient_checkpointing, f"{recompute}_kwargs": {"use_reentrant": False}},
    )
    if arguments.n_gpu > 1:  # Trainer would copy the model to each, and the batch would grow.
        warn("Using one GPU. For more, start it with torchrun or accelerate launch.")
        arguments._n_gpu = 1
    set_seed(seed)
    network = loading.load_network(model, "bfloat16" if bf16 and tune != "full" else "float32")
    _check_fit(network, tokenizer, model, training.rows.seq_len)
    new_rows, caches = rows.new_rows(network, tokenizer), getattr(network.config, "use_cache", True)
    network = make_trainable(
        network, tune, new_rows, rank=lora_rank, alpha=lora_alpha, dropout=lora_dropout
    )
    with arguments.main_process_first(local=False):
        if arguments.should_save:
            folder.begin()
    checkpoint = folder.last_checkpoint()
    trainer = Trainer(
        model=network,
        args=arguments,
        data_collator=Collator(),
        train_dataset=training,
        eval_dataset=validation if len(validation) else None,
        callbacks=[*callbacks, monitor := Monitor(folder.plot)],
    )
    trainer.remove_callback(PrinterCallback)
    with torch.autocast(network.device.type, torch.bfloat16, enabled=bf16):
        _warn_if_documents_mix(network)
    if checkpoint and arguments.should_save:
        log.info("Resuming from %s", checkpoint.name)
    advice = "Pass --gradient-checkpointing, or lower --batch-size and raise --accumulate."
    with loading.no_progress_bars(), loading.memory_advice(advice):
        result = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    history = trainer.state.log_history
    val_losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    last_tenth = losses[-math.ceil(len(losses) / 10) :]
    trained = Trained(
        output=str(output),
        tune=tune,
        trained_parameters=trainer.get_num_trainable_parameters(),
        new_rows=len(new_rows),
        processes=arguments.world_size,
        steps=trainer.state.global_step,
        resumed_from_step=monitor.first_step,
        train_loss=sum(last_tenth) / len(last_tenth),
        val_loss_before=val_losses[0] if val_losses else None,
        val_loss=val_losses[-1] if val_losses else None,
        seconds=result.metrics["train_runtime"],
    )
    if arguments.should_save:
        network.config.use_cache = caches  # Trainer turned it off, which would slow generation.
        loading.save_model(network, tokenizer, folder.path)
        plot_losses(history, folder.plot)
        folder.finish(msgspec.to_builtins(trained), history)
    trainer.accelerator.wait_for_everyone()
    return trained


def _process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _check_options(options: dict[str, Any]) -> None:
    require_choice("--tune", options["tune"], get_args(Tune))
    for name, least, most in (
        ("epochs", 1e-6, 1e6),
        ("steps", 1, None),
        ("batch_size", 1, None),
        ("accumulate", 1, None),
        ("learning_rate", 0, None),
        ("warmup", 0, 1),
        ("weight_decay", 0, None),
        ("lora_rank", 1, None),
        ("lora_alpha", 0, None),
        ("lora_dropout", 0, 1),
        ("save_every", 1, None),
        ("val_rows", 0, None),
        ("seed", 0, 2**32 - 1),
    ):
        if options[name] is not None:
            require_range("--" + name.replace("_", "-"), options[name], least, most)


def _shared_tokenizer(model: str | Path, dataset: str | Path) -> Tokenizer:
    own, used = loading.load_tokenizer(model), Tokenizer.load(Path(dataset, "tokenizer"))
    if own.fingerprint != used.fingerprint:
        raise TokenmillError(
            f"{dataset} was made with another tokenizer ({used.vocab_size:,} tokens) than that of "
            f"{model} ({own.vocab_size:,} tokens). Rebuild it with -t {model}, or, if its "
            f"tokenizer extends the model's, run: tokenmill model resize {model} "
            f"-t {Path(dataset, 'tokenizer')} -o DIR"
        )
    return own


def _identity(options: dict[str, Any], training: TorchDataset) -> dict[str, Any]:
    """What decides the trained weights, with local inputs by content."""
    identity = {name: value for name, value in options.items() if name not in _MAY_CHANGE}
    content = msgspec.json.encode(
        [training.rows.seq_len, training.rows.manifest.files], order="sorted"
    )
    identity["dataset"] = xxhash.xxh3_128_hexdigest(content)
    identity["processes"] = _process_count()
    identity["model"] = str(options["model"])
    if (model := Path(options["model"])).is_dir():
        digest = xxhash.xxh3_128()
        for pattern in ("config.json", "*.safetensors", "pytorch_model*.bin"):
            for path in sorted(model.glob(pattern)):
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
        identity["model"] = digest.hexdigest()
    return identity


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
