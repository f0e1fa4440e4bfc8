"""Save a model or an adapter with its tokenizer."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenmill.model import loading
from tokenmill.model.metadata import METADATA_FILE
from tokenmill.runner.output import Output
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files.configs import stop_ids
from tokenmill.tokenizer.files.names import DEFINING_FILES, GENERATION_FILE
from tokenmill.vocab.serving import Serving, where_it_runs

MODEL_CARD = "README.md"
# The base's card is kept, because its text may have terms of use that its metadata lacks.
ORIGINAL_CARD = "ORIGINAL_MODEL_CARD.md"
# The files that a loader would read as part of any model in the same folder.
_MODEL_FILES = (
    loading.ADAPTER_CONFIG,
    loading.ADAPTER_WEIGHTS,
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    METADATA_FILE,
    *DEFINING_FILES,
)


def model_output(path: str | Path, *, overwrite: bool, extra_files: Sequence[str] = ()) -> Output:
    """Return the `Output`, not yet open, for a folder that will hold a model or an adapter.

    Opening it is refused if a file of the user's has the name of a model's file, or of one of the
    `extra_files` that the command also writes.
    """
    return Output(path, overwrite=overwrite, reserved=[*_MODEL_FILES, ORIGINAL_CARD, *extra_files])


def save_model(network: Any, tokenizer: Tokenizer, folder: Path, state_dict: Any = None) -> None:
    """Save a model or an adapter in `folder`, with its tokenizer.

    The tokenizer's stop tokens are added to `network.generation_config`, because `generate` stops
    by that alone. A `state_dict` is saved in place of the network's own, which may be sharded.
    """
    generation_config = network.generation_config
    add_stop_tokens(generation_config, tokenizer)

    # transformers loads a temperature without do_sample, as many models have, but will not save it.
    # So it saves a blank generation config, and the real one is then written over that.
    network.generation_config = type(generation_config)()
    try:
        with loading.no_progress_bars():
            network.save_pretrained(folder, state_dict=state_dict, save_original_format=True)
    finally:
        network.generation_config = generation_config
    if (folder / GENERATION_FILE).exists():  # An adapter has none.
        generation_config.to_json_file(folder / GENERATION_FILE)
    tokenizer.save(folder)
    apply_umask(folder)


def add_stop_tokens(generation_config: Any, tokenizer: Tokenizer) -> None:
    """Add the tokenizer's stop tokens to transformers' `generation_config`, in place."""
    own_stops = stop_ids({"eos_token_id": generation_config.eos_token_id})
    stops = list(dict.fromkeys([*own_stops, *tokenizer.stop_ids]))
    if len(stops) == 1:
        generation_config.eos_token_id = stops[0]
    else:
        generation_config.eos_token_id = stops or None


def apply_umask(folder: Path) -> None:
    """Give the `*.safetensors` files directly in `folder` the permissions of any new file.

    safetensors makes them readable only by their owner.
    """
    # The umask itself cannot be read without changing it for all threads.
    sample = folder / ".mode"
    sample.touch()
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(sample, weights)
    sample.unlink()


def keep_users_model_card(out: Output) -> None:
    """Drop the staged model card if the open output has one of the user's."""
    if out.is_user_file(MODEL_CARD):
        (out.staged / MODEL_CARD).unlink(missing_ok=True)


def check_serving(folder: Path) -> Serving:
    """Return a report of which inference engines tokenize as the model saved in `folder` expects.

    It also prints a warning for those that would give other ids. `folder` must hold a whole model,
    not an adapter.
    """
    serving = where_it_runs(folder)
    serving.warn()
    return serving
