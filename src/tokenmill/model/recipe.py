"""What decides a training run's weights, and the arguments for transformers' `Trainer`.

Every use of a private or renamed part of `TrainingArguments` is in this file.
"""

import dataclasses
import difflib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec

from tokenmill.core.errors import TokenmillError, require_choice, require_range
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
    "rows_learning_rate": (0, None),
    "seed": (0, 2**32 - 1),
}

# Arguments of `Trainer` that an option of ours sets, and those that a run depends on.
_OUR_FLAGS = {
    "output_dir": "--output",
    "max_steps": "--steps",
    "num_train_epochs": "--epochs",
    "per_device_train_batch_size": "--batch-size",
    "gradient_accumulation_steps": "--accumulate",
    "warmup_steps": "--warmup",
    "bf16": "--precision",
    "save_steps": "--save-every",
    **{name: flag_of(name) for name in ("learning_rate", "weight_decay", "seed")},
}
_FIXED = (
    "remove_unused_columns",
    "label_names",
    "prediction_loss_only",
    "label_smoothing_factor",
    "eval_strategy",
)
# These only watch a run or change its speed, so they may change when it resumes.
_NOT_IN_THE_RESULT = (
    *("report_to", "run_name", "project", "log", "disable_tqdm", "save_total_limit"),
    *("dataloader_num_workers", "gradient_checkpointing", "activation_checkpointing"),
)


class Schedule(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The steps of a run, which must not change when it resumes.

    A field with a default is left out while it has it, so that an earlier release's run resumes.
    """

    epochs: float
    steps: int | None
    batch_size: int
    accumulate: int
    learning_rate: float
    warmup: float
    weight_decay: float
    precision: str
    seed: int
    trainer_option: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name, None)) is not None:
                require_range(flag_of(name), value, least, most)


class Recipe(Schedule, frozen=True, kw_only=True):
    """The parameters of `train` that a resumed run must not change."""

    tune: Tune
    lora_rank: int
    lora_alpha: float
    lora_dropout: float
    val_rows: int
    rows_learning_rate: float | None = None
    keep_writable: bool = False

    def __post_init__(self) -> None:
        require_choice("--tune", self.tune, get_args(Tune))
        super().__post_init__()


def deciding_options(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Check the user's `--trainer-option`s, and return those that can change the weights."""
    from transformers import TrainingArguments

    known = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    for name in options:
        if name in _OUR_FLAGS:
            raise TokenmillError(f"In place of --trainer-option {name}, use {_OUR_FLAGS[name]}.")
        if name in _FIXED:
            raise TokenmillError(f"The loss depends on {name} as it is. Leave that option out.")
        if name not in known and not name.endswith("_checkpointing"):
            near = difflib.get_close_matches(name, known, 1)
            raise TokenmillError(
                f"transformers' TrainingArguments has no {name!r}. "
                + (f"Did you mean {near[0]}?" if near else "See its documentation for the names.")
            )
    return {k: options[k] for k in sorted(options) if not k.startswith(_NOT_IN_THE_RESULT)} or None


def recomputation_flag() -> str:
    """transformers' name for gradient checkpointing, which changed within version 5."""
    from transformers import TrainingArguments

    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    return "activation_checkpointing" if renamed else "gradient_checkpointing"


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def trainer_arguments(
    recipe: Schedule,
    checkpoints: Path,
    *,
    rows: int,
    save_every: int,
    options: Mapping[str, Any],
) -> Any:
    """`TrainingArguments` for `rows` training rows. Making them joins the other processes."""
    from transformers import TrainingArguments

    rows_a_step = recipe.batch_size * recipe.accumulate * process_count()
    planned = recipe.steps or math.ceil(recipe.epochs * math.ceil(rows / rows_a_step))
    bf16, on_cpu = loading.use_bf16(recipe.precision), loading.best_device() == "cpu"
    recompute = recomputation_flag()
    settings: dict[str, Any] = {
        "output_dir": str(checkpoints),
        "max_steps": planned,
        "per_device_train_batch_size": recipe.batch_size,
        "per_device_eval_batch_size": recipe.batch_size,
        "gradient_accumulation_steps": recipe.accumulate,
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": int(recipe.warmup * planned),
        "weight_decay": recipe.weight_decay,
        "bf16": bf16,
        "use_cpu": on_cpu,
        "ddp_backend": "gloo" if on_cpu and process_count() > 1 else None,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": loading.best_device() == "cuda",
        "remove_unused_columns": False,
        "label_names": ["labels"],
        "prediction_loss_only": True,
        "eval_strategy": "steps",
        "eval_steps": save_every,
        "save_steps": save_every,
        "save_total_limit": 2,
        "logging_steps": max(1, min(planned // _POINTS_IN_PLOT, 10)),
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
        "seed": recipe.seed,
    }
    settings[f"{recompute}_kwargs"] = {"use_reentrant": False}
    settings |= {recompute if k.endswith("_checkpointing") else k: v for k, v in options.items()}
    try:
        arguments = TrainingArguments(**settings)
    except (ValueError, TypeError, ImportError, OSError) as error:
        if not options:
            raise
        raise TokenmillError(
            f"transformers refuses a --trainer-option: {error}\nChange it, or leave it out."
        ) from error
    if arguments.n_gpu > 1:  # Trainer would copy the model to each, and the batch would grow.
        warn("Using one GPU. For more, start it with torchrun or accelerate launch.")
        arguments._n_gpu = 1
    return arguments
