"""Reading and editing a tokenizer.json, and the ways in which it spells tokens."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import tokenizers

from tokenmill.tokenizer.spm_json import SPACE

Spec = dict[str, Any]

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def token_bytes(token: str, *, byte_level: bool) -> bytes:
    """The text that a token stands for, which need not be whole characters."""
    if byte_level:
        return bytes(map(_BYTE_OF.__getitem__, token)) if _in_alphabet(token) else token.encode()
    parts = BYTE_TOKEN.split(token.replace(SPACE, " "))
    return b"".join(bytes.fromhex(p) if i % 2 else p.encode() for i, p in enumerate(parts))


def _in_alphabet(token: str) -> bool:
    return _BYTE_OF.keys() >= set(token)


def is_byte_level(spec: Spec) -> bool:
    return any(stage["type"] == "ByteLevel" for stage in stages_of(spec.get("pre_tokenizer")))


def load_spec(spec: Spec) -> Any:
    """The `tokenizers` object, set to encode every text whole and always alike."""
    spec = {**spec, "truncation": None, "padding": None, "post_processor": None}
    if spec["model"].get("dropout"):
        spec["model"] = {**spec["model"], "dropout": None}
    loaded = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(spec))
    loaded.encode_special_tokens = True
    return loaded


def as_piece(token: str) -> str:
    """Spell a token as a SentencePiece model does, with a line end where JSON has `<0x0A>`."""
    return BYTE_TOKEN.sub(lambda found: chr(int(found[1], 16)), token)


def stages_of(pre_tokenizer: Spec | None) -> list[Spec]:
    if pre_tokenizer is None:
        return []
    if pre_tokenizer["type"] != "Sequence":
        return [pre_tokenizer]
    return [stage for inner in pre_tokenizer["pretokenizers"] for stage in stages_of(inner)]


def decoding_inner_bytes(decoder: Spec | None, tokens: Iterable[str]) -> Spec | None:
    """ByteFallback decodes `<0x0A>` only as a token of its own, not inside one of `tokens`."""
    steps: list[Spec] = (decoder.get("decoders") or [decoder]) if decoder else []
    inner = {found[0] for token in tokens for found in BYTE_TOKEN.finditer(token)}
    needed = [
        {"type": "Replace", "pattern": {"String": byte}, "content": as_piece(byte)}
        for byte in sorted(inner)
    ]
    if not (missing := [step for step in needed if step not in steps]):
        return decoder
    kinds = [step["type"] for step in steps]
    at = kinds.index("ByteFallback") + 1 if "ByteFallback" in kinds else 0
    return {"type": "Sequence", "decoders": [*steps[:at], *missing, *steps[at:]]}


def merge_pairs(model: Spec) -> list[list[str]]:
    """Older files write a merge as one string."""
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]


def unreachable_tokens(loaded: Any, tokens: Iterable[str]) -> list[str]:
    """The tokens that the model cuts up even when given their text alone.

    Context cannot help: a stretch of text that ends up as whole tokens is cut as it is on its own.
    """
    added = {token.content for token in loaded.get_added_tokens_decoder().values()}
    spell = as_piece if getattr(loaded.model, "byte_fallback", False) else str
    return [
        token
        for token in tokens
        if token not in added
        and [part.value for part in loaded.model.tokenize(spell(token))] != [token]
    ]


def adding_bos(token: str, token_id: int) -> Spec:
    """A post-processor that starts each text with `token`."""

    def framed(name: str, type_id: int) -> list[Spec]:
        return [
            {"SpecialToken": {"id": token, "type_id": type_id}},
            {"Sequence": {"id": name, "type_id": type_id}},
        ]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
