"""The interface that every kind of tokenizer file implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Self

from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.fast_spec import FastSpec, Workload
from tokenmill.tokenizer.files.spec import Spec
from tokenmill.tokenizer.literal_patterns import any_of
from tokenmill.tokenizer.token_bytes import token_bytes


class Kind(ABC):
    """A tokenizer file, opened with its reference: the library that defines its ids.

    Attributes:
        name: The name of this kind of file.
        reference_name: The name of the reference library.
        fast_spec_serves_both_modes: Whether one fastokens engine can both parse special tokens and
            encode them as text.
        builtin_template: The name of the built-in chat template that its models are trained with.
        eos_divides_text: Whether its corpora are plain text with the EOS between documents.
        loads_in_nano: Whether Nano's trainer can load it.
        loads_in_transformers: Whether transformers can load it.
        added_tokens: The tokens that are matched as a whole before the model sees the text.
        special_tokens: Those of `added_tokens` that a text only produces with `parse_special`.
        roles: The token that the file itself names as "bos", "eos", "pad" or "unk", if any.
        tokens: The token of each id, or None for an unused id.
        vocab_size: The largest id plus one.
        byte_level: Whether tokens are written in GPT-2's byte alphabet, where a space is `Ġ`.
        adds_nothing: Whether encoding a text in NFC never adds or replaces a byte, though it may
            drop some. Tokens whose bytes have the text's length then equal the text.
        splits_at_word_ends: Whether it adds nothing, and is known to encode the two sides of a word
            end independently. `word_ends` defines those positions.
    """

    name: ClassVar[str]
    reference_name: ClassVar[str] = "tokenizers"
    fast_spec_serves_both_modes: ClassVar[bool] = True
    builtin_template: ClassVar[str | None] = None
    eos_divides_text: ClassVar[bool] = False
    loads_in_nano: ClassVar[bool] = False
    loads_in_transformers: ClassVar[bool] = True

    added_tokens: list[str]
    special_tokens: list[str]
    roles: dict[str, str]
    tokens: list[str | None]
    vocab_size: int
    byte_level = False
    adds_nothing = False
    splits_at_word_ends = False

    @classmethod
    @abstractmethod
    def open(cls, files: Mapping[str, bytes], name: str) -> Self | None:
        """Open `files`, or return None if they are of another kind. `name` is for messages."""

    @abstractmethod
    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        """Encode `texts` with the tokenizer's own library, adding no BOS or EOS.

        A special token in a text gets its own id only if `parse_special` is true.
        """

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Return the text of `ids`, including that of special tokens."""

    @abstractmethod
    def token_to_id(self, token: str) -> int | None:
        """Return the id of `token` as the vocabulary writes it, or None if there is none."""

    def id_to_token(self, token_id: int) -> str | None:
        """Return the token as the vocabulary writes it, or None for an unused id."""
        return self.tokens[token_id] if 0 <= token_id < self.vocab_size else None

    @abstractmethod
    def unknown_token(self) -> str | None:
        """Return the token for text that the vocabulary cannot encode, or None if it has none."""

    def prefix_and_suffix_ids(self, add_bos: bool | None) -> tuple[list[int], list[int]]:
        """Return the ids that the file puts before a text, and those that it puts after it.

        `add_bos` is the configuration's `add_bos_token`, or None if that is not set.
        """
        return [], []

    def files_with_prefix(self, prefix_ids: Sequence[int]) -> dict[str, bytes]:
        """Return the files to replace or add, so that every library starts a text with these ids.

        The result maps file names to contents, and nothing is written. This default returns `{}`,
        which means that this kind of file cannot express a prefix.
        """
        return {}

    @cached_property
    def _added_token_set(self) -> frozenset[str]:
        return frozenset(self.added_tokens)

    def id_to_bytes(self, token_id: int) -> bytes:
        """Return the bytes of text that an id stands for, which are empty for an unused id.

        For many ids, `Tokenizer.byte_table` is faster.
        """
        token = self.id_to_token(token_id) or ""
        if token in self._added_token_set:
            return token.encode()
        return self._model_token_bytes(token)

    def _model_token_bytes(self, token: str) -> bytes:
        """Return the bytes of text that a token stands for, if it is not an added token."""
        return token_bytes(token, byte_level=self.byte_level)

    def whole_tokens(self) -> list[str]:
        """Return every token that is matched as a whole, wherever it stands in a text."""
        return self.added_tokens

    def fast_specs(self, parse_special: bool, workload: Workload) -> Iterator[FastSpec]:
        """Yield this tokenizer rewritten for fastokens or gigatoken, fastest candidate first.

        The caller must check that a candidate gives the ids of the tokenizer's own library.
        `parse_special` says whether special tokens in a text are to get their own ids, and
        `workload` decides which engines are offered. This default yields nothing.
        """
        return iter(())

    def as_spec(self) -> Spec | None:
        """Return this tokenizer as a newly parsed tokenizer.json, or None if that is impossible."""
        return None

    def encode_escaped(self, texts: Sequence[str], placeholders: Mapping[str, str]) -> Encoded:
        """Encode `texts`, in which special tokens get their own ids but escaped ones do not.

        An escaped token is one that was replaced by a placeholder string. It gets the ids that the
        token's text has as ordinary text. No BOS or EOS is added. This default suits a library that
        encodes each stretch between special tokens as a text of its own.

        Args:
            texts: Texts in which some occurrences of tokens were replaced by placeholders.
            placeholders: Maps each such token to its placeholder.
        """
        originals = {placeholder: token for token, placeholder in placeholders.items()}
        special_pattern = any_of(self.special_tokens)
        placeholder_pattern = any_of(originals)

        id_lists = []
        for text in texts:
            ids: list[int] = []
            for index, part in enumerate(special_pattern.split(text)):
                is_special_token = index % 2 == 1
                restored = placeholder_pattern.sub(lambda match: originals[match[0]], part)
                ids += self.encode([restored], parse_special=is_special_token).ids.tolist()
            id_lists.append(ids)
        return Encoded.from_lists(id_lists)
