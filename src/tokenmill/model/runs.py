"""A run of transformers' `Trainer` that owns an output folder, and resumes after a kill.

1. `open` locks the output, and finds out whether this job has already finished there.
2. `fit` trains, from the job's last checkpoint if it has one. Checkpoints lie in a hidden folder
   that is named after the job, so that no other job resumes from them.
3. The command saves its model in `out.staged`.
4. `publish` adds the loss history and its plot, and moves it all into place.

Under torchrun every process takes the first two steps, and only rank 0 takes the last two.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.core.errors import require_range
from tokenmill.core.progress import log
from tokenmill.model import loading, saving
from tokenmill.model.devices import explain_out_of_memory, process_count
from tokenmill.model.loss_plot import plot_losses
from tokenmill.model.options import ScheduleOptions
from tokenmill.model.recipe import trainer_arguments
from tokenmill.runner.job import Job, is_first_process
from tokenmill.runner.ledger import save_json
from tokenmill.runner.output import Output
from tokenmill.tokenizer import Tokenizer

HISTORY_FILE = "training.json"
CHECKPOINT_FOLDER = "checkpoints"
# In the folder of an unfinished job: the location of its dataset, as a JSON string.
DATASET_FILE = "dataset.json"
_PLOT_FILE = "loss.svg"
_TENSORBOARD_FOLDER = "runs"

# A job of release a66fb29 lacks these options while they are unset. They are left out of the name
# of the job's folder too, so that a run which that release began still finds its checkpoints.
_HASHED_ONLY_WHEN_SET = (
    "trainer_option",
    "rows_learning_rate",
    "keep_writable",
    "freeze_untrained",
)


class TrainingRun:
    """One run of `train` or `distill`.

    Attributes:
        out: The output folder.
        job_folder: The hidden folder that holds this job's checkpoints until it is published.
        arguments: The `TrainingArguments`. `open` sets them, unless the job has finished.
        trainer: The `Trainer`. `fit` sets it, and the two below.
        first_step: The step of the checkpoint from which the run resumed, or 0.
        seconds: How long `fit` trained.
    """

    def __init__(
        self, output: str | Path, job: Job, tokenizer: Tokenizer, *, overwrite: bool
    ) -> None:
        """Prepare a resumable training run into the folder `output`, without writing anything.

        `job` identifies the run by its options and inputs, and only the same job resumes from its
        checkpoints. `tokenizer` is used only to reserve the names of its files in the folder.
        `overwrite` lets the run replace another job's result or unfinished work.
        """
        extra_files = [HISTORY_FILE, _PLOT_FILE, *tokenizer.files]
        self.out: Output = saving.model_output(output, overwrite=overwrite, extra_files=extra_files)
        # An edited model card or a lost plot is not worth training again.
        self.out.incidental = (saving.MODEL_CARD, saving.ORIGINAL_CARD, _PLOT_FILE)
        # Checkpoints fit only the job that made them.
        self.out.shares_work = False
        self._job = job
        self._dataset_location: str | None = None
        self.job_folder = self.out.kept / job_folder_name(job)

    @contextmanager
    def open(
        self,
        inputs: Sequence[Any],
        schedule: ScheduleOptions,
        *,
        rows: int,
        save_every: int,
        trainer_options: Mapping[str, Any],
    ) -> Iterator[None]:
        """Lock the output folder for the block, and store the `TrainingArguments` in `arguments`.

        Every process must call this. If the same job has already finished there,
        `self.out.finished` is set within the block, and `self.arguments` may not be. Without
        `overwrite`, it raises if the folder holds another job's result or unfinished work.

        Args:
            inputs: The local paths that the job reads, which the output must not overlap.
            schedule: The length of the run, its batch size and its optimizer's settings.
            rows: The number of training rows in an epoch.
            save_every: The steps between checkpoints.
            trainer_options: The user's own keywords for `TrainingArguments`.
        """
        require_range("--save-every", save_every, 1)
        out = self.out
        with out.open(self._job, inputs) if is_first_process() else nullcontext():
            # Making the arguments joins the process group, which even a finished job needs in
            # order to let the other processes look at the output after rank 0.
            if process_count() > 1 or not out.finished:
                self.arguments = trainer_arguments(
                    schedule,
                    self.job_folder / CHECKPOINT_FOLDER,
                    rows=rows,
                    save_every=save_every,
                    options=trainer_options,
                )
                with self.arguments.main_process_first(local=False):
                    if not is_first_process():
                        out.read_earlier(self._job)
                    elif not out.finished:
                        self._prepare_job_folder()
            yield

    def _prepare_job_folder(self) -> None:
        """Create the hidden folder for this run's checkpoints and loss plot.

        The output folder gets symbolic links to both. If an older release left checkpoints of the
        same job in the output folder itself, they are moved into the hidden one.
        """
        self.job_folder.mkdir(parents=True, exist_ok=True)
        checkpoints = self.job_folder / CHECKPOINT_FOLDER
        # Release 7f576cd kept the checkpoints of an unfinished run in the output itself.
        old_checkpoints = self.out.root / CHECKPOINT_FOLDER
        earlier = self.out.earlier
        is_unfinished = earlier and earlier.result is None and self._is_same_job(earlier.job)
        if is_unfinished and old_checkpoints.is_dir() and not checkpoints.exists():
            old_checkpoints.rename(checkpoints)
        for name in (CHECKPOINT_FOLDER, _PLOT_FILE):
            self.out.link_preview(name, self.job_folder / name)

    def _is_same_job(self, earlier: Job | None) -> bool:
        """Return True if `earlier` is this run's job, perhaps as an older release recorded it."""
        return earlier is not None and not self._job.differences(earlier)

    def record_dataset(self, location: str) -> None:
        """Record where the dataset is, so that `inspect` finds it during the run and after it."""
        self._dataset_location = location
        if is_first_process():
            save_json(self.job_folder / DATASET_FILE, location)

    def fit(
        self,
        network: Any,
        *,
        train_dataset: Any,
        val_dataset: Any,
        collate: Callable[[Any], dict[str, Any]],
        callbacks: Sequence[Any],
        memory_advice: str,
        rows_learning_rate: float | None = None,
    ) -> None:
        """Train `network` in place to the last step, from the last checkpoint if there is one.

        The datasets are map-style, and `collate` turns a list of their items into the network's
        keyword arguments. An empty `val_dataset` turns validation off. `memory_advice` is the
        sentence that the user gets if the GPU runs out of memory.

        `callbacks` are for transformers' `Trainer`. `rows_learning_rate` is a separate rate for
        PEFT's trainable token rows, and None means the common one. The run must be open.
        Afterwards, `self.trainer`, `self.first_step` and `self.seconds` are set.
        """
        import torch
        from transformers import IntervalStrategy
        from transformers.trainer_callback import PrinterCallback

        from tokenmill.model.callbacks import TrainingMonitor
        from tokenmill.model.trainer import RowsTrainer

        checkpoint = self.last_checkpoint()
        monitor = TrainingMonitor(self.job_folder / _PLOT_FILE)
        validates = len(val_dataset) > 0
        self.arguments.eval_on_start = validates and not checkpoint
        if not validates:
            self.arguments.eval_strategy = IntervalStrategy.NO
            self.arguments.do_eval = False
        self.trainer = RowsTrainer(
            model=network,
            args=self.arguments,
            data_collator=collate,
            train_dataset=train_dataset,
            eval_dataset=val_dataset if validates else None,
            callbacks=[*callbacks, monitor],
            rows_learning_rate=rows_learning_rate,
        )
        self.trainer.remove_callback(PrinterCallback)
        if checkpoint and is_first_process():
            log.info("Resuming from %s", checkpoint.name)
        resume_from = str(checkpoint) if checkpoint else None
        with loading.no_progress_bars(), explain_out_of_memory(memory_advice):
            try:
                result = self.trainer.train(resume_from_checkpoint=resume_from)
            except torch.OutOfMemoryError:
                # With nothing to resume, a run with a smaller batch must not need --overwrite.
                if is_first_process() and not self.last_checkpoint():
                    shutil.rmtree(self.job_folder, ignore_errors=True)
                raise
        self.first_step: int = monitor.first_step
        self.seconds: float = result.metrics["train_runtime"]

    def last_checkpoint(self) -> Path | None:
        """Return the folder of this job's newest complete checkpoint, or None if it has none."""
        return newest_checkpoint(self.job_folder / CHECKPOINT_FOLDER)

    def val_losses(self) -> tuple[float | None, float | None]:
        """Return the first and the last validation loss, or (None, None) without validation."""
        losses = self._logged("eval_loss")
        return (losses[0], losses[-1]) if losses else (None, None)

    def final_train_loss(self) -> float:
        """Return the mean of the last tenth of the logged training losses."""
        losses = self._logged("loss")
        last_tenth = losses[len(losses) * 9 // 10 :]
        return sum(last_tenth) / len(last_tenth)

    def _logged(self, key: str) -> list[float]:
        """Return every value that `Trainer` logged under `key`, oldest first."""
        return [entry[key] for entry in self.trainer.state.log_history if key in entry]

    def publish(self, summary: msgspec.Struct) -> None:
        """Move the model that was saved in `self.out.staged` into the output folder, as finished.

        `training.json`, `loss.svg` and any TensorBoard logs are added, and the checkpoints are
        deleted. `summary` is the command's result, which is stored for a rerun to return. Call this
        only on rank 0, after `fit` and while the run is still open.
        """
        out = self.out
        history = self.trainer.state.log_history
        saving.keep_users_model_card(out)
        plot_losses(history, out.staged / _PLOT_FILE)
        report: dict[str, Any] = {
            "settings": self._job.options,
            "summary": msgspec.to_builtins(summary),
            "history": history,
        }
        if self._dataset_location:
            report["dataset"] = self._dataset_location
        (out.staged / HISTORY_FILE).write_text(json.dumps(report, indent=1))
        # TensorBoard writes among the checkpoints, which are about to go.
        events = self.job_folder / CHECKPOINT_FOLDER / _TENSORBOARD_FOLDER
        if events.is_dir():
            shutil.copytree(events, out.staged / _TENSORBOARD_FOLDER)
        out.publish(summary)


def newest_checkpoint(folder: Path) -> Path | None:
    """Return the newest complete checkpoint in a folder of them, or None if it has none.

    That is the `checkpoint-*` subfolder with the highest step. `folder` need not exist.
    """
    checkpoint_by_step = {}
    # `Trainer` writes its state last, so a checkpoint is complete if that can be read.
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError, KeyError, FileNotFoundError):
            step = json.loads(state.read_bytes())["global_step"]
            checkpoint_by_step[step] = state.parent
    return checkpoint_by_step[max(checkpoint_by_step)] if checkpoint_by_step else None


def job_folder_name(job: Job) -> str:
    """Return the name of the folder for a job's checkpoints.

    It is a checksum of the command, its revision and its options, and for `model distill` of the
    tokenizer. The inputs are not included, so the name alone does not show that checkpoints fit.
    """
    options = dict(job.options)
    for name in _HASHED_ONLY_WHEN_SET:
        value = options.get(name)
        if value is None or value is False:
            options.pop(name, None)
    if job.command == "model train":
        # Its checkpoints depend on the dataset's ids, and not on the model's tokenizer files.
        job = msgspec.structs.replace(job, tokenizer="")
    return job.task_key(options)
