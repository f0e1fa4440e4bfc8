"""Watch a `Trainer`: report progress, redraw the plot, and stop a run that has diverged."""

import math
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import log
from tokenmill.model.loss_plot import plot_losses

_SECONDS_BETWEEN_LINES = 10


class Monitor(TrainerCallback):  # type: ignore[misc]
    def __init__(self, plot: Path) -> None:
        self._plot = plot
        self.first_step = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.first_step = state.global_step
        self._started = self._last_line = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            control.should_log = True
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = False  # The result itself is about to be saved.

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        step = f"step {state.global_step:,} of {state.max_steps:,}"
        if not math.isfinite(logs.get("loss", 0)):
            raise TokenmillError(
                f"The loss is {logs['loss']} at {step}. Lower --learning-rate and pass --overwrite."
            )
        if not state.is_world_process_zero:
            return
        now = time.monotonic()
        if "eval_loss" in logs:
            log.info("%s: validation loss %.4f", step, logs["eval_loss"])
        elif "loss" in logs and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            pace = (now - self._started) / (state.global_step - self.first_step)
            left = pace * (state.max_steps - state.global_step)
            log.info("%s: loss %.4f, %.0f s left", step, logs["loss"], left)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            plot_losses(state.log_history, self._plot)
