"""Whether a training step will fit, worked out before the first one."""

import os
from typing import Any

import torch

# The rest is for the allocator's gaps, attention masks, and what a step holds for a moment.
_SHARE_TO_PLAN_WITH = 0.7
_SHORT, _LONG = 4, 8


def device_bytes(device: Any) -> int:
    """The memory that this process may count on."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // neighbours


def step_bytes(network: Any, tokens: int) -> int:
    """The weights, AdamW's state, and all that a batch of `tokens` keeps for its backward pass."""
    # A trained weight has a gradient and two moments.
    weights = sum(each.nbytes * (4 if each.requires_grad else 1) for each in network.parameters())
    short, long = (_kept_bytes(network, length) for length in (_SHORT, _LONG))
    return int(weights + tokens * (long - short) / (_LONG - _SHORT))


def is_tight(needed: int, available: int) -> bool:
    return needed > _SHARE_TO_PLAN_WITH * available


def _kept_bytes(network: Any, length: int) -> int:
    kept: dict[int, Any] = {}

    def keep(tensor: Any) -> None:
        storage = tensor.untyped_storage()  # Views share one, and holding it keeps its id unique.
        kept[id(storage)] = storage

    ids = torch.arange(length, device=network.device)[None]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        network.train()(input_ids=ids, labels=torch.full_like(ids, -100), use_cache=False)
    return sum(storage.nbytes() for storage in kept.values())
