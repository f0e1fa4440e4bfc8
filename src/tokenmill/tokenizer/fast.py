"""Specifications for the fast engine that should give a tokenizer's ids. Each is then checked."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from tokenmill.tokenizer.spm_json import added_token, converts_exactly, parse_model, spm_to_json


class FastSpec(NamedTuple):
    json: bytes


def json_specs(parts: dict[str, msgspec.Raw], kind: Any) -> Iterator[FastSpec]:
    model = msgspec.json.decode(parts["model"], type=dict[str, msgspec.Raw])
    if "merges" not in model:
        return
    needed = {key: parts.get(key) for key in ("normalizer", "pre_tokenizer")}
    added = parts.get("added_tokens", [])
    spec = {**needed, "added_tokens": added, "model": {**model, "dropout": None}}
    yield FastSpec(msgspec.json.encode(spec))


def sentencepiece_specs(content: bytes) -> Iterator[FastSpec]:
    model = parse_model(content)
    if converts_exactly(model):
        yield FastSpec(msgspec.json.encode(spm_to_json(model)))


def nano_spec(ids: dict[str, int], unknown: str, hidden: Sequence[str]) -> FastSpec:
    words = [token for token in ids if len(token) > 1 and token not in hidden]
    spec = {
        "added_tokens": [added_token(ids[word], word, special=False) for word in words],
        "model": {"type": "BPE", "unk_token": unknown, "vocab": ids, "merges": []},
    }
    return FastSpec(msgspec.json.encode(spec))
