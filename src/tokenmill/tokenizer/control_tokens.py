"""Encode a chat so that the template's control tokens are parsed, but a user's are only text.

A message may itself contain `<|im_end|>`, which must not end its turn. So:

1. `escape` replaces each control token in the messages by a placeholder.
2. The caller renders the chat template, which adds the real control tokens.
3. `encode` parses the real ones, and gives each placeholder the ids of its token as plain text.

The rendered chat is encoded as a whole. Encoding its parts separately would give other ids wherever
the tokenizer adds a dummy prefix, or strips the spaces around a token.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import RecordError
from tokenmill.tokenizer.core import Tokenizer
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.literal_patterns import any_of

# An arbitrary number that real text does not contain.
_PLACEHOLDER_START = "<|6057382941"
_PUNCTUATION = re.compile(r"[^\w\s▁]")
_SHORTEST_MARKER = 3


def marker_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the tokens that may mark the structure of a chat, such as `<|im_end|>` or `<think>`.

    These are the special tokens, and any other token that is matched as a whole and has three or
    more characters, punctuation among them. Tokens that `tokenizer extend` learnt are left out.
    """
    learnt = tokenizer.learnt_tokens
    special = set(tokenizer.special_tokens)
    markers = []
    for token in tokenizer.file_kind.whole_tokens():
        if token in learnt:
            continue
        if token in special or (len(token) >= _SHORTEST_MARKER and _PUNCTUATION.search(token)):
            markers.append(token)
    return markers


class ControlTokenGuard:
    """Escapes control tokens in a user's text, so that they are later encoded as plain text.

    Attributes:
        triggers: The strings that `escape` acts on: the guarded tokens, and how placeholders start.
        search: Takes a text, and returns the first match of any trigger in it, or None.
    """

    def __init__(self, tokenizer: Tokenizer, tokens: Collection[str]) -> None:
        """Prepare to escape `tokens` in users' text, by giving each a placeholder string.

        `tokens` are the texts of control tokens, such as `<|im_end|>`, that `tokenizer` matches as
        a whole. Once escaped, they are encoded as ordinary text.
        """
        self._tokenizer = tokenizer
        self._placeholders = {
            token: f"{_PLACEHOLDER_START}{number}|>" for number, token in enumerate(sorted(tokens))
        }
        self._originals = {placeholder: token for token, placeholder in self._placeholders.items()}
        self._token_pattern = any_of(tokens)
        self._placeholder_pattern = any_of(self._originals)

        self.triggers = [*tokens, _PLACEHOLDER_START]
        self.search = any_of(self.triggers).search
        quoted_triggers = (msgspec.json.encode(trigger).decode() for trigger in self.triggers)
        json_pattern = any_of(quoted[1:-1] for quoted in quoted_triggers).pattern
        self._search_in_json = re.compile(json_pattern.encode()).search

        # For `is_forged`. Any character may become the unknown token, so that one is not counted.
        counted_ids = {}
        for token in tokens:
            token_id = tokenizer.token_to_id(token)
            if token_id not in (None, tokenizer.unk_id):
                counted_ids[token] = token_id
        self._counted_pattern = any_of(counted_ids)
        self._is_counted_id = np.zeros(tokenizer.vocab_size, bool)
        self._is_counted_id[list(counted_ids.values())] = True

    def may_be_in(self, value: Any) -> bool:
        """Return True if a string in the JSON `value` may hold a control token or a placeholder.

        False means that `escape` would leave it unchanged, which this finds out much faster. A
        value that cannot be serialized gives True.
        """
        try:
            return bool(self._search_in_json(msgspec.json.encode(value)))
        except (TypeError, ValueError, RecursionError):
            return True

    def escape(self, value: Any) -> Any:
        """Return a text or any JSON value, with each control token replaced by a placeholder.

        The guard's `encode` later gives a placeholder the ids of its token as ordinary text. Lists
        and dicts are escaped at every depth, keys included. `value` itself is not changed.

        Raises:
            RecordError: It already contains what looks like a placeholder.
        """
        if isinstance(value, str):
            if not self.search(value):
                return value
            if _PLACEHOLDER_START in value:
                raise RecordError("reserved text", f"it contains {_PLACEHOLDER_START}")
            return self._token_pattern.sub(lambda match: self._placeholders[match[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def restore(self, text: str) -> str:
        """Return `text` with each placeholder turned back into its token."""
        return self._placeholder_pattern.sub(lambda match: self._originals[match[0]], text)

    def is_forged(self, text: str, ids: NDArray[np.uint32]) -> bool:
        """Return True if `ids`, the encoded `text`, has more guarded tokens than `text` contains.

        A normalizer can cause that, by turning look-alike characters into a control token.
        """
        return int(self._is_counted_id[ids].sum()) > len(self._counted_pattern.findall(text))

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Encode escaped texts: control tokens are parsed, and placeholders become plain text.

        This uses the slow reference, and is meant for the few texts that have a placeholder.
        """
        return self._tokenizer.file_kind.encode_escaped(texts, self._placeholders)
