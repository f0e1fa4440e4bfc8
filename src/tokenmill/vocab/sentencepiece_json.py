"""The tokenizer.json to publish beside a SentencePiece model."""

import base64
import copy
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.spm_json import (
    BPE,
    BYTE,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    added_token,
    spm_to_json,
)
from tokenmill.vocab.specs import Spec, adding_bos, as_piece, decoding_inner_bytes

UNIGRAM = 1


def sentencepiece_json(model: Any) -> Spec:
    """Adds what the fast engine's form leaves out: normalisation, unigram, and the BOS."""
    trainer, rules = model.trainer_spec, model.normalizer_spec
    if trainer.model_type not in (BPE, UNIGRAM) or trainer.treat_whitespace_as_suffix:
        raise TokenmillError(
            "A tokenizer.json cannot express this SentencePiece model. "
            "Use a BPE or unigram model that marks spaces before words."
        )
    spec = _with_inner_bytes(model) if trainer.model_type == BPE else spm_to_json(model)
    first: list[Spec] = []
    if rules.precompiled_charsmap:
        table = base64.b64encode(rules.precompiled_charsmap).decode()
        first.append({"type": "Precompiled", "precompiled_charsmap": table})
    if rules.remove_extra_whitespaces:
        extra = rf"\A +|[ {SPACE}]+\z|(?<= ) +"
        first.append({"type": "Replace", "pattern": {"Regex": extra}, "content": ""})
    spec["normalizer"]["normalizers"][:0] = first
    spec["added_tokens"] += [
        added_token(index, piece.piece, special=False)
        for index, piece in enumerate(model.pieces)
        if piece.type == USER_DEFINED and SPACE not in piece.piece
    ]
    if trainer.model_type == UNIGRAM:
        spec["model"] = _unigram(model)
    if 0 <= trainer.bos_id < len(model.pieces):
        spec["post_processor"] = adding_bos(model.pieces[trainer.bos_id].piece, trainer.bos_id)
    return spec


def _unigram(model: Any) -> Spec:
    # `tokenizers` would match the text `<0x41>` or `<s>` as that piece, unless spelling it out
    # always scores better.
    never = 1000 * min(piece.score for piece in model.pieces)
    return {
        "type": "Unigram",
        "unk_id": next(i for i, piece in enumerate(model.pieces) if piece.type == UNKNOWN),
        "vocab": [[p.piece, p.score if p.type == NORMAL else never] for p in model.pieces],
        "byte_fallback": model.trainer_spec.byte_fallback,
    }


def _with_inner_bytes(model: Any) -> Spec:
    """A piece may hold a line end that is itself only a byte token. In JSON it is `<0x0A>`."""
    pieces = [piece.piece for piece in model.pieces if piece.type == NORMAL]
    missing = set("".join(pieces)) - set(pieces)
    stand_in, spelling = copy.deepcopy(model), {}
    for piece in stand_in.pieces:
        if piece.type == BYTE and (text := as_piece(piece.piece)) in missing and text.isascii():
            spelling[text] = piece.piece
            piece.piece, piece.type = text, NORMAL
    spec = spm_to_json(stand_in)
    if spelling:
        table, bpe = str.maketrans(spelling), spec["model"]
        respelled = {text: text.translate(table) for text in (*pieces, *spelling)}
        bpe["vocab"] = {respelled.get(text, text): i for text, i in bpe["vocab"].items()}
        bpe["merges"] = [[respelled[side] for side in pair] for pair in bpe["merges"]]
        spec["decoder"] = decoding_inner_bytes(spec["decoder"], spelling.values())
    return spec
