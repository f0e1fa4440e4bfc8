"""Load and call the `tokenizers` library, and turn its errors into messages for the user."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer.encoded import Encoded

# The library's results take up to a hundred times the memory of their text.
_GROUP_CHARACTERS = 2**20
# An id that no real post-processor adds.
_PROBE_ID = 2**31 - 1


def load_reference(content: bytes, name: str) -> Any:
    """Load a tokenizer.json as a `tokenizers.Tokenizer`, without truncation, padding or dropout.

    Raises:
        TokenmillError: The library cannot load `content`. The message calls it `name`.
    """
    import tokenizers

    try:
        loaded = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # The library raises plain Exception.
        raise TokenmillError(
            f"{name} is not a usable tokenizer.json: {error}\n"
            "Fetch it again, or upgrade `tokenizers` if the file is newer."
        ) from None
    loaded.no_truncation()
    loaded.no_padding()
    if getattr(loaded.model, "dropout", None):
        loaded.model.dropout = None
    return loaded


def encode_with(reference: Any, texts: Sequence[str]) -> Encoded:
    """Encode `texts` with the `tokenizers.Tokenizer` `reference`, adding no BOS or EOS.

    Raises:
        TokenmillError: The library failed, as a WordLevel model without its unknown token does.
    """
    parts = []
    for group in _in_groups(texts):
        try:
            results = reference.encode_batch_fast(group, add_special_tokens=False)
        except Exception as error:
            raise TokenmillError(f"The tokenizer cannot encode this text: {error}") from None
        parts.append(Encoded.from_lists([result.ids for result in results]))
    return Encoded.join(parts)


def _in_groups(texts: Sequence[str]) -> Iterator[list[str]]:
    """Yield `texts` in order, in lists of about a million characters. No texts give one list."""
    group: list[str] = []
    characters = 0
    for text in texts:
        if characters >= _GROUP_CHARACTERS:
            yield group
            group = []
            characters = 0
        group.append(text)
        characters += len(text)
    yield group


def post_processor_ids(post_processor: object, name: str) -> tuple[list[int], list[int]]:
    """Return the ids that a post-processor puts before a text, and those that it puts after it.

    Args:
        post_processor: That part of a tokenizer.json, parsed or not, or None.
        name: What the `TokenmillError` for a malformed post-processor calls the tokenizer.
    """
    # A vocabulary of one word loads at once, and shows where the text's own ids go.
    model = {"type": "WordLevel", "vocab": {"a": _PROBE_ID}, "unk_token": "a"}
    content = msgspec.json.encode({"model": model, "post_processor": post_processor})
    ids = load_reference(content, name).encode("a").ids
    text_position = ids.index(_PROBE_ID)
    return ids[:text_position], ids[text_position + 1 :]
