"""The table of the kinds of tokenizer file."""

from collections.abc import Mapping

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer.kinds.json import JsonKind
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.kinds.nano import NanoKind
from tokenmill.tokenizer.kinds.sentencepiece import SentencePieceKind

# The first that knows the files opens them.
KINDS: list[type[Kind]] = [JsonKind, NanoKind, SentencePieceKind]


def open_kind(files: Mapping[str, bytes], name: str) -> Kind:
    try:
        for kind in KINDS:
            if opened := kind.open(files, name):
                return opened
    except (ValueError, KeyError, TypeError) as error:
        raise TokenmillError(f"{name} is not a usable tokenizer file: {error}") from None
    raise TokenmillError(
        f"{name} is JSON, but has neither a tokenizer.json's 'model' nor Nano's 'stoi' and 'itos'. "
        "Give the tokenizer's folder."
    )
