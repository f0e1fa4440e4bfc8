"""What a fine-tuning record comes to, whatever its shape."""

from typing import Any, NamedTuple

import msgspec

Message = dict[str, Any]


class Completion(msgspec.Struct, gc=False):
    """Text to continue, with no template. `group` names records that belong in one split.

    A prompt that has a listing has its form as `listing`, which is "plain" if it fits either.
    """

    prompt: str
    completion: str
    group: str | None = None
    listing: str | None = None


class Chat(msgspec.Struct, gc=False, omit_defaults=True):
    """Messages as transformers takes them. `turns` are the indices of those to train on.

    `variables` are the record's own for the template.
    """

    messages: list[Message]
    turns: list[int]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any] | None = None


Example = Chat | Completion


class Preference(NamedTuple):
    """Two examples that begin with one `prompt`: a text, or messages."""

    prompt: str | list[Message]
    chosen: Example
    rejected: Example
