"""What a model remembers of its training, for the commands that use it later.

A whole model has it in its configuration. An adapter has none, so it gets a file.
"""

from pathlib import Path
from typing import Any

import msgspec

from tokenmill.model import embeddings, loading
from tokenmill.tokenizer import Tokenizer

_LISTING = "tokenmill_listing"


class Notes(msgspec.Struct):
    """The form of the listings that a model learnt, and the new tokens that it never writes."""

    listing: str | None = None
    read_only: list[int] = []

    @classmethod
    def of(cls, network: Any, tokenizer: Tokenizer) -> "Notes":
        new = embeddings.new_rows(network, tokenizer)
        suppressed = network.generation_config.suppress_tokens or []
        return cls(getattr(network.config, _LISTING, None), [i for i in suppressed if i in new])

    def put_in(self, network: Any, tokenizer: Tokenizer) -> None:
        if self.listing:
            setattr(network.config, _LISTING, self.listing)
        new, settings = embeddings.new_rows(network, tokenizer), network.generation_config
        others = [i for i in settings.suppress_tokens or [] if i not in new]
        settings.suppress_tokens = [*others, *self.read_only] or None

    @classmethod
    def read(cls, folder: Path) -> "Notes":
        path = folder / loading.NOTES_FILE
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        if self != Notes():
            (folder / loading.NOTES_FILE).write_bytes(msgspec.json.encode(self))

    def in_checkpoints(self) -> Any:
        """A callback for `Trainer`, so that a checkpoint can be merged as an adapter is."""
        from transformers import TrainerCallback

        def on_save(args: Any, state: Any, control: Any, **_: Any) -> None:
            if args.should_save:
                self.write(Path(args.output_dir, f"checkpoint-{state.global_step}"))

        callback = TrainerCallback()
        callback.on_save = on_save
        return callback


def notes_of(model: str | Path) -> Notes:
    """The notes of a model or an adapter, without loading it.

    Only an adapter's have `read_only`.
    """
    with loading.explained(model):
        if loading.is_adapter(model):
            return Notes.read(Path(model))
        from transformers import PreTrainedConfig

        return Notes(PreTrainedConfig.get_config_dict(str(model))[0].get(_LISTING))
