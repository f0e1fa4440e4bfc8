"""transformers' `Trainer`, with a separate learning rate for the new tokens' embedding rows."""

from typing import Any

from tokenmill.model import sharding
from tokenmill.model.validation import TokenMeanTrainer


class RowsTrainer(TokenMeanTrainer):
    """A `Trainer` that trains PEFT's trainable token rows at `rows_learning_rate`, if given."""

    def __init__(self, *, rows_learning_rate: float | None = None, **kwargs: Any) -> None:
        """Set up a `Trainer` with its usual keyword arguments, `kwargs`.

        `rows_learning_rate` is the peak rate for PEFT's trainable token rows, or None for the
        common one.
        """
        super().__init__(**kwargs)
        self._rows_learning_rate = rows_learning_rate
        if self.is_fsdp_enabled:
            # `prepare` is where `Trainer` has the model sharded.
            prepare = self.accelerator.prepare

            def prepare_with_tied_rows(*objects: Any, **options: Any) -> Any:
                with sharding.tied_rows_in_root_unit(self.model):
                    return prepare(*objects, **options)

            self.accelerator.prepare = prepare_with_tied_rows

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Return `Trainer`'s optimizer, with PEFT's trainable token rows in a group of their own.

        That parameter group has `rows_learning_rate` and no weight decay. If that rate is None, or
        the optimizer already exists, the optimizer is returned as it is.
        """
        already_created = self.optimizer is not None
        optimizer = super().create_optimizer(*args, **kwargs)
        if already_created or self._rows_learning_rate is None:
            return optimizer
        # Parameters are found by identity, since `==` on tensors compares their elements.
        rows_by_id = {
            id(parameter): parameter
            for name, parameter in self.model.named_parameters()
            if "trainable_tokens" in name
        }
        for group in optimizer.param_groups:
            group["params"] = [each for each in group["params"] if id(each) not in rows_by_id]
        optimizer.add_param_group(
            {"params": [*rows_by_id.values()], "lr": self._rows_learning_rate, "weight_decay": 0.0}
        )
        return optimizer
