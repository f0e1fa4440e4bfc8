"""`tokenizer merge`: append to one SentencePiece model the tokens that only another has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import OutputFolder
from tokenmill.core.progress import warn
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.files.names import JSON_FILE, SENTENCEPIECE_FILE
from tokenmill.tokenizer.files.sentencepiece_json import (
    BPE,
    BYTE,
    CONTROL,
    UNKNOWN,
    parse_model,
    sentencepiece_json,
)
from tokenmill.tokenizer.files.spec import Spec, load_spec, unreachable_tokens
from tokenmill.tokenizer.token_bytes import token_bytes
from tokenmill.vocab.extension.base import BaseTokenizer, NewToken, append_pieces
from tokenmill.vocab.extension.checks import GENERAL_PASSAGES_CHECKED, check_extension
from tokenmill.vocab.extension.writing import write_extension
from tokenmill.vocab.folder import tokenizer_output
from tokenmill.vocab.measures import GENERAL_TEXT_NAME, changed_share_of_general_text, general_text
from tokenmill.vocab.passages import cut_passages, evenly_spaced
from tokenmill.vocab.serving import Serving, model_type_of, where_it_runs
from tokenmill.vocab.summaries import check_lines, first_tokens, growth_line

_UNREACHABLE_TOKENS_SHOWN = 50


class MergeSummary(msgspec.Struct):
    """What `merge` wrote, and what the new tokens change.

    Attributes:
        output: The folder.
        base_vocab_size: The size of the base's vocabulary, which is also the first new id.
        vocab_size: The size of the merged vocabulary.
        new_tokens: How many tokens were added.
        unreachable: The new tokens that no text is ever encoded as.
        general_text: The name of the text on which `changed` was measured.
        changed: The share of that text's tokens that change, or None if it is not available.
        checked_with: The libraries that read the result back and gave the same ids.
        serving: Whether transformers, vLLM and llama.cpp will give the tokenizer's ids.
    """

    output: str
    base_vocab_size: int
    vocab_size: int
    new_tokens: int
    unreachable: list[str]
    general_text: str
    changed: float | None
    checked_with: list[str]
    serving: Serving | None = None

    def describe(self) -> str:
        """Return the summary as the command prints it."""
        lines = [
            growth_line(
                self.output,
                base_vocab_size=self.base_vocab_size,
                new_tokens=self.new_tokens,
                vocab_size=self.vocab_size,
            )
        ]
        if self.unreachable:
            tokens = first_tokens(self.unreachable, _UNREACHABLE_TOKENS_SHOWN)
            lines.append(f"{len(self.unreachable):,} of them can never be produced: {tokens}")
        lines += check_lines(self.general_text, self.changed, self.checked_with)
        if self.serving:
            lines += self.serving.lines()
        return "\n".join(lines)


@with_shared_help
def merge(
    base: str | Path | Tokenizer,
    other: str | Path | Tokenizer,
    output: OutputFolder,
    *,
    check_transformers: bool = True,
    overwrite: bool = False,
) -> MergeSummary:
    """Append to one SentencePiece model the tokens that only another has. Old ids never change.

    The two models must both be BPE, or both unigram. Prefer `tokenizer extend`, which shortens the
    domain's text more, and changes the tokens of other text less.

    >>> merge("llama/tokenizer.model", "chinese.model", "out").new_tokens

    Args:
        other: The SentencePiece model to take tokens from.
    """
    destination = tokenizer_output(output, overwrite=overwrite)
    with destination.open(inputs=local_paths(base, other)):
        original = Tokenizer.load(base, "reference")
        donor = Tokenizer.load(other)
        model_type = _parse_model_of(original).trainer_spec.model_type
        donor_model = _parse_model_of(donor)
        if donor_model.trainer_spec.model_type != model_type:
            raise _cannot_merge_error(
                f"{original.name} and {donor.name} are not both BPE or both unigram"
            )
        _warn_if_json_is_ignored(base, original)

        base_tokenizer = BaseTokenizer(original)
        model = base_tokenizer.sentencepiece_model()
        new_pieces = _append_missing_pieces(model, donor_model, base_tokenizer.size)
        if not new_pieces:
            raise TokenmillError(
                f"{original.name} already has every token of {donor.name}. Use it as it is."
            )
        spec = _merged_spec(base_tokenizer, model)
        library_tokenizer = load_spec(spec)
        tokens = _as_new_tokens(new_pieces, base_tokenizer, library_tokenizer)
        write_extension(destination.staged, base_tokenizer, tokens, spec, model)
        libraries = check_extension(
            destination.staged,
            base_tokenizer,
            _texts_to_check(tokens),
            transformers=check_transformers,
        )
        merged = Tokenizer.load(destination.staged, "reference")
        serving = where_it_runs(merged, model_type_of(original), ask=False)
        destination.publish()

    serving.warn()
    return MergeSummary(
        output=str(output),
        base_vocab_size=base_tokenizer.size,
        vocab_size=len(model.pieces),
        new_tokens=len(tokens),
        unreachable=unreachable_tokens(library_tokenizer, [new.token for new in tokens]),
        general_text=GENERAL_TEXT_NAME,
        changed=changed_share_of_general_text(original, merged),
        checked_with=libraries,
        serving=serving,
    )


def _append_missing_pieces(model: Any, donor_model: Any, first_new_id: int) -> list[str]:
    """Append to `model` the pieces that only `donor_model` has, and return their texts in order.

    Both are parsed SentencePiece models of one type, and `model` has `first_new_id` pieces. The
    donor's unknown token and fallback bytes are not taken. In a BPE the new pieces rank last, and
    in a unigram model they keep their scores.
    """
    known = {piece.piece for piece in model.pieces}
    missing = [
        piece
        for piece in donor_model.pieces
        if piece.piece not in known and piece.type not in (UNKNOWN, BYTE)
    ]
    texts = [piece.piece for piece in missing]
    append_pieces(model, texts)
    for appended, donor_piece in zip(model.pieces[first_new_id:], missing, strict=True):
        if donor_piece.type == CONTROL:
            appended.type = CONTROL
        if donor_model.trainer_spec.model_type != BPE:
            appended.score = donor_piece.score
    return texts


def _merged_spec(base: BaseTokenizer, model: Any) -> Spec:
    """Return a copy of the base's tokenizer.json dict, with the vocabulary of `model`.

    `model` is the base's SentencePiece `ModelProto`, with the new pieces already appended. The
    merges, the decoder and any new added tokens come from it too. Truncation is turned off.
    """
    converted = sentencepiece_json(model)
    new_added_tokens = [token for token in converted["added_tokens"] if token["id"] >= base.size]
    return {
        **base.spec,
        "truncation": None,
        "model": converted["model"],
        "decoder": converted["decoder"],
        "added_tokens": base.spec["added_tokens"] + new_added_tokens,
    }


def _as_new_tokens(pieces: Sequence[str], base: BaseTokenizer, merged: Any) -> list[NewToken]:
    """Return a `NewToken` for each of the appended `pieces`, with the base's ids for its text.

    `pieces` must be in order of id, from `base.size` on. `merged` is the merged
    `tokenizers.Tokenizer`. Each token's spelling is taken from it, since tokenizer.json may spell a
    piece differently from the SentencePiece model.
    """
    base_model = load_spec(base.spec).model
    return [
        NewToken(merged.id_to_token(token_id), [part.id for part in base_model.tokenize(piece)])
        for token_id, piece in enumerate(pieces, base.size)
    ]


def _texts_to_check(tokens: Sequence[NewToken]) -> list[str]:
    """Return sample texts for checking a merged tokenizer that has these new `tokens`.

    The first have the tokens' texts, one on each line. The rest are a few passages of Python's
    language reference.
    """
    words = [token_bytes(new.token, byte_level=False).decode() for new in tokens]
    return [
        *cut_passages("\n".join(words)),
        *evenly_spaced(general_text(), GENERAL_PASSAGES_CHECKED),
    ]


def _warn_if_json_is_ignored(base: str | Path | Tokenizer, loaded: Tokenizer) -> None:
    """Warn if `base` is the path of a model file, and a tokenizer.json beside it was not read.

    `loaded` is the tokenizer that was loaded from `base`. The ignored file can have more tokens
    after the model's pieces, such as T5's sentinels, whose ids the new tokens would take.
    """
    path = Path(str(base)).expanduser()
    if path.is_file() and JSON_FILE not in loaded.files and path.with_name(JSON_FILE).exists():
        warn(
            f"{path} is read alone, without the {JSON_FILE} beside it. Tokens that only that file "
            "has lose their ids to the new ones, so a model that uses them cannot take the result."
        )


def _parse_model_of(tokenizer: Tokenizer) -> Any:
    """Return the tokenizer's parsed SentencePiece model. Raises TokenmillError if it has none."""
    if SENTENCEPIECE_FILE not in tokenizer.files:
        raise _cannot_merge_error(f"{tokenizer.name} is not a SentencePiece model")
    return parse_model(tokenizer.files[SENTENCEPIECE_FILE])


def _cannot_merge_error(cause: str) -> TokenmillError:
    """Return the error for two tokenizers that cannot be merged. It starts with `cause`."""
    return TokenmillError(
        f"{cause}, and only SentencePiece models of one kind can be merged. To add tokens to a "
        "BPE base of any kind, run: tokenmill tokenizer extend BASE INPUT -o DIR --new-tokens N"
    )
