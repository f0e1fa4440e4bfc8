"""`tokenizer merge`: append one SentencePiece model's unseen pieces to another."""

from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files import SENTENCEPIECE_FILE
from tokenmill.tokenizer.spm_json import BPE, BYTE, CONTROL, UNKNOWN, parse_model
from tokenmill.vocab.base import Base, NewToken, append_pieces
from tokenmill.vocab.checks import check_extension
from tokenmill.vocab.folder import tokenizer_folder, write_extension
from tokenmill.vocab.measures import GENERAL_TEXT_NAME, changed_share, general_text
from tokenmill.vocab.passages import cut_passages, spread
from tokenmill.vocab.sentencepiece_json import sentencepiece_json
from tokenmill.vocab.specs import load_spec, token_bytes, unreachable_tokens


class MergeSummary(msgspec.Struct):
    """`changed` is the share of tokens that change in `general_text`."""

    output: str
    base_vocab_size: int
    vocab_size: int
    new_tokens: int
    unreachable: list[str]
    general_text: str
    changed: float | None
    checked_with: list[str]


def merge(
    base: str | Path | Tokenizer,
    other: str | Path | Tokenizer,
    output: str | Path,
    *,
    check_transformers: bool = True,
    overwrite: bool = False,
) -> MergeSummary:
    """Append the pieces of `other` that `base` lacks. `extend` saves more, and harms less."""
    with tokenizer_folder(output, overwrite=overwrite) as folder:
        first, second = Tokenizer.load(base, "reference"), Tokenizer.load(other)
        kind, donor = _model_of(first).trainer_spec.model_type, _model_of(second)
        if donor.trainer_spec.model_type != kind:
            raise _cannot_merge(f"{first.name} and {second.name} are not both BPE or both unigram")
        opened = Base(first)
        model = opened.sentencepiece_model()
        seen = {piece.piece for piece in model.pieces}
        unseen = [p for p in donor.pieces if p.piece not in seen and p.type not in (UNKNOWN, BYTE)]
        if not unseen:
            raise TokenmillError(f"{first.name} already has every piece of {second.name}.")
        append_pieces(model, [piece.piece for piece in unseen])
        for added, piece in zip(model.pieces[opened.size :], unseen, strict=True):
            if piece.type == CONTROL:
                added.type = CONTROL
            if kind != BPE:
                added.score = piece.score

        converted = sentencepiece_json(model)
        spec = {
            **opened.spec,
            "truncation": None,
            "model": converted["model"],
            "decoder": converted["decoder"],
            "added_tokens": opened.spec["added_tokens"]
            + [token for token in converted["added_tokens"] if token["id"] >= opened.size],
        }
        old, new = load_spec(opened.spec), load_spec(spec)
        tokens = [
            NewToken(new.id_to_token(i), None, [part.id for part in old.model.tokenize(p.piece)])
            for i, p in enumerate(unseen, opened.size)
        ]
        write_extension(folder, opened, spec, model, tokens)
        words = [token_bytes(each.token, byte_level=False).decode() for each in tokens]
        probes = [*cut_passages("\n".join(words)), *spread(general_text(), 20)]
        libraries = check_extension(folder, opened, probes, transformers=check_transformers)
        merged = Tokenizer.load(folder, "reference")

    return MergeSummary(
        output=str(output),
        base_vocab_size=opened.size,
        vocab_size=len(model.pieces),
        new_tokens=len(tokens),
        unreachable=unreachable_tokens(new, [each.token for each in tokens]),
        general_text=GENERAL_TEXT_NAME,
        changed=changed_share(first, merged, general_text()),
        checked_with=libraries,
    )


def _model_of(tokenizer: Tokenizer) -> Any:
    if SENTENCEPIECE_FILE not in tokenizer.files:
        raise _cannot_merge(f"{tokenizer.name} is not a SentencePiece model")
    return parse_model(tokenizer.files[SENTENCEPIECE_FILE])


def _cannot_merge(cause: str) -> TokenmillError:
    return TokenmillError(
        f"{cause}, and only SentencePiece models of one kind can be merged. To add tokens to a "
        "BPE base of any kind, run: tokenmill tokenizer extend BASE INPUT -o DIR --new-tokens N"
    )
