"""What decides a training run's weights, and the arguments for transformers' `Trainer`.

Every use of a private or renamed part of transformers is in this file.
"""

import math
import os
from pathlib import Path
from typing import Any, get_args

import msgspec

from tokenmill.core.errors import require_choice, require_range
from tokenmill.core.options import flag_of
from tokenmill.core.progress import warn
from tokenmill.model import loading
from tokenmill.model.tuning import Tune

_POINTS_IN_PLOT = 200
_RANGES: dict[str, tuple[float, float | None]] = {
    "epochs": (1e-6, 1e6),
    **dict.fromkeys(("steps", "batch_size", "accumulate", "lora_rank"), (1, None)),
    **dict.fromkeys(("learning_rate", "weight_decay", "lora_alpha", "val_rows"), (0, None)),
    **dict.fromkeys(("warmup", "lora_dropout"), (0, 1)),
    "seed": (0, 2**32 - 1),
}


class Recipe(msgspec.Struct, frozen=True):
    """The parameters of `train` that a resumed run must not change."""

    tune: Tune
    epochs: float
    steps: int | None
    batch_size: int
    accumulate: int
    learning_rate: float
    warmup: float
    weight_decay: float
    lora_rank: int
    lora_alpha: float
    lora_dropout: float
    precision: str
    val_rows: int
    seed: int

    def __post_init__(self) -> None:
        require_choice("--tune", self.tune, get_args(Tune))
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                require_range(flag_of(name), value, least, most)


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def trainer_arguments(
    recipe: Recipe,
    checkpoints: Path,
    *,
    rows: int,
    validates: bool,
    save_every: int,
    gradient_checkpointing: bool,
) -> Any:
    """`TrainingArguments` for `rows` training rows. Making them joins the other processes."""
    from transformers import TrainingArguments

    rows_a_step = recipe.batch_size * recipe.accumulate * process_count()
    planned = recipe.steps or math.ceil(recipe.epochs * math.ceil(rows / rows_a_step))
    bf16, on_cpu = loading.use_bf16(recipe.precision), loading.best_device() == "cpu"
    # The option was renamed within transformers 5.
    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    recompute = "activation_checkpointing" if renamed else "gradient_checkpointing"
    arguments = TrainingArguments(
        output_dir=str(checkpoints),
        max_steps=planned,
        per_device_train_batch_size=recipe.batch_size,
        per_device_eval_batch_size=recipe.batch_size,
        gradient_accumulation_steps=recipe.accumulate,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=int(recipe.warmup * planned),
        weight_decay=recipe.weight_decay,
        bf16=bf16,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and process_count() > 1 else None,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=loading.best_device() == "cuda",
        remove_unused_columns=False,
        label_names=["labels"],
        prediction_loss_only=True,
        eval_strategy="steps" if validates else "no",
        eval_steps=save_every,
        save_steps=save_every,
        save_total_limit=2,
        logging_steps=max(1, min(planned // _POINTS_IN_PLOT, 10)),
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        seed=recipe.seed,
        **{recompute: gradient_checkpointing, f"{recompute}_kwargs": {"use_reentrant": False}},
    )
    if arguments.n_gpu > 1:  # Trainer would copy the model to each, and the batch would grow.
        warn("Using one GPU. For more, start it with torchrun or accelerate launch.")
        arguments._n_gpu = 1
    return arguments
