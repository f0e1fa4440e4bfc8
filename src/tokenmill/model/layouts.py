"""Choose how a batch of packed rows is given to a model, so that each document sees only itself.

transformers has no one way that works for all models, and most ignore a wrong one silently. So
`choose_layout` tries the model on two short documents, and takes the first layout that separates
them.
"""

from enum import Enum
from typing import Any

import numpy as np
import torch

from tokenmill.core.progress import warn
from tokenmill.dataset.reader import Row
from tokenmill.model.attention import uses_flash_attention
from tokenmill.model.batches import Collator
from tokenmill.model.gradient_probe import token_influence
from tokenmill.tokenizer.files.model_config import mixes_packed_documents

# An influence this much smaller than another is only a kernel's rounding error.
_NEGLIGIBLE_SHARE = 1e-5
_TRIAL_DOCUMENT_TOKENS = 5


class Layout(Enum):
    """A way to give packed rows to a model.

    Attributes:
        ROWS: The rows as they are, with positions that restart. From those, transformers makes an
            attention mask.
        FLATTENED: One row without padding, with the documents' bounds. Flash attention needs that,
            and so do the GPU kernels of recurrent layers.
        UNPACKED: A row for each document. It works for any model, and costs some padding.
    """

    ROWS = "rows"
    FLATTENED = "flattened"
    UNPACKED = "unpacked"

    def collator(self) -> Collator:
        """Return the collator for this layout. For `UNPACKED`, the loss divides the rows later."""
        return Collator(flash_attention=self is Layout.FLATTENED)


def choose_layout(network: Any, *, packed: bool, can_run: bool) -> Layout:
    """Return the fastest layout in which `network` reads each document as it would read it alone.

    It warns if the result is `UNPACKED` because packed documents would see each other.

    The result is `ROWS` (as they are), `FLATTENED` (one row with the documents' bounds) or
    `UNPACKED` (a row for each document). A model whose positions do not start at 0, such as
    RoBERTa, always gets `UNPACKED`, without a warning.

    Args:
        network: A transformers model, or a `PeftModel` around one. A trial leaves it in eval mode.
        packed: Whether a row may hold several documents.
        can_run: Whether the model is whole on its device, so that it can be tried. Otherwise its
            class and its config decide, and a doubtful model is unpacked.
    """
    if _has_offset_positions(network):
        return Layout.UNPACKED  # The other layouts give positions that start at 0.
    if uses_flash_attention(network):
        candidates = [Layout.FLATTENED]
    elif packed:
        candidates = [Layout.ROWS, Layout.FLATTENED]
    else:
        candidates = []
    for layout in candidates:
        if _separates_in_trial(network, layout) if can_run else _is_plain_transformer(network):
            return layout
    if not packed:
        return Layout.ROWS
    warn(
        f"In a {network.config.model_type} model, a packed document could attend to those before "
        "it in its row, so each document is run in a row of its own. To avoid that extra work, "
        "build the dataset with --pack none."
    )
    return Layout.UNPACKED


def _has_offset_positions(network: Any) -> bool:
    """Return True if the model counts positions from after its padding id, as RoBERTa does."""
    return any(hasattr(each, "create_position_ids_from_input_ids") for each in network.modules())


def _is_plain_transformer(network: Any) -> bool:
    """Return True if tokens see each other only through transformers' common attention code."""
    return network.is_backend_compatible() and not mixes_packed_documents(network.config.to_dict())


def _separates_in_trial(network: Any, layout: Layout) -> bool:
    """Return True if, in `layout`, the start of a row's second document does not see the first.

    It runs `network` forward and backward on its device. A model that rejects the layout's
    arguments gives False.
    """
    length = _TRIAL_DOCUMENT_TOKENS
    ids = np.arange(1, 2 * length + 1)
    row = Row(ids=ids, loss_mask=np.ones(len(ids), bool), lengths=np.array([length, length]))
    inputs = {
        name: value.to(network.device) if torch.is_tensor(value) else value
        for name, value in layout.collator()([row]).items()
        if name != "labels"
    }
    try:
        influence, _ = token_influence(network, inputs, position=length + 1)
    except (ValueError, TypeError):  # The model takes no bounds, or lacks the kernels for them.
        return False
    return sum(influence[:length]) <= _NEGLIGIBLE_SHARE * sum(influence[length:])
