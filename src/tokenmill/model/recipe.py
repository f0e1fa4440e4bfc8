"""Turn a run's options into transformers' `TrainingArguments`.

Every use of a private or renamed part of `TrainingArguments` is in this file.
"""

import dataclasses
import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.model import loading
from tokenmill.model.devices import best_device, process_count
from tokenmill.model.options import ScheduleOptions

# The loss is logged often enough to give the plot this many points, and at least every 10 steps.
_POINTS_IN_PLOT = 200
_MOST_STEPS_BETWEEN_LOGS = 10

# The arguments that one of tokenmill's own options sets.
_FLAG_FOR_ARGUMENT = {
    "output_dir": "--output",
    "max_steps": "--steps",
    "num_train_epochs": "--epochs",
    "per_device_train_batch_size": "--batch-size",
    "gradient_accumulation_steps": "--accumulate",
    "warmup_steps": "--warmup",
    "bf16": "--precision",
    "save_steps": "--save-every",
    "learning_rate": "--learning-rate",
    "weight_decay": "--weight-decay",
    "seed": "--seed",
}
# The arguments on which the computation of the loss depends.
_FIXED_ARGUMENTS = (
    "remove_unused_columns",
    "label_names",
    "prediction_loss_only",
    "label_smoothing_factor",
    "eval_strategy",
)
# Arguments that start like these only report on a run or change its speed. They are no part of the
# job, so they may change when it resumes.
_PREFIXES_OUTSIDE_JOB = (
    "report_to",
    "run_name",
    "project",
    "log",
    "disable_tqdm",
    "save_total_limit",
    "dataloader_num_workers",
    "gradient_checkpointing",
    "activation_checkpointing",
)


def trainer_options_in_job(trainer_options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Check the user's `TrainingArguments` keywords, and return those that can change the weights.

    Those that only affect logging or speed are left out, so that they may change when a run
    resumes. The result is sorted by name, and is None if it would be empty. Raises for a name that
    `TrainingArguments` lacks, or that tokenmill sets itself.
    """
    from transformers import TrainingArguments

    known = [field.name for field in dataclasses.fields(TrainingArguments) if field.init]
    for name in trainer_options:
        if flag := _FLAG_FOR_ARGUMENT.get(name):
            raise TokenmillError(f"In place of --trainer-option {name}, use {flag}.")
        if name in _FIXED_ARGUMENTS:
            raise TokenmillError(
                f"tokenmill's loss depends on its own setting of {name}. Leave that option out."
            )
        if name not in known and not is_checkpointing_option(name):
            advice = "See its documentation for the names."
            if similar := difflib.get_close_matches(name, known, n=1):
                advice = f"Did you mean {similar[0]}?"
            raise TokenmillError(f"transformers' TrainingArguments has no {name!r}. {advice}")
    in_job = {
        name: trainer_options[name]
        for name in sorted(trainer_options)
        if not name.startswith(_PREFIXES_OUTSIDE_JOB)
    }
    return in_job or None


def is_checkpointing_option(name: str) -> bool:
    """Return True if `name` turns gradient checkpointing on or off in any transformers version."""
    return name.endswith("_checkpointing")


def enable_gradient_checkpointing(arguments: Any) -> None:
    """Turn gradient checkpointing on in `arguments`, which are `TrainingArguments`."""
    setattr(arguments, _checkpointing_argument(), True)


def _checkpointing_argument() -> str:
    """Return transformers' name for gradient checkpointing, which changed within version 5."""
    from transformers import TrainingArguments

    if hasattr(TrainingArguments, "activation_checkpointing"):
        return "activation_checkpointing"
    return "gradient_checkpointing"


def trainer_arguments(
    schedule: ScheduleOptions,
    checkpoint_folder: Path,
    *,
    rows: int,
    save_every: int,
    options: Mapping[str, Any],
) -> Any:
    """Return the `TrainingArguments` for a run over `rows` training rows.

    A checkpoint and a validation come every `save_every` steps. `options` are all of the user's
    `--trainer-option`s, which override tokenmill's defaults. Under torchrun, this call joins the
    process group, so every process must make it.

    One process uses only one GPU, and warns if it sees more.
    """
    from transformers import TrainingArguments

    settings = _default_settings(schedule, checkpoint_folder, rows=rows, save_every=save_every)
    for name, value in options.items():
        if is_checkpointing_option(name):
            name = _checkpointing_argument()
        settings[name] = value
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


def planned_steps(steps: int | None, epochs: float, *, rows: int, rows_per_step: int) -> int:
    """Return the length of a run: `steps` if given, or else `epochs` passes over `rows` rows."""
    return steps or math.ceil(epochs * math.ceil(rows / rows_per_step))


def _default_settings(
    schedule: ScheduleOptions, checkpoint_folder: Path, *, rows: int, save_every: int
) -> dict[str, Any]:
    """Return the keywords for `TrainingArguments`, before the user's `--trainer-option`s.

    `rows` is the number of training rows in an epoch, and `save_every` is in steps.
    """
    rows_per_step = schedule.batch_size * schedule.accumulate * process_count()
    steps = planned_steps(schedule.steps, schedule.epochs, rows=rows, rows_per_step=rows_per_step)
    bf16 = loading.use_bf16(schedule.precision)
    device = best_device()
    return {
        "output_dir": str(checkpoint_folder),
        "max_steps": steps,
        "per_device_train_batch_size": schedule.batch_size,
        "per_device_eval_batch_size": schedule.batch_size,
        "gradient_accumulation_steps": schedule.accumulate,
        "learning_rate": schedule.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": int(schedule.warmup * steps),
        "weight_decay": schedule.weight_decay,
        "bf16": bf16,
        "use_cpu": device == "cpu",
        "ddp_backend": "gloo" if device == "cpu" and process_count() > 1 else None,
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": device == "cuda",
        "remove_unused_columns": False,
        "label_names": ["labels"],
        "prediction_loss_only": True,
        "eval_strategy": "steps",
        "eval_steps": save_every,
        "save_steps": save_every,
        "save_total_limit": 2,
        "logging_steps": max(1, min(steps // _POINTS_IN_PLOT, _MOST_STEPS_BETWEEN_LOGS)),
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
        "seed": schedule.seed,
        f"{_checkpointing_argument()}_kwargs": {"use_reentrant": False},
    }
