"""A run of transformers' `Trainer` that owns an output folder, and resumes."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.core.errors import require_extra, require_range
from tokenmill.core.progress import log
from tokenmill.model import loading
from tokenmill.model.loss_plot import plot_losses
from tokenmill.model.recipe import Schedule, process_count, trainer_arguments
from tokenmill.runner.job import Job, is_first_process
from tokenmill.runner.output import Output
from tokenmill.tokenizer import Tokenizer

_HISTORY_FILE, _PLOT_FILE, _CARD_FILE, _EVENTS = "training.json", "loss.svg", "README.md", "runs"


class Run:
    """One training job. After `fit`, it has the `trainer`, its `first_step` and its `seconds`."""

    def __init__(self, output: str | Path, job: Job, tokenizer: Tokenizer, overwrite: bool) -> None:
        require_extra("train", "matplotlib")
        also = [_HISTORY_FILE, _PLOT_FILE, *tokenizer.files]
        self.out: Output = loading.model_output(output, overwrite=overwrite, also=also)
        # A model card or a plot is not worth training again, and checkpoints fit only their run.
        self.out.incidental, self.out.shares_work = (_CARD_FILE, _PLOT_FILE), False
        self._job, self.folder = job, self.out.kept / job.task_key(job.options)

    @contextmanager
    def open(
        self,
        inputs: Sequence[Any],
        schedule: Schedule,
        *,
        rows: int,
        save_every: int,
        options: Mapping[str, Any],
    ) -> Iterator[None]:
        """The first process takes charge of the output; the others look once they have joined."""
        require_range("--save-every", save_every, 1)
        out = self.out
        with out.open(self._job, inputs) if is_first_process() else nullcontext():
            if process_count() > 1 or not out.finished:
                self.arguments = trainer_arguments(
                    schedule,
                    self.folder / "checkpoints",
                    rows=rows,
                    save_every=save_every,
                    options=options,
                )
                with self.arguments.main_process_first(local=False):
                    if not is_first_process():
                        out.look(self._job)
                    elif not out.finished:
                        self._prepare()
            yield

    def _prepare(self) -> None:
        """Make the run's own folder, and let its checkpoints and its plot be seen in the output."""
        checkpoints, earlier, folder = self.out.root / "checkpoints", self.out.earlier, self.folder
        folder.mkdir(parents=True, exist_ok=True)
        # Release 7f576cd kept the checkpoints of an unfinished run in the output itself.
        unfinished = earlier and earlier.job == self._job and earlier.result is None
        if unfinished and checkpoints.is_dir() and not (folder / "checkpoints").exists():
            checkpoints.rename(folder / "checkpoints")
        for name in ("checkpoints", _PLOT_FILE):
            self.out.show(name, folder / name)

    def fit(
        self,
        network: Any,
        training: Any,
        validation: Any,
        collate: Any,
        advice: str,
        callbacks: Sequence[Any],
        rows_learning_rate: float | None = None,
    ) -> None:
        """Train to the end. `advice` says how to save memory."""
        from transformers import IntervalStrategy
        from transformers.trainer_callback import PrinterCallback

        from tokenmill.model.monitor import Monitor
        from tokenmill.model.trainer import RowsTrainer

        checkpoint, monitor = self.last_checkpoint(), Monitor(self.folder / _PLOT_FILE)
        self.arguments.eval_on_start = len(validation) > 0 and not checkpoint
        if not len(validation):
            self.arguments.eval_strategy, self.arguments.do_eval = IntervalStrategy.NO, False
        self.trainer = RowsTrainer(
            model=network,
            args=self.arguments,
            data_collator=collate,
            train_dataset=training,
            eval_dataset=validation if len(validation) else None,
            callbacks=[*callbacks, monitor],
            rows_learning_rate=rows_learning_rate,
        )
        self.trainer.remove_callback(PrinterCallback)
        if checkpoint and is_first_process():
            log.info("Resuming from %s", checkpoint.name)
        with loading.no_progress_bars(), loading.memory_advice(advice):
            result = self.trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        self.first_step: int = monitor.first_step
        self.seconds: float = result.metrics["train_runtime"]

    def last_checkpoint(self) -> Path | None:
        """The newest whole one: `Trainer` writes its state last."""
        steps = {}
        for state in self.folder.glob("checkpoints/checkpoint-*/trainer_state.json"):
            with suppress(ValueError, KeyError):
                steps[json.loads(state.read_bytes())["global_step"]] = state.parent
        return steps[max(steps)] if steps else None

    def _logged(self, name: str) -> list[float]:
        return [entry[name] for entry in self.trainer.state.log_history if name in entry]

    def val_losses(self) -> tuple[float | None, float | None]:
        """The first and the last."""
        losses = self._logged("eval_loss")
        return (losses[0], losses[-1]) if losses else (None, None)

    def final_loss(self) -> float:
        """The mean of the last tenth."""
        losses = self._logged("loss")
        last_tenth = losses[len(losses) * 9 // 10 :]
        return sum(last_tenth) / len(last_tenth)

    def publish(self, summary: msgspec.Struct) -> None:
        """Add the run's history to the staged model, and put it all in place."""
        out, history = self.out, self.trainer.state.log_history
        if out.is_users(_CARD_FILE):  # PEFT's blank card gives way to the user's
            (out.staged / _CARD_FILE).unlink(missing_ok=True)
        plot_losses(history, out.staged / _PLOT_FILE)
        record = {
            "settings": self._job.options,
            "summary": msgspec.to_builtins(summary),
            "history": history,
        }
        (out.staged / _HISTORY_FILE).write_text(json.dumps(record, indent=1))
        # TensorBoard writes among the checkpoints, which are about to go.
        if (events := self.folder / "checkpoints" / _EVENTS).is_dir():
            shutil.copytree(events, out.staged / _EVENTS)
        out.publish(summary)
