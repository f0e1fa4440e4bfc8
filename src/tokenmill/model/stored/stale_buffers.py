"""Find the buffers that old checkpoints store, but that transformers now computes or has removed.

They hold nothing that was learnt, and other readers may fail on them, as llama.cpp's converter does
on GPT-2's attention masks. transformers' own list of tensors to ignore cannot identify them, since
it also has real weights, such as those for multi-token prediction.
"""

from tokenmill.model.stored.model import StoredModel

# What GPT-2 and its descendants called their causal mask, of shape [1, 1, length, length].
_MASK_NAMES = ("bias", "causal_mask")
# The scalar that they gave to masked attention scores.
_MASK_VALUE_NAME = "masked_bias"


def stale_buffer_names(stored: StoredModel) -> set[str]:
    """Return the stored names of the tensors that a copy of the model should leave out.

    Those are the attention masks and the network's non-persistent buffers, such as
    `rotary_emb.inv_freq` and `position_ids`. A tensor that transformers loads is never one of them.
    """
    network = stored.network
    buffers = {name for name, _ in network.named_buffers(remove_duplicate=False)}
    non_persistent = buffers - network.state_dict().keys()
    # A buffer may have moved: each layer once had the `rotary_emb` that they now share.
    computed = {_module_and_attribute(name) for name in non_persistent}
    return {
        name
        for name, tensor in stored.unloaded_tensors().items()
        if _module_and_attribute(name) in computed or _is_attention_mask(name, tensor.shape)
    }


def _module_and_attribute(name: str) -> tuple[str, ...]:
    """Return the last two parts of a tensor's dotted name."""
    return tuple(name.split(".")[-2:])


def _is_attention_mask(name: str, shape: tuple[int, ...]) -> bool:
    """Return True if a tensor has the name and the shape of a causal mask, or of its fill value."""
    attribute = name.rpartition(".")[2]
    if attribute == _MASK_VALUE_NAME:
        return shape == ()
    return attribute in _MASK_NAMES and len(shape) == 4 and shape == (1, 1, shape[3], shape[3])
