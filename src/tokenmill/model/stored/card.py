"""Write the model card of a changed model, since its base's card describes another model."""

import re
from pathlib import Path
from typing import Any

import msgspec
import yaml
from huggingface_hub import metadata_load, metadata_save

from tokenmill.model import loading
from tokenmill.model.saving import MODEL_CARD, ORIGINAL_CARD

# The metadata that stays true of a changed model.
_INHERITED_KEYS = ("license", "license_name", "license_link", "library_name", "pipeline_tag")
_HISTORY_KEY = "tokenmill"
_END_OF_METADATA = "\n---\n"
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_~<>\[\]&#]")


class _History(msgspec.Struct):
    """How a model was made. A card's metadata holds it, so that the next command can add to it.

    Attributes:
        base: The hub name or the folder name of the model that the first change was made to.
        changes: A sentence for each change, in order.
    """

    base: str
    changes: list[str]


def replace_model_card(folder: Path, base: str | Path, change: str) -> None:
    """Write a card in `folder` that names the base model, its licence and what was done to it.

    Args:
        folder: The new model's folder, into which the base's files have been copied. The base's
            card is moved to `ORIGINAL_CARD`, unless tokenmill wrote it and nobody has edited it.
        base: The base's folder or hub name. If it is a folder that tokenmill wrote, the new card
            names that model's own base, and lists the changes of both.
        change: A sentence in Markdown that says what was done.
    """
    card = folder / MODEL_CARD
    base_metadata = _read_metadata(card)
    metadata = {key: base_metadata[key] for key in _INHERITED_KEYS if key in base_metadata}

    history = _history_in(base_metadata)
    if card.exists() and not (history and _is_unedited(card, history)):
        _keep_as_original(card)

    # The hub refuses a card whose `base_model` is not a hub name, so a folder is never put there.
    if not Path(base).is_dir():
        history = _History(str(base), [])
        metadata["base_model"], _ = loading.hub_source(base)
    elif history is None:
        history = _History(Path(base).resolve().name, [])
    elif "base_model" in base_metadata:
        metadata["base_model"] = base_metadata["base_model"]
    history.changes.append(change)
    metadata[_HISTORY_KEY] = msgspec.to_builtins(history)

    card.write_text(_card_text(history, (folder / ORIGINAL_CARD).exists()), "utf-8")
    metadata_save(card, metadata)


def _is_unedited(card: Path, history: _History) -> bool:
    """Return True if the text of `card` is just what tokenmill writes for this `history`."""
    _, _, text = card.read_text("utf-8").partition(_END_OF_METADATA)
    return text == _card_text(history, card.with_name(ORIGINAL_CARD).exists())


def _keep_as_original(card: Path) -> None:
    """Copy `card` to the start of the `ORIGINAL_CARD` beside it, above any older cards there."""
    original = card.with_name(ORIGINAL_CARD)
    cards = [path.read_bytes() for path in (card, original) if path.exists()]
    original.write_bytes(b"\n\n".join(cards))


def _read_metadata(card: Path) -> dict[str, Any]:
    """Return the YAML metadata of a card. It is empty if the card is missing or malformed."""
    try:
        return metadata_load(card) or {}
    except (FileNotFoundError, ValueError, yaml.YAMLError):
        return {}


def _history_in(metadata: dict[str, Any]) -> _History | None:
    """Return the history in a card's metadata, or None if tokenmill did not write that card."""
    try:
        return msgspec.convert(metadata.get(_HISTORY_KEY), _History)
    except msgspec.ValidationError:
        return None


def _card_text(history: _History, has_original_card: bool) -> str:
    """Return the Markdown of a card, without its metadata."""
    name_on_one_line = " ".join(history.base.split())
    base = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", name_on_one_line)
    lines = [
        f"# A model derived from {base}",
        "",
        f"This model was made from {base} with tokenmill:",
        "",
        *(f"{number}. {change}" for number, change in enumerate(history.changes, 1)),
        "",
        "See the base model's licence for the terms of use.",
    ]
    if has_original_card:
        lines.append(
            f"The original model's card is in [{ORIGINAL_CARD}]({ORIGINAL_CARD}). "
            "Its description and scores are not those of this model."
        )
    return "\n".join(lines) + "\n"
