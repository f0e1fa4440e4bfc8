"""Say a SentencePiece BPE model in the terms of a `tokenizer.json`."""

from collections import Counter
from typing import Any

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BPE = 2


def parse_model(content: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(content)


def added_token(token_id: int, content: str, *, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, **flags, "special": special}


def converts_exactly(model: Any) -> bool:
    """Whether `spm_to_json` gives the model's ids on every text."""
    if (
        model.trainer_spec.model_type != BPE
        or model.trainer_spec.treat_whitespace_as_suffix
        or model.normalizer_spec.precompiled_charsmap
        or model.normalizer_spec.remove_extra_whitespaces
        or not model.normalizer_spec.escape_whitespaces
        or any(piece.type in (USER_DEFINED, UNUSED) for piece in model.pieces)
    ):
        return False
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
    # SentencePiece breaks a tie by position and a merge list by order. For runs of spaces,
    # which is where published models have ties, longest-left-first comes to the same.
    ties = Counter(
        score if text.strip(SPACE) else None for text, score in scores.items() if len(text) > 1
    )
    space_scores = {score for text, score in scores.items() if not text.strip(SPACE)}
    return set("".join(scores)) <= scores.keys() and all(
        count == 1 and score not in space_scores
        for score, count in ties.items()
        if score is not None
    )


def spm_to_json(model: Any) -> dict[str, Any]:
    vocab = {piece.piece: index for index, piece in enumerate(model.pieces)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == NORMAL}
    ranked = sorted(
        (-score, -cut, text)
        for text, score in scores.items()
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    )
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if model.normalizer_spec.add_dummy_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "version": "1.0",
        "added_tokens": [
            added_token(index, piece.piece, special=True)
            for index, piece in enumerate(model.pieces)
            if piece.type in (UNKNOWN, CONTROL)
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": next(piece.piece for piece in model.pieces if piece.type == UNKNOWN),
            "fuse_unk": True,
            "byte_fallback": model.trainer_spec.byte_fallback,
            "vocab": vocab,
            "merges": [[text[:-cut], text[-cut:]] for _, cut, text in ranked],
        },
    }
