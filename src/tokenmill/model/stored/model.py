"""A model on disk, of which only the parts that a command changes are loaded."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings, loading
from tokenmill.model.architectures import Architecture, architectures_for
from tokenmill.model.stored.folder import local_folder
from tokenmill.model.stored.layout import Layout, TensorGroup
from tokenmill.model.stored.weight_files import FLOAT_TYPES, StoredTensor, WeightFiles
from tokenmill.model.token_tensors import token_tensors
from tokenmill.tokenizer.files.names import GENERATION_FILE


class QuantizedWeight(TokenmillError):
    """A weight would have to change, but is stored in a quantized form."""


class StoredModel:
    """A model's folder, and a network that stands for it.

    Attributes:
        name: The folder or hub name, as the user gave it.
        files: The files of its weights.
        network: A transformers model that cannot be run. Its vectors, and the tensors that are
            indexed by token id, have their stored values. Its other matrices are placeholders.
        layout: How the stored tensors give the network's.
        original_config: The config as it is stored, of the whole model if it is multimodal.
        config_ties_head: Whether that config gives a network with a tied head. Some classes never
            tie it, whatever `tie_word_embeddings` says.
        embedding: The file, type and shape of the input embeddings as they are stored.
    """

    def __init__(
        self, model: str | Path, *, architecture: Architecture | None = None, dtype: Any = None
    ) -> None:
        """Open a folder, or download a hub model NAME[@REVISION]. Raises if any weight is missing.

        Only the vectors and the tensors that are indexed by token id are loaded, so `network`
        cannot be run. Raises `QuantizedWeight` if one of the latter is stored quantized.

        Args:
            model: The folder or the hub name.
            architecture: The class of `network`. Default: the most complete one that fits.
            dtype: The torch type in which to load floating-point tensors. Default: the stored one.
        """
        self.name = model
        self._dtype = dtype
        self.original_config = loading.load_config(model)
        with loading.explain_load_errors(model):
            self.files = WeightFiles(local_folder(model))
            self._build([architecture] if architecture else architectures_for(self.original_config))
            self.config_ties_head = embeddings.is_tied(self.network)
            if (self.files.folder / GENERATION_FILE).is_file():
                self.network.generation_config = GenerationConfig.from_pretrained(self.files.folder)
            self._load_vectors_and_embeddings()
        embedding_name = self.require_unquantized(self.network.get_input_embeddings().weight)
        self.embedding = self.files.tensors[self.layout.groups[embedding_name].stored_names[0]]

    @property
    def is_quantized(self) -> bool:
        """Whether the config says that some of the weights are quantized."""
        configs = (self.original_config, self.original_config.get_text_config())
        return any(getattr(config, "quantization_config", None) for config in configs)

    def load(self, tensor: Any) -> None:
        """Give a parameter or a buffer of `network` its stored value, in place.

        Raises `QuantizedWeight` if it is stored quantized, and `TokenmillError` if it is missing or
        has another shape.

        A floating-point value is cast to the `dtype` that the model was opened with, if there is
        one.
        """
        name = self.require_unquantized(tensor)
        value = self.read(name)
        if value.shape != tensor.shape:
            raise TokenmillError(
                f"Cannot load the model {self.name}: its config.json gives {name} the shape "
                f"{list(tensor.shape)}, but it is stored as {list(value.shape)}."
            )
        if self._dtype and value.is_floating_point():
            value = value.to(self._dtype)
        tensor.data = value

    def assign(self, weights: Mapping[str, Any]) -> None:
        """Give `network` the values in `weights`, the state dict of a loaded copy of the model.

        The tensors keep the type that they have in `weights`, and share memory with those that are
        already on the CPU. Raises if one is missing, or has another shape.
        """
        for tensor, names in self._names.items():
            values = [weights[name] for name in names if name in weights]
            if not values or values[0].shape != tensor.shape:
                raise TokenmillError(f"{names[0]} does not match that of {self.name}.")
            tensor.data = values[0].detach().cpu()

    def read(self, name: str) -> Any:
        """Return the stored value of the network's tensor `name`, in its stored type."""
        group = self.layout.groups[name]
        return group.to_loaded(self.read_group(group), self.network)[name]

    def read_group(self, group: TensorGroup) -> dict[str, Any]:
        """Return the stored tensors of `group`, by their stored names."""
        return {name: self.files.read(name) for name in group.stored_names}

    def unloaded_tensors(self) -> dict[str, StoredTensor]:
        """Return the checkpoint's tensors that transformers does not load, by their names."""
        groups = set(self.layout.groups.values())
        loaded = {name for group in groups for name in group.stored_names}
        return {name: each for name, each in self.files.tensors.items() if name not in loaded}

    def require_unquantized(self, tensor: Any) -> str:
        """Return the name that `read` takes for a parameter or a buffer of `network`.

        Raises `QuantizedWeight` if it is stored quantized, and a plain `TokenmillError` if the
        checkpoint lacks it.
        """
        if name := self.readable_name(tensor):
            return name
        if self._is_missing(tensor):
            raise loading.missing_weights_error(self.name, self._names[tensor][:1])
        raise QuantizedWeight(
            f"{self._names[tensor][0]} must change, but {self.name} stores it in a quantized form. "
            "Use the model from before quantization, and quantize the result."
        )

    def readable_name(self, tensor: Any) -> str | None:
        """Return the name that `read` takes for a parameter or a buffer of `network`.

        It is a key of the state dict, which may differ from the name in the files. The result is
        None if the tensor is quantized, or if the checkpoint lacks it.
        """
        for name in self._names[tensor]:
            if group := self.layout.groups.get(name):
                types = {self.files.tensors[each].type_name for each in group.stored_names}
                if types <= FLOAT_TYPES.keys() or not tensor.is_floating_point():
                    return name
        return None

    def _build(self, candidates: list[Architecture]) -> None:
        """Set `network` and `layout` for the first of `candidates` whose weights are all stored.

        Raises `TokenmillError` if each lacks some weight, or if that network does not have one
        embedding matrix and one head.
        """
        for candidate in candidates:
            self.network = candidate.skeleton()
            self.layout = Layout(self.network, list(self.files.tensors))
            self._names: dict[Any, list[str]] = defaultdict(list)  # A tied weight has several.
            for name, tensor in self.network.state_dict(keep_vars=True).items():
                self._names[tensor].append(name)
            missing = self._missing_names()
            if not missing:
                loading.require_embeddings_and_head(self.network, self.name)
                return
        raise loading.missing_weights_error(self.name, missing)

    def _missing_names(self) -> list[str]:
        """Return the names of the network's tensors that the checkpoint needs, but lacks.

        Not needed are the tensors that transformers treats as optional.
        """
        return [
            names[0]
            for tensor, names in self._names.items()
            if self._is_missing(tensor) and not self.layout.is_optional(names[0])
        ]

    def _is_missing(self, tensor: Any) -> bool:
        """Return True if the checkpoint lacks `tensor`, a parameter or a buffer of `network`.

        A tied weight may be stored under any of its names. A quantized model's matrices give False,
        since each method of quantization has its own names for them.
        """
        if self.is_quantized and tensor.ndim >= 2:
            return False
        return not any(name in self.layout.groups for name in self._names[tensor])

    def _load_vectors_and_embeddings(self) -> None:
        """Load the small tensors and those that are indexed by token id.

        The small ones are those with fewer than two dimensions. A tied head that is stored with
        other values than the embeddings is untied.
        """
        for tensor in self._names:
            if tensor.ndim < 2 and self.readable_name(tensor):
                self.load(tensor)
        for each in token_tensors(self.network):
            if self.is_quantized or self.readable_name(each.tensor):
                self.load(each.tensor)
        # transformers does not tie a head that is stored with values of its own.
        head = self.network.get_output_embeddings()
        head_name = embeddings.module_name(self.network, head) + ".weight"
        if embeddings.is_tied(self.network) and head_name in self.layout.groups:
            stored_head = self.read(head_name).to(head.weight)
            if not torch.equal(stored_head, head.weight):
                embeddings.untie(self.network)
                head.weight.data = stored_head
