"""transformers' `Trainer`, with a learning rate of their own for the new tokens' rows."""

from typing import Any

from transformers import Trainer


class RowsTrainer(Trainer):  # type: ignore[misc]
    def __init__(self, *, rows_learning_rate: float | None = None, **parts: Any) -> None:
        super().__init__(**parts)
        self._rows_learning_rate = rows_learning_rate

    def create_optimizer(self, *given: Any, **named: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*given, **named)
        if is_new and self._rows_learning_rate is not None:
            parameters = self.model.named_parameters()
            rows = {id(each): each for name, each in parameters if "trainable_tokens" in name}
            for group in optimizer.param_groups:
                group["params"] = [each for each in group["params"] if id(each) not in rows]
            optimizer.add_param_group(
                {"params": [*rows.values()], "lr": self._rows_learning_rate, "weight_decay": 0.0}
            )
        return optimizer
