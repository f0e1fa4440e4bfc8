"""The next-token loss, from logits that exist only where there is loss, a chunk at a time.

A model's own loss holds a logit for every position and token, several times over: 5 GB for each
copy at 8,192 positions and 150,000 tokens. Here the model's head is given one position, and the
others are kept as hidden states. The head then reads those that have a label, in chunks, and the
backward pass makes each chunk's logits again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from tokenmill.core.progress import log
from tokenmill.model import embeddings

NO_LABEL = -100
LOGITS_A_CHUNK = 2**25


class Loss:
    """A causal model's loss, with the `read_only` tokens left out of the softmax."""

    def __init__(self, network: Any, read_only: Sequence[int] = ()) -> None:
        self._network, self._forward = network, network.forward
        self._read_only = torch.tensor(read_only, dtype=torch.int64)
        self._config = network.config.get_text_config()
        self._in_chunks: bool | None = None

    def install(self) -> None:
        """Make it the model's own, so that it runs inside DDP, FSDP and DeepSpeed."""

        @wraps(self._forward)
        def forward(*, labels: Any = None, num_items_in_batch: Any = None, **inputs: Any) -> Any:
            if labels is None:
                return self._forward(**inputs)
            total, output = self.summed(labels, **inputs)
            count = num_items_in_batch
            loss = total / ((labels[:, 1:] != NO_LABEL).sum() if count is None else count).clamp(1)
            if (balance := output.get("aux_loss")) is not None:  # of a mixture's experts
                loss = loss + getattr(self._config, "router_aux_loss_coef", 0) * balance
            return {"loss": loss}

        self._network.forward, self._network.accepts_loss_kwargs = forward, True

    def summed(self, labels: Any, **inputs: Any) -> tuple[Any, Any]:
        """The loss in nats, summed over the labels, and the model's output."""
        scored = (labels[:, 1:] != NO_LABEL).nonzero(as_tuple=True)
        targets = labels[:, 1:][scored]
        if self._in_chunks is not False:
            hidden, output = self.hidden_states(inputs)
            if self._in_chunks:
                return self.of_hidden_states(hidden[scored], targets), output
            log.info("This model's head needs all logits at once, which takes more memory.")
        output = self._forward(**inputs)
        return self._cross_entropy(output.logits[scored], targets), output

    def of_hidden_states(
        self, hidden: Any, targets: Any, head: Callable[[Any], Any] | None = None
    ) -> Any:
        """The summed loss of `targets`, each predicted from one row of `hidden`."""
        head = head or self._head()

        def of_chunk(states: Any, labels: Any) -> Any:
            return self._cross_entropy(self.finish(head(states)), labels)

        size = max(LOGITS_A_CHUNK // self._config.vocab_size, 1)
        *others, last = zip(hidden.split(size), targets.split(size), strict=True)
        # The last chunk's logits are the first that the backward pass needs, so they are kept.
        again = (checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in others)
        return sum(again) + of_chunk(*last)

    def _head(self) -> Any:
        head = self._network.get_output_embeddings()
        rows = embeddings.trainable_rows(head)
        if rows and set(rows.token_indices["default"]) <= set(self._read_only.tolist()):
            return rows.get_base_layer()  # PEFT would copy the whole matrix for rows not in use.
        return head

    def hidden_states(self, inputs: dict[str, Any]) -> tuple[Any, Any]:
        """What the head is given. The first call finds out whether `finish` fits this model."""
        head, seen = self._network.get_output_embeddings(), {}

        def one_position(states: Any) -> Any:
            seen["hidden"], seen["raw"] = states, plain_head(states[:, -1:])
            return seen["raw"].clone()

        plain_head = head.forward if self._head() is head else self._head()
        with _forward_replaced(head, one_position):
            output = self._forward(**inputs)
        if self._in_chunks is None:
            self._in_chunks = bool(seen) and _alike(self.finish(seen["raw"]), output.logits)
        return seen.get("hidden"), output

    def finish(self, logits: Any) -> Any:
        """What Cohere, Granite and Gemma do after their heads."""
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def _cross_entropy(self, logits: Any, targets: Any) -> Any:
        logits = logits.float()
        if len(self._read_only):
            logits = logits.index_fill(-1, self._read_only.to(logits.device), -torch.inf)
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


@contextmanager
def _forward_replaced(module: Any, forward: Callable[[Any], Any]) -> Iterator[None]:
    before, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = before


def _alike(ours: Any, theirs: Any) -> bool:
    same_shape = ours.shape == theirs.shape
    return bool(same_shape and torch.allclose(ours.float(), theirs.float(), 1e-6, 1e-6))
