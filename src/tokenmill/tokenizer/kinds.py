"""The three kinds of tokenizer file, each with the library whose ids define it."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast import FastSpec, json_specs, nano_spec, sentencepiece_specs
from tokenmill.tokenizer.files import JSON_FILE, SENTENCEPIECE_FILE
from tokenmill.tokenizer.hiding import without_tokens

_NANO_ROLES = {"pad": "<|padding|>", "unk": "<|unknown|>", "bos": "<|bos|>", "eos": "<|eos|>"}
_USUAL_EOS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "<|eos|>")


def _load_tokenizers(spec: bytes, name: str) -> Any:
    import tokenizers

    try:
        loaded = tokenizers.Tokenizer.from_buffer(spec)
    except Exception as error:  # the library raises plain Exception
        raise TokenmillError(f"{name} is not a usable tokenizer.json: {error}") from None
    loaded.no_truncation()
    loaded.no_padding()
    if getattr(loaded.model, "dropout", None):
        loaded.model.dropout = None
    return loaded


def _encode_tokenizers(reference: Any, texts: Sequence[str]) -> Encoded:
    try:
        encodings = reference.encode_batch_fast(list(texts), add_special_tokens=False)
    except Exception as error:  # such as a WordLevel model without its unknown token
        raise TokenmillError(f"The tokenizer cannot encode this text: {error}") from None
    return Encoded.from_lists([encoding.ids for encoding in encodings])


class JsonKind:
    """A `tokenizer.json`. Its model is parsed late: a large one takes half a second."""

    kind = "json"
    reference_name = "tokenizers"

    def __init__(self, content: bytes, parts: dict[str, msgspec.Raw], name: str) -> None:
        self._content, self._parts, self._name = content, parts, name
        added = msgspec.json.decode(parts.get("added_tokens") or b"[]") or []
        self.added_tokens: list[str] = [token["content"] for token in added]
        self.special_tokens: list[str] = [t["content"] for t in added if t.get("special")]
        usual = [token for token in _USUAL_EOS if token in self.special_tokens]
        self.roles = {"eos": usual[0]} if len(usual) == 1 else {}

    @cached_property
    def reference(self) -> Any:
        return _load_tokenizers(self._content, self._name)

    @cached_property
    def tokens(self) -> list[str | None]:
        vocabulary = self.reference.get_vocab()
        tokens: list[str | None] = [None] * (max(vocabulary.values(), default=-1) + 1)
        for token, token_id in vocabulary.items():
            tokens[token_id] = token
        return tokens

    @cached_property
    def vocab_size(self) -> int:
        count: int = self.reference.get_vocab_size()
        # Ids are distinct, so none is above count - 1 if all those below are taken.
        dense = None not in map(self.reference.id_to_token, range(count))
        return count if dense else len(self.tokens)

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self.reference.token_to_id(token)
        return token_id

    def id_to_token(self, token_id: int) -> str | None:
        token: str | None = self.reference.id_to_token(token_id)
        return token

    def unknown_token(self) -> str | None:
        model = msgspec.json.decode(self._parts["model"], type=dict[str, msgspec.Raw])
        if (token_id := msgspec.json.decode(model.get("unk_id", b"null"))) is not None:
            return self.id_to_token(token_id)
        return msgspec.json.decode(model.get("unk_token", b"null"), type=str | None)

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before and after a text."""
        marker = 2**31 - 1
        model = {"type": "WordLevel", "vocab": {"a": marker}, "unk_token": "a"}
        spec = {"model": model, "post_processor": self._parts.get("post_processor")}
        ids = _load_tokenizers(msgspec.json.encode(spec), self._name).encode("a").ids
        return ids[: ids.index(marker)], ids[ids.index(marker) + 1 :]

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        reference = self.reference if parse_special else self._reference_for_text
        reference.encode_special_tokens = not parse_special
        return _encode_tokenizers(reference, texts)

    @cached_property
    def _reference_for_text(self) -> Any:
        """Some models, Unigram's above all, reach special tokens by themselves. Hide those."""
        self.reference.encode_special_tokens = True
        spelled = [f"{token} a{token}a {token}" for token in self.special_tokens]
        reached = set(_encode_tokenizers(self.reference, spelled).ids.tolist())
        leaks = {t for t in self.special_tokens if len(t) > 1 and self.token_to_id(t) in reached}
        if leaks and (leaks := leaks - {self.unknown_token() or ""}):
            return _load_tokenizers(without_tokens(self._content, leaks), self._name)
        return self.reference

    def decode(self, ids: list[int]) -> str:
        return str(self.reference.decode(ids, skip_special_tokens=False))

    def fast_specs(self, parse_special: bool) -> Iterator[FastSpec]:
        return json_specs(self._parts, self)

    fast_spec_serves_both_modes = True


