"""Write a changed copy of a stored model, one tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings, loading, saving
from tokenmill.model.architectures import is_placeholder, placeholder
from tokenmill.model.stored import configs
from tokenmill.model.stored.card import replace_model_card
from tokenmill.model.stored.folder import copy_other_files, outdated_tokenizer_files
from tokenmill.model.stored.layout import TensorGroup
from tokenmill.model.stored.model import StoredModel
from tokenmill.model.stored.stale_buffers import stale_buffer_names
from tokenmill.model.stored.weight_files import FLOAT_TYPES, StoredTensor
from tokenmill.tokenizer import Tokenizer

# For each module whose matrices are not loaded, the functions that change them in place.
Edits = Mapping[Any, Sequence[Callable[[], None]]]


def write_model(
    stored: StoredModel,
    tokenizer: Tokenizer,
    folder: Path,
    *,
    change: str,
    dtype: str | None = None,
    edits: Edits | None = None,
) -> None:
    """Copy a model into the empty `folder`, with the changes that were made to `stored.network`.

    The model card is replaced, and obsolete buffers are left out. All other tensors, files and
    configuration keys stay as they are. The weights are written as safetensors. Call it only once
    for each `stored`.

    Args:
        stored: The model.
        tokenizer: The tokenizer to save with it. Its stop tokens join the model's own.
        folder: Where to write.
        change: A sentence for the model card that says what was done.
        dtype: torch's name for the type to which to cast the weights. Default: their stored type. A
            tensor that is stored in a wider type than the embeddings keeps that type.
        edits: For each module whose matrices are not loaded, the functions that change them in
            place. They take no arguments. Each module is loaded, edited and released when its turn
            comes.
    """
    tensors = _ChangedTensors(stored, getattr(torch, dtype) if dtype else None, edits or {})
    stored.files.write_copy(folder, tensors.planned, tensors.value_of, stale_buffer_names(stored))

    outdated = outdated_tokenizer_files(loading.load_tokenizer(stored.name), tokenizer)
    copy_other_files(stored.files, outdated, folder)
    replace_model_card(folder, stored.name, change)
    network = stored.network
    untied = stored.config_ties_head and not embeddings.is_tied(network)
    configs.update_model_config(
        folder, original=stored.original_config, changed=network.config, untied=untied, dtype=dtype
    )
    saving.add_stop_tokens(network.generation_config, tokenizer)
    configs.update_generation_config(folder, network.generation_config)
    tokenizer.save(folder)


class _ChangedTensors:
    """The stored tensors that must be rewritten, whose values are computed on demand.

    Attributes:
        planned: The file, type and shape that each of them will have, by its stored name.
    """

    def __init__(self, stored: StoredModel, dtype: Any, edits: Edits) -> None:
        """Compare `stored.network` with its files, and list the tensors to rewrite in `planned`.

        `dtype` is the `torch.dtype` to cast to, or None to keep the stored types. `edits` maps
        modules whose matrices are not loaded to the functions that change them in place. Those run
        only when `value_of` needs their results.
        """
        self._stored = stored
        self._dtype = dtype
        self._edits = dict(edits)
        network = stored.network
        self._state = network.state_dict(keep_vars=True)
        self._edited_module_of = {
            tensor: module for module in edits for tensor in module.parameters()
        }
        # Values that are ready to write, by their stored names.
        self._ready: dict[str, Any] = {}
        # The results of edits that are not yet written, by their tensors in the network.
        self._edited: dict[Any, Any] = {}
        self._changed_group_of: dict[str, TensorGroup] = {}
        self.planned: dict[str, StoredTensor] = {}

        self._embedding = stored.embedding
        for group in dict.fromkeys(stored.layout.groups.values()):
            self._plan_group(group)
        self._plan_untied_head()
        self._plan_unloaded_embeddings()

    def value_of(self, stored_name: str) -> Any:
        """Return the new value of one of the `planned` tensors. Ask only once for each.

        The caller must cast it to the type in `planned`.
        """
        if stored_name not in self._ready:
            group = self._changed_group_of.get(stored_name)
            if group is None:  # Only its type changes.
                return self._stored.files.read(stored_name)
            self._ready |= self._stored_values(group)
        return self._ready.pop(stored_name)

    def _plan_group(self, group: TensorGroup) -> None:
        """Add the stored tensors of `group` to `planned`, if their values or their type change.

        A group is the stored tensors from which transformers makes one or more tensors of the
        network. If one of the latter has changed, the whole group is rewritten.
        """
        is_changed = any(self._is_changed(name) for name in group.loaded_names)
        for stored_name in group.stored_names:
            old = self._stored.files.tensors[stored_name]
            shape = old.shape
            if is_changed:
                self._changed_group_of[stored_name] = group
                if group.converter is None:
                    shape = self._state[group.loaded_names[0]].shape
            new = old.replace(dtype=self._new_dtype(old), shape=shape)
            if is_changed or new != old:
                self.planned[stored_name] = new

    def _new_dtype(self, old: StoredTensor) -> Any:
        """Return the torch type to which a stored tensor is cast, or None if it keeps its own.

        It keeps its own if no cast was asked for, if it is not a float of at least 16 bits, or if
        its type is wider than the stored embeddings'. So a router's float32 bias in a 16-bit
        checkpoint stays in float32.
        """
        if old.type_name not in FLOAT_TYPES:
            return None
        is_wider = old.item_size > self._embedding.item_size
        return None if is_wider else self._dtype

    def _is_changed(self, name: str) -> bool:
        """Return True if the network's tensor `name` differs from the stored one, or will do so.

        `name` is that in the state dict. A tensor of a module with edits always counts as changed,
        and any other that is not loaded never does. A different type alone is no change. Raises
        `TokenmillError` if the tensor has grown, and is one that transformers fuses, splits or
        permutes on loading.
        """
        tensor = self._state.get(name)
        if tensor in self._edited_module_of:
            return True
        if tensor is None or is_placeholder(tensor):
            return False
        old = self._stored.read(name)
        if old.shape != tensor.shape and self._stored.layout.groups[name].converter:
            raise TokenmillError(
                f"{self._stored.name} stores {name} in a layout that tokenmill cannot enlarge."
            )
        return not torch.equal(old.to(tensor), tensor)

    def _plan_untied_head(self) -> None:
        """Add the head or the embeddings to `planned`, if they were one tensor and are now two.

        The one that is added is the one that the checkpoint lacks.
        """
        network = self._stored.network
        if embeddings.is_tied(network):
            return
        for module in (network.get_input_embeddings(), network.get_output_embeddings()):
            name = embeddings.module_name(network, module) + ".weight"
            if name not in self._stored.layout.groups:
                stored_name = self._stored.layout.stored_name_for(name)
                self._ready[stored_name] = module.weight
                self.planned[stored_name] = self._embedding.replace(
                    dtype=self._dtype, shape=module.weight.shape
                )

    def _plan_unloaded_embeddings(self) -> None:
        """Add to `planned` the embeddings and heads that transformers ignores, with the new rows.

        The layers for multi-token prediction may have their own, and a server that loads them
        expects the config's vocabulary size.
        """
        network = self._stored.network
        old_rows = self._embedding.shape[0]
        if embeddings.row_count(network) <= old_rows:
            return
        for name, old in self._stored.unloaded_tensors().items():
            if old.shape != self._embedding.shape:
                continue
            is_head = "head" in name
            source = network.get_output_embeddings() if is_head else network.get_input_embeddings()
            rows = self._stored.files.read(name)
            self._ready[name] = torch.cat([rows, source.weight.data[old_rows:].to(rows)])
            self.planned[name] = old.replace(shape=self._ready[name].shape)

    def _stored_values(self, group: TensorGroup) -> dict[str, Any]:
        """Return the new values of the stored tensors of `group`, by their stored names.

        It runs any edits of the group's modules, and uses up their results. So call it only once
        for each group.
        """
        values = {}
        for name in group.loaded_names:
            tensor = self._state[name]
            if tensor in self._edited_module_of:
                self._run_edits(self._edited_module_of[tensor])
            value = self._edited.pop(tensor, tensor.data)
            if not is_placeholder(value):
                values[name] = value
        if group.converter is None:
            return dict.fromkeys(group.stored_names, values[group.loaded_names[0]])
        return group.to_stored(values, self._stored.read_group(group), self._stored.network)

    def _run_edits(self, module: Any) -> None:
        """Load the matrices of `module`, run its edits, and move the results to `_edited`.

        The module gets its placeholders back. A second call for the same module does nothing.
        """
        if module not in self._edits:
            return
        matrices = [tensor for tensor in module.parameters() if is_placeholder(tensor)]
        for tensor in matrices:
            self._stored.load(tensor)
        for edit in self._edits.pop(module):
            edit()
        for tensor in matrices:
            self._edited[tensor] = tensor.data
            tensor.data = placeholder(tensor)
