"""A `tokenizer.json`, whose reference is the `tokenizers` library."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.candidates import candidate_specs
from tokenmill.tokenizer.fast.fast_spec import FastSpec, Workload
from tokenmill.tokenizer.files.hidden_tokens import with_hidden_tokens
from tokenmill.tokenizer.files.names import JSON_FILE
from tokenmill.tokenizer.files.spec import (
    RawParts,
    Spec,
    merges_as_text,
    parse_top_level,
    parsed_part,
    pretokenizer_stages,
    template_processor,
)
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.kinds.tokenizers_library import (
    encode_with,
    load_reference,
    post_processor_ids,
)
from tokenmill.tokenizer.literal_patterns import any_of

# A tokenizer.json names no EOS. If it has exactly one of these special tokens, that is the EOS.
_USUAL_EOS_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>", "<|eos|>")
_STAGES_THAT_ONLY_SPLIT = ("ByteLevel", "Split", "Digits")


class _CompactJson(msgspec.Struct):
    """What is cached about a tokenizer.json, so that a later process starts sooner.

    Attributes:
        content: An equivalent tokenizer.json, in the form that loads fastest.
        vocab_size: The largest id plus one, which otherwise takes loading the reference.
        unknown_token: The model's unknown token, or None.
        added_token_ids: The id that the reference gives each added token, or None if it has none.
    """

    content: bytes
    vocab_size: int
    unknown_token: str | None
    added_token_ids: dict[str, int | None]


class JsonKind(Kind):
    """A `tokenizer.json`. Its model is loaded on first use, as a large one takes half a second."""

    name = "json"

    @classmethod
    def open(cls, files: Mapping[str, bytes], name: str) -> Self | None:
        """Open the tokenizer.json in `files`, or return None if there is none with a `model`."""
        parts = parse_top_level(files.get(JSON_FILE, b"{}"))
        return cls(files[JSON_FILE], parts, name) if "model" in parts else None

    def __init__(self, content: bytes, parts: RawParts, name: str) -> None:
        """Read the added tokens of a tokenizer.json, without loading its model.

        Args:
            content: The file's bytes.
            parts: The same file's top-level keys, each with its value as unparsed JSON.
            name: What error messages call the tokenizer.
        """
        self._content = content
        self._parts = parts
        self._name = name

        added = parsed_part(parts, "added_tokens") or []
        self.added_tokens = [token["content"] for token in added]
        self.special_tokens = [token["content"] for token in added if token.get("special")]
        eos_candidates = [token for token in _USUAL_EOS_TOKENS if token in self.special_tokens]
        self.roles = {"eos": eos_candidates[0]} if len(eos_candidates) == 1 else {}
        self.byte_level = any(
            b'"ByteLevel"' in bytes(parts.get(key, b"")) for key in ("normalizer", "pre_tokenizer")
        )
        # The results of `_load_with_renamed_tokens`, by the tokens that are renamed.
        self._renamed_references: dict[Hashable, tuple[Any, NDArray[np.uint32]]] = {}

    @cached_property
    def adds_nothing(self) -> bool:  # type: ignore[override]
        """Whether encoding a text in NFC never adds or replaces a byte of it.

        That holds for a byte-level tokenizer whose pre-tokenizer only splits, and that has no
        prefix space, no unknown token and no normalizer other than NFC.
        """
        stages = pretokenizer_stages(parsed_part(self._parts, "pre_tokenizer"))
        only_splits = all(
            stage["type"] in _STAGES_THAT_ONLY_SPLIT and not stage.get("add_prefix_space")
            for stage in stages
        )
        normalizer = parsed_part(self._parts, "normalizer")
        replaces_nothing = normalizer in (None, {"type": "NFC"}) and self.unknown_token() is None
        return self.byte_level and only_splits and replaces_nothing

    @cached_property
    def splits_at_word_ends(self) -> bool:  # type: ignore[override]
        """Whether a text that is cut between a letter and a space or comma keeps its ids.

        `word_ends` defines those positions. True also implies `adds_nothing`. False may only mean
        that it is unknown.
        """
        # Only `split` asks, so other commands do not wait for the `regex` library to load.
        from tokenmill.tokenizer.word_ends import always_splits_at_word_ends

        pre_tokenizer = parsed_part(self._parts, "pre_tokenizer")
        added_tokens = parsed_part(self._parts, "added_tokens") or []
        return self.adds_nothing and always_splits_at_word_ends(pre_tokenizer, added_tokens)

    @cached_property
    def reference(self) -> Any:
        """The `tokenizers.Tokenizer` for this file."""
        content = self._compact.content
        # On a cache miss, `_compact` has just loaded it and set this attribute.
        return vars(self).get("reference") or load_reference(content, self._name)

    @cached_property
    def _compact(self) -> _CompactJson:
        """The minified file, and the facts about it that otherwise take loading the reference.

        It comes from the disk cache. On a miss, the `tokenizers.Tokenizer` is loaded to work it
        out, and is kept as `self.reference`. The result is then written to the cache, unless the
        file is small, in which case it is not minified either.
        """
        entry = ConversionCache([self._content]).entry("references")
        cached = entry.read(_CompactJson) if entry else None
        if cached:
            return cached

        content = self._minified_content() if entry else self._content
        reference = load_reference(content, self._name)
        self.reference = reference
        token_count = reference.get_vocab_size()
        # Ids are distinct, so if all those below the count are used, there is no larger one.
        has_gaps = None in map(reference.id_to_token, range(token_count))
        vocab_size = len(self.tokens) if has_gaps else token_count
        added_token_ids = {token: reference.token_to_id(token) for token in self.added_tokens}
        compact = _CompactJson(content, vocab_size, self._find_unknown_token(), added_token_ids)
        if entry:
            entry.write(compact)
        return compact

    def _minified_content(self) -> bytes:
        """Return an equivalent tokenizer.json that loads faster.

        It has no white space, and its merges are `"a b"` strings where that is safe. If the model
        has no merges, the file's bytes are returned as they are.
        """
        try:
            model = parse_top_level(self._parts["model"])
            model["merges"] = merges_as_text(model["merges"])
        except (msgspec.ValidationError, KeyError):
            return self._content
        content = msgspec.json.encode({**self._parts, "model": model})
        return msgspec.json.format(content, indent=-1)

    @cached_property
    def tokens(self) -> list[str | None]:  # type: ignore[override]
        """A list of the tokens, added ones included, indexed by id. An unused id has None."""
        vocabulary = self.reference.get_vocab()
        largest_id = max(vocabulary.values(), default=-1)
        tokens: list[str | None] = [None] * (largest_id + 1)
        for token, token_id in vocabulary.items():
            tokens[token_id] = token
        return tokens

    @cached_property
    def vocab_size(self) -> int:  # type: ignore[override]
        return self._compact.vocab_size

    def token_to_id(self, token: str) -> int | None:
        # A driver that only looks up the EOS and the BOS need not load the reference.
        if token in self._compact.added_token_ids:
            return self._compact.added_token_ids[token]
        token_id: int | None = self.reference.token_to_id(token)
        return token_id

    def id_to_token(self, token_id: int) -> str | None:
        token: str | None = self.reference.id_to_token(token_id)
        return token

    def unknown_token(self) -> str | None:
        return self._compact.unknown_token

    def _find_unknown_token(self) -> str | None:
        """Return the text of the model's unknown token, or None if it has none.

        A unigram model names it by `unk_id`, and other models by `unk_token`.
        """
        model = parse_top_level(self._parts["model"])
        unknown_id = parsed_part(model, "unk_id")
        if unknown_id is not None:
            return self.id_to_token(unknown_id)
        return msgspec.json.decode(model.get("unk_token", b"null"), type=str | None)

    def prefix_and_suffix_ids(self, add_bos: bool | None) -> tuple[list[int], list[int]]:
        """Return the ids that the post-processor puts before and after a text."""
        return post_processor_ids(self._parts.get("post_processor"), self._name)

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        reference = self.reference if parse_special else self._plain_text_reference
        # In `tokenizers`, this flag means "encode special tokens as ordinary text".
        reference.encode_special_tokens = not parse_special
        return encode_with(reference, texts)

    @cached_property
    def _plain_text_reference(self) -> Any:
        """A `tokenizers.Tokenizer` whose model never turns text into a special token.

        Some models, unigram ones above all, have special tokens in their vocabulary and produce
        them like any other. For these it is a copy in which no text matches those tokens, and for
        all others it is `self.reference`. The first access turns on
        `self.reference.encode_special_tokens`.
        """
        self.reference.encode_special_tokens = True
        probes = [f"{token} a{token}a {token}" for token in self.special_tokens]
        produced_ids = set(encode_with(self.reference, probes).ids.tolist())
        produced = {
            token
            for token in self.special_tokens
            if len(token) > 1 and self.token_to_id(token) in produced_ids
        }
        produced.discard(self.unknown_token() or "")
        if not produced:
            return self.reference
        return load_reference(with_hidden_tokens(self._content, produced), self._name)

    def decode(self, ids: list[int]) -> str:
        return str(self.reference.decode(ids, skip_special_tokens=False))

    def fast_specs(self, parse_special: bool, workload: Workload) -> Iterator[FastSpec]:
        return candidate_specs(self._parts, self, parse_special, workload)

    def files_with_prefix(self, prefix_ids: Sequence[int]) -> dict[str, bytes]:
        """Return `{"tokenizer.json": content}`, a copy that starts every text with `prefix_ids`.

        They replace any ids that the post-processor puts before a text, and the ids after a text
        stay. Nothing is written, and this tokenizer is not changed.
        """
        _, suffix_ids = self.prefix_and_suffix_ids(None)
        post_processor = template_processor(
            before=[(self.id_to_token(token_id) or "", token_id) for token_id in prefix_ids],
            after=[(self.id_to_token(token_id) or "", token_id) for token_id in suffix_ids],
        )
        return {JSON_FILE: msgspec.json.encode({**self._parts, "post_processor": post_processor})}

    def as_spec(self) -> Spec:
        """Return the whole file, newly parsed, with defaults for the parts that it may omit."""
        defaults: Spec = {"added_tokens": [], "pre_tokenizer": None, "decoder": None}
        return defaults | msgspec.json.decode(self._content, type=Spec)

    @cached_property
    def _has_wordpiece_prefixes(self) -> bool:
        """Whether `##` marks the tokens that continue a word, as in BERT."""
        return not self.byte_level and self.token_to_id("##s") is not None

    def _model_token_bytes(self, token: str) -> bytes:
        if self._has_wordpiece_prefixes:
            token = token.removeprefix("##")
        return super()._model_token_bytes(token)

    def encode_escaped(self, texts: Sequence[str], placeholders: Mapping[str, str]) -> Encoded:
        """Encode `texts`, in which added tokens get their own ids but escaped ones do not.

        `placeholders` maps a token to the string that stands for its escaped occurrences in
        `texts`. Those get the ids that the token's text has as ordinary text. No BOS or EOS is
        added.

        The first call with these `placeholders` loads and keeps a copy of the tokenizer, in which
        the tokens are named like their placeholders. The two are swapped in the text, so only real
        tokens match.
        """
        key = tuple(placeholders.items())
        if key not in self._renamed_references:
            self._renamed_references[key] = self._load_with_renamed_tokens(placeholders)
        renamed, original_ids = self._renamed_references[key]

        originals = {placeholder: token for token, placeholder in placeholders.items()}
        swaps = {**placeholders, **originals}
        pattern = any_of(swaps)
        swapped = [pattern.sub(lambda match: swaps[match[0]], text) for text in texts]
        ids, offsets = encode_with(renamed, swapped)
        return Encoded(original_ids[ids], offsets)

    def _load_with_renamed_tokens(
        self, new_names: Mapping[str, str]
    ) -> tuple[Any, NDArray[np.uint32]]:
        """Load a copy of this tokenizer with some added tokens renamed, from old text to new.

        Returns:
            The `tokenizers.Tokenizer`, and an array that maps each of its ids to the original id.
            The two can differ, because the library numbers added tokens by itself.
        """
        added = [
            {**token, "content": new_names.get(token["content"], token["content"])}
            for token in msgspec.json.decode(self._parts["added_tokens"])
        ]
        content = msgspec.json.encode({**self._parts, "added_tokens": added})
        renamed = load_reference(content, self._name)

        original_ids = np.arange(self.vocab_size + len(new_names), dtype=np.uint32)
        for token in self.added_tokens:
            new_id = renamed.token_to_id(new_names.get(token, token))
            original_ids[new_id] = self.reference.token_to_id(token)
        return renamed, original_ids
