"""A SentencePiece model, whose reference is the `sentencepiece` library."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Self

import msgspec
import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.candidates import candidate_specs
from tokenmill.tokenizer.fast.fast_spec import FastSpec, Workload
from tokenmill.tokenizer.files.names import JSON_FILE, SENTENCEPIECE_FILE
from tokenmill.tokenizer.files.sentencepiece_json import (
    USER_DEFINED,
    bare_bpe_json,
    converts_exactly,
    parse_model,
    sentencepiece_json,
)
from tokenmill.tokenizer.files.spec import Spec, parse_top_level, template_processor
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.literal_patterns import any_of


class SentencePieceKind(Kind):
    """A SentencePiece model. Its control pieces and its unknown piece are the special tokens."""

    name = "sentencepiece"
    reference_name = "sentencepiece"

    @classmethod
    def open(cls, files: Mapping[str, bytes], name: str) -> Self | None:
        """Open the tokenizer.model in `files`, or return None if a tokenizer.json overrides it."""
        return None if JSON_FILE in files else cls(files[SENTENCEPIECE_FILE], name)

    def __init__(self, content: bytes, name: str) -> None:
        """Load a model from the bytes of its file.

        Raises:
            TokenmillError: `content` is no SentencePiece model. The message calls it `name`.
        """
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor()
        try:
            processor.load_from_serialized_proto(content)
        except Exception:  # Its errors name only a line of C++.
            raise TokenmillError(
                f"{name} is not a tokenizer.json, a SentencePiece model or a Nano tokenizer. "
                "Give the tokenizer's folder, or its hub name."
            ) from None
        self._content = content
        self.reference = processor
        self.vocab_size = processor.get_piece_size()
        all_ids = list(range(self.vocab_size))
        self.tokens = processor.id_to_piece(all_ids)

        is_special = np.logical_or(processor.is_control(all_ids), processor.is_unknown(all_ids))
        self._special_ids = {
            processor.id_to_piece(token_id): token_id
            for token_id in np.flatnonzero(is_special).tolist()
        }
        self.special_tokens = list(self._special_ids)
        self.added_tokens = self.special_tokens

        role_ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id()}
        self.roles = {
            role: processor.id_to_piece(token_id)
            for role, token_id in role_ids.items()
            if token_id >= 0
        }

    def token_to_id(self, token: str) -> int | None:
        # The library answers with the unknown id for a token that it lacks.
        token_id: int = self.reference.piece_to_id(token)
        return token_id if self.tokens[token_id] == token else None

    def unknown_token(self) -> str | None:
        return self.id_to_token(self.reference.unk_id())

    def prefix_and_suffix_ids(self, add_bos: bool | None) -> tuple[list[int], list[int]]:
        """Return the ids that go before every text, and those that go after it.

        `add_bos` is the configuration's `add_bos_token`, or None if that is not set. The result is
        `([bos_id], [])` if it is None and the model has a BOS. Otherwise it is `([], [])`, even for
        True, because the caller then adds the BOS that the configuration names.
        """
        if "bos" in self.roles and add_bos is None:
            return [self.reference.bos_id()], []
        return [], []

    def whole_tokens(self) -> list[str]:
        """Return the special tokens and the user-defined pieces."""
        pieces = parse_model(self._content).pieces
        return self.added_tokens + [piece.piece for piece in pieces if piece.type == USER_DEFINED]

    def files_with_prefix(self, prefix_ids: Sequence[int]) -> dict[str, bytes]:
        """Convert the model to a tokenizer.json that starts every text with `prefix_ids`.

        Returns `{"tokenizer.json": content}`, or `{}` if a conversion might give other ids than the
        model. The result is cached on disk. This tokenizer is not changed.
        """
        return ConversionCache([self._content]).get(
            "sentencepiece",
            list(prefix_ids),
            kind=dict[str, bytes],
            compute=lambda: self._convert_with_prefix(prefix_ids),
        )

    def _convert_with_prefix(self, prefix_ids: Sequence[int]) -> dict[str, bytes]:
        """Convert the model to `{"tokenizer.json": content}`, which starts texts with `prefix_ids`.

        Returns `{}` if a conversion might give other ids than the model. No cache is used.
        """
        if not converts_exactly(parse_model(self._content)):
            return {}
        prefix = [(self.id_to_token(token_id) or "", token_id) for token_id in prefix_ids]
        spec = {**self.as_spec(), "post_processor": template_processor(prefix)}
        return {JSON_FILE: msgspec.json.encode(spec)}

    def as_spec(self) -> Spec:
        return sentencepiece_json(parse_model(self._content))

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        if parse_special:
            return Encoded.from_lists([self._encode_parsing_special(text) for text in texts])
        return Encoded.from_lists([self.reference.encode(text) for text in texts])

    def _encode_parsing_special(self, text: str) -> list[int]:
        """Return the ids of `text`, in which each special token gets its own id.

        The library never parses special tokens, so each stretch between two is encoded alone.
        """
        ids: list[int] = []
        for part in any_of(self._special_ids).split(text):
            if part in self._special_ids:
                ids.append(self._special_ids[part])
            else:
                ids += self.reference.encode(part)
        return ids

    def decode(self, ids: list[int]) -> str:
        """Return the text of `ids`, including the special tokens, which the library would drop."""
        special_texts = {token_id: token for token, token_id in self._special_ids.items()}
        parts: list[str] = []
        for is_special, group in groupby(ids, key=special_texts.__contains__):
            if is_special:
                parts += [special_texts[token_id] for token_id in group]
            else:
                parts.append(self.reference.decode(list(group)))
        return "".join(parts)

    def fast_specs(self, parse_special: bool, workload: Workload) -> Iterator[FastSpec]:
        """Yield this model rewritten for gigatoken or fastokens to load, fastest candidate first.

        Nothing is yielded unless it converts exactly to a tokenizer.json. The caller must still
        check a candidate's ids. `parse_special` says whether special tokens in a text are to get
        their own ids, and gigatoken is offered only if `workload` is "divided".
        """
        model = parse_model(self._content)
        if converts_exactly(model):
            parts = parse_top_level(msgspec.json.encode(bare_bpe_json(model)))
            yield from candidate_specs(parts, self, parse_special, workload)