class SentencePieceKind:
    kind = "sentencepiece"
    reference_name = "sentencepiece"
    fast_spec_serves_both_modes = True

    def __init__(self, content: bytes, name: str) -> None:
        import sentencepiece

        self._content = content
        self.reference = model = sentencepiece.SentencePieceProcessor()
        try:
            model.load_from_serialized_proto(content)
        except Exception:  # its errors name only a line of C++
            raise TokenmillError(
                f"{name} is not a tokenizer.json, a SentencePiece model or a Nano tokenizer."
            ) from None
        self.vocab_size: int = model.get_piece_size()
        every_id = list(range(self.vocab_size))
        self.tokens: list[str | None] = model.id_to_piece(every_id)
        special = np.logical_or(model.is_control(every_id), model.is_unknown(every_id))
        self._special = {model.id_to_piece(i): i for i in np.flatnonzero(special).tolist()}
        self.special_tokens = self.added_tokens = list(self._special)
        roles = {"bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
        self.roles = {role: model.id_to_piece(i) for role, i in roles.items() if i >= 0}

    def token_to_id(self, token: str) -> int | None:
        token_id: int = self.reference.piece_to_id(token)
        return token_id if self.tokens[token_id] == token else None

    def id_to_token(self, token_id: int) -> str | None:
        return self.tokens[token_id] if 0 <= token_id < self.vocab_size else None

    def unknown_token(self) -> str | None:
        return self.id_to_token(self.reference.unk_id())

    def frame(self) -> tuple[list[int], list[int]]:
        return [self.reference.bos_id()] if "bos" in self.roles else [], []

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        if parse_special:
            return Encoded.from_lists([self._encode_with_specials(text) for text in texts])
        return Encoded.from_lists([self.reference.encode(text) for text in texts])

    def _encode_with_specials(self, text: str) -> list[int]:
        """The library never parses them, so each stretch between two is a text of its own."""
        longest_first = sorted(self._special, key=len, reverse=True)
        ids: list[int] = []
        for part in re.split(f"({'|'.join(map(re.escape, longest_first))})", text):
            ids += [self._special[part]] if part in self._special else self.reference.encode(part)
        return ids

    def decode(self, ids: list[int]) -> str:
        names = {token_id: token for token, token_id in self._special.items()}
        return "".join(
            "".join(map(names.__getitem__, run)) if special else self.reference.decode(list(run))
            for special, run in groupby(ids, names.__contains__)
        )

    def fast_specs(self, parse_special: bool) -> Iterator[FastSpec]:
        return sentencepiece_specs(self._content)


class NanoKind:
    """Nano's greedy longest match, which is how `tokenizers` matches added tokens."""

    kind = "nano"
    reference_name = "tokenizers"
    # A special token that is skipped, rather than absent, hides the tokens inside it.
    fast_spec_serves_both_modes = False

    def __init__(self, parts: dict[str, msgspec.Raw], name: str) -> None:
        self._name = name
        self._ids = msgspec.json.decode(parts["stoi"], type=dict[str, int])
        self.tokens = msgspec.json.decode(parts["itos"], type=list[str | None])
        self.vocab_size = len(self.tokens)
        special = msgspec.json.decode(parts.get("special_tokens", b"{}"), type=dict[str, int])
        self.special_tokens = self.added_tokens = list(special)
        self.roles = {role: token for role, token in _NANO_ROLES.items() if token in self._ids}
        if "unk" not in self.roles:
            raise TokenmillError(f"{name} is a Nano tokenizer without {_NANO_ROLES['unk']}.")
        if any(self.id_to_token(i) != token for token, i in self._ids.items()):
            raise TokenmillError(f"{name} is a Nano tokenizer whose stoi and itos disagree.")
        self._references: dict[bool, Any] = {}

    def token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self.tokens[token_id] if 0 <= token_id < self.vocab_size else None

    def unknown_token(self) -> str | None:
        return self.roles["unk"]

    def frame(self) -> tuple[list[int], list[int]]:
        return [], []

    def _spec(self, parse_special: bool) -> FastSpec:
        hidden = [] if parse_special else self.special_tokens
        return nano_spec(self._ids, self.roles["unk"], hidden)

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        if parse_special not in self._references:
            spec = self._spec(parse_special).json
            self._references[parse_special] = _load_tokenizers(spec, self._name)
        return _encode_tokenizers(self._references[parse_special], texts)

    def decode(self, ids: list[int]) -> str:
        return "".join(self.id_to_token(token_id) or "" for token_id in ids)

    def fast_specs(self, parse_special: bool) -> Iterator[FastSpec]:
        yield self._spec(parse_special)


Kind = JsonKind | SentencePieceKind | NanoKind


def is_byte_level(kind: Kind) -> bool:
    """Whether tokens spell bytes in GPT-2's alphabet, where a space is Ġ."""
    return any("Ġ" in (kind.id_to_token(i) or "") for i in kind.encode(["a b"], False).ids.tolist())


def open_kind(files: dict[str, bytes], name: str) -> Kind:
    if JSON_FILE not in files:
        return SentencePieceKind(files[SENTENCEPIECE_FILE], name)
    try:
        parts = msgspec.json.decode(files[JSON_FILE], type=dict[str, msgspec.Raw])
        if "stoi" in parts and "itos" in parts:
            return NanoKind(parts, name)
        if "model" in parts:
            return JsonKind(files[JSON_FILE], parts, name)
    except (ValueError, KeyError, TypeError) as error:
        raise TokenmillError(f"{name} is not a usable tokenizer file: {error}") from None
    raise TokenmillError(
        f"{name} is JSON, but has neither a tokenizer.json's 'model' nor Nano's 'stoi' and 'itos'."
    )
