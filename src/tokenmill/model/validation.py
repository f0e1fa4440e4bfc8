"""A `Trainer` whose validation loss is the mean over tokens, and not over batches.

transformers averages the batches' mean losses, which gives a token more weight in a batch with few
labels. With several processes, it also repeats rows to fill the last batch. Its result therefore
changes with the batch size and with the number of processes.
"""

from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader
from transformers import Trainer

from tokenmill.dataset.batch import IGNORED_LABEL


class TokenMeanTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `eval_loss` gives the same weight to each token that has a label.

    Batches must have unshifted `labels`, and the model must return its mean loss over them.
    """

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return this process's batches of `eval_dataset`, by default the trainer's own.

        Each row goes to one process. Under FSDP and DeepSpeed, all processes must run the model
        equally often, so one with too few batches gets a filler at the end.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        batches = self._batches_of_process(dataset, self.args.process_index)
        fillers = len(self._batches_of_process(dataset, 0)) - len(batches)
        return DataLoader(
            dataset, batch_sampler=batches + [[0]] * fillers, collate_fn=self.data_collator
        )

    def _batches_of_process(self, dataset: Any, rank: int) -> list[list[int]]:
        """Return the row numbers in each batch that process `rank` scores. Rank 0 has the most."""
        rows = range(rank, len(dataset), self.args.world_size)
        return list(BatchSampler(rows, self.args.per_device_eval_batch_size, drop_last=False))

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[None, None, None]:
        """Record a batch's summed loss and its number of labels, and give `Trainer` nothing."""
        inputs = self._prepare_inputs(inputs)
        label_count = (inputs["labels"][:, 1:] != IGNORED_LABEL).sum().float()
        with torch.no_grad(), self.compute_loss_context_manager():
            mean_loss = model(**inputs)["loss"].float()
        self._batch_totals.append(torch.stack([mean_loss * label_count, label_count]))
        return None, None, None

    def evaluation_loop(
        self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> Any:
        """Run `Trainer`'s loop, and add the loss per token over all processes to its metrics."""
        self._batch_totals: list[Any] = []
        output = super().evaluation_loop(
            dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs
        )
        own_batches = self._batches_of_process(dataloader.dataset, self.args.process_index)
        without_fillers = torch.stack(self._batch_totals)[: len(own_batches)]
        totals = self.accelerator.reduce(without_fillers.sum(0), reduction="sum")
        summed_loss, label_count = totals.tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = summed_loss / max(label_count, 1)
        return output
