"""Rewrite a tokenizer.json into forms for gigatoken, which loads sooner than fastokens.

gigatoken silently ignores settings that it does not know, so it is only offered tokenizers that
use none. It cannot encode a special token as text, so in that mode the special tokens are removed.
Every form has one more added token, `DIVIDER`, so that a batch can be encoded as one text.

Each `spec` here is the reduced tokenizer.json that `candidates.candidate_specs` makes. The values
of its `model` are still unparsed.
"""

import base64
import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from tokenmill.tokenizer.fast.fast_spec import DummyPrefix, FastSpec
from tokenmill.tokenizer.fast.punctuation_swap import SWAPPED_CHARACTERS, with_swapped_punctuation
from tokenmill.tokenizer.files.hidden_tokens import hidden_name
from tokenmill.tokenizer.files.pretokenizers import GPT2, split_stage
from tokenmill.tokenizer.files.spec import (
    Spec,
    added_token,
    merge_pairs,
    parsed_part,
    pretokenizer_stages,
    sequence_steps,
)
from tokenmill.tokenizer.files.split_patterns import PATTERNS
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.text_batch import DIVIDER
from tokenmill.tokenizer.token_bytes import SPACE, token_bytes

# gigatoken's name for each split pattern that it accepts with a rank file.
_SCHEME_OF_REGEX = {PATTERNS[name]: name for name in ("gpt2", "qwen2", "o200k")}
_BYTE_TOKEN_COUNT = 256

# Finds a token that spans two words: one with a space after some other character.
_SPANS_WORDS = re.compile(f"[^{SPACE}]{SPACE}")
# With more such tokens, gigatoken merges whole texts at once, and caches no word.
_MOST_TOKENS_SPANNING_WORDS = 32
_CHARACTER_AFTER_NEWLINE = re.compile("(?<=\n)[^\0]")

_MARK_SPACES_STEP = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_ADD_PREFIX_STEP = {"type": "Prepend", "prepend": SPACE}


def byte_level_specs(spec: Spec, kind: Kind, parse_special: bool) -> Iterator[FastSpec]:
    """Yield versions of a byte-level BPE for the gigatoken engine to load, fastest first.

    It comes first as a tiktoken rank file, if possible, and then as a tokenizer.json. Nothing is
    yielded for a tokenizer with settings that the engine would ignore.

    Args:
        spec: A tokenizer.json dict with only its `added_tokens`, `normalizer`, `pre_tokenizer` and
            `model`. The model's values may be unparsed JSON.
        kind: The same tokenizer, opened with its own library.
        parse_special: Whether special tokens in a text are to get their own ids.
    """
    regexes = _split_regexes(spec["pre_tokenizer"])
    added = _added_tokens_to_match(spec, kind, parse_special)
    needs_nfc = spec["normalizer"] == {"type": "NFC"}
    has_other_normalizer = spec["normalizer"] and not needs_nfc
    if not regexes or added is None or has_other_normalizer:
        return

    scheme = _SCHEME_OF_REGEX.get(regexes[0]) if len(regexes) == 1 else None
    strips_spaces = any(token.get("lstrip") or token.get("rstrip") for token in added)
    if scheme and not strips_spaces:
        rank_file = _as_rank_file(spec)
        if rank_file:
            yield FastSpec(
                rank_file,
                engine="gigatoken",
                divider_id=kind.vocab_size,
                needs_nfc=needs_nfc,
                tiktoken_scheme=scheme,
                added_token_ids={token["content"]: token["id"] for token in added},
            )
    rewritten = {**spec, "added_tokens": added, "normalizer": None}
    yield _gigatoken_spec(rewritten, kind, needs_nfc=needs_nfc)


def _split_regexes(pre_tokenizer: Spec | None) -> list[str]:
    """Return the regexes by which a tokenizer.json's byte-level `pre_tokenizer` splits, in order.

    It must be either a lone ByteLevel stage with GPT-2's regex, or plain Split stages followed by a
    ByteLevel stage that does not split. Anything else gives `[]`, and so does a prefix space.
    """
    stages = pretokenizer_stages(pre_tokenizer)
    if not stages:
        return []
    *split_stages, last_stage = stages
    if last_stage.get("type") != "ByteLevel" or last_stage.get("add_prefix_space"):
        return []
    if last_stage.get("use_regex", True):
        return [] if split_stages else [GPT2]
    regexes = [stage.get("pattern", {}).get("Regex") for stage in split_stages]
    are_plain_splits = split_stages == [split_stage(regex) for regex in regexes]
    return regexes if are_plain_splits else []


def _parsed_model(spec: Spec) -> Spec:
    """Return a fully parsed copy of the `model` of `spec`. This is slow for a large model."""
    return msgspec.json.decode(msgspec.json.encode(spec["model"]), type=Spec)


def _as_rank_file(spec: Spec) -> bytes | None:
    """Convert a byte-level tokenizer.json to a tiktoken rank file, which loads twice as fast.

    A rank file has no merges, so this returns None unless the ids imply them. They do if each merge
    makes the next id from two earlier ones, and each token's bytes are merged into that token.

    The result is the file's content, with a line for each token: its bytes in base64, and its id.
    Tokens after the last merged one, such as GPT-2's `<|endoftext|>`, are left out, since the model
    never produces them.
    """
    from tokenizers.models import BPE

    model = _parsed_model(spec)
    ids = model["vocab"]
    merges = [(left, right) for left, right in merge_pairs(model)]
    tokens = sorted(ids, key=ids.get)
    # With `ignore_merges`, a word that is in the vocabulary needs no merge.
    if not model.get("ignore_merges"):
        tokens = tokens[: _BYTE_TOKEN_COUNT + len(merges)]

    first_tokens = [token_bytes(token, byte_level=True) for token in tokens[:_BYTE_TOKEN_COUNT]]
    if sorted(first_tokens) != [bytes([byte]) for byte in range(_BYTE_TOKEN_COUNT)]:
        return None
    if tokens[_BYTE_TOKEN_COUNT:] != list(map("".join, merges)):
        return None
    has_unused_ids = ids[tokens[-1]] != len(tokens) - 1
    if has_unused_ids:
        return None
    if any(max(ids[left], ids[right]) > ids[left + right] for left, right in merges):
        return None
    part_counts = set(map(len, map(BPE(ids, merges).tokenize, tokens)))
    if part_counts != {1}:
        return None

    in_base64 = (base64.b64encode(token_bytes(token, byte_level=True)) for token in tokens)
    return b"".join(b"%s %d\n" % (token, rank) for rank, token in enumerate(in_base64))


def byte_fallback_specs(spec: Spec, kind: Kind, parse_special: bool) -> Iterator[FastSpec]:
    """Yield versions of a Llama-style BPE for the gigatoken engine to load, fastest first.

    Such a BPE has byte fallback, and `▁` for spaces. Nothing is yielded for a tokenizer with
    settings that the engine would ignore.

    Args:
        spec: A tokenizer.json dict with only its `added_tokens`, `normalizer`, `pre_tokenizer` and
            `model`. The model's values may be unparsed JSON.
        kind: The same tokenizer, opened with its own library.
        parse_special: Whether special tokens in a text are to get their own ids.
    """
    forms = _byte_fallback_forms(spec, kind, parse_special)
    can_swap = all(kind.token_to_id(character) is not None for character in SWAPPED_CHARACTERS)
    return map(with_swapped_punctuation, forms) if can_swap else forms


def _byte_fallback_forms(spec: Spec, kind: Kind, parse_special: bool) -> Iterator[FastSpec]:
    """Yield versions of a Llama-style BPE for gigatoken to load, which take unchanged text.

    This is `byte_fallback_specs`, with the same arguments, but without `with_swapped_punctuation`.
    """
    added = _added_tokens_to_match(spec, kind, parse_special)
    if added is None:
        return
    spec = {**spec, "added_tokens": added}
    matches_only_divider = len(added) == 1
    steps = sequence_steps(spec["normalizer"], "normalizers")
    stages = pretokenizer_stages(spec["pre_tokenizer"])

    # The engine would put a dummy prefix after each token that this module adds. So where it is
    # possible, the prefix is taken out of the tokenizer and left to `FastEngine`.
    dummy_prefix: DummyPrefix = "never"
    if [stage["type"] for stage in stages] == ["Metaspace"] and not steps:
        metaspace = stages[0]
        scheme = metaspace.get("prepend_scheme")
        if scheme is None or (scheme == "always" and not matches_only_divider):
            yield _gigatoken_spec(spec, kind)
            return
        spec["pre_tokenizer"] = {**metaspace, "prepend_scheme": "never"}
        if scheme != "never":
            dummy_prefix = "first"
    elif steps == [_ADD_PREFIX_STEP, _MARK_SPACES_STEP] and matches_only_divider:
        spec["normalizer"] = _MARK_SPACES_STEP
        dummy_prefix = "always"
    elif steps not in ([_MARK_SPACES_STEP], [_ADD_PREFIX_STEP, _MARK_SPACES_STEP]):
        return

    complete = _gigatoken_spec(spec, kind, dummy_prefix=dummy_prefix)
    if matches_only_divider:
        by_lines = _split_at_newlines(spec, kind, complete)
        if by_lines:
            yield by_lines
    yield complete


def _split_at_newlines(spec: Spec, kind: Kind, complete: FastSpec) -> FastSpec | None:
    """Return a faster version of a tokenizer for gigatoken, with the newline as an added token.

    More words then repeat, which suits the engine's word cache. Tokens that span a newline are left
    out, and so are those that span words, if there are many. The few lines that contain one are
    encoded again with `complete`, which becomes the result's `fallback`.

    Args:
        spec: The tokenizer.json dict that `complete` was made from. It is not changed.
        kind: The same tokenizer, opened with its own library.
        complete: The version for gigatoken that has every token.

    Returns:
        None if there is no token for a newline, or if most texts would need `complete`.
    """
    model = _parsed_model(spec)
    ids = model["vocab"]
    newline_id = ids.get("\n", ids.get("<0x0A>"))
    if newline_id is None:
        return None
    added = [*spec["added_tokens"], added_token(newline_id, "\n", special=False)]

    left_out = {token for token in ids if "\n" in token and token != "\n"}
    spanning_words = set(filter(_SPANS_WORDS.search, ids))
    if len(spanning_words) > _MOST_TOKENS_SPANNING_WORDS:
        left_out |= spanning_words
    if not left_out:
        rewritten = {**spec, "added_tokens": added, "model": model}
        return _gigatoken_spec(rewritten, kind, dummy_prefix=complete.dummy_prefix)

    # The text of each left-out token becomes an added token, and all of these share one id. A
    # literal `▁` is one too, since it could stand for a space in any of them.
    marker_texts = {SPACE, *(token.lstrip(SPACE).replace(SPACE, " ") for token in left_out)}
    # Gemma has tokens of several newlines, and most texts contain one.
    if any(text.isspace() for text in marker_texts):
        return None
    marker_id = complete.divider_id + 1
    added += [added_token(marker_id, text, special=False) for text in sorted(marker_texts)]
    model["vocab"] = {
        hidden_name(str(token_id)) if token in left_out else token: token_id
        for token, token_id in ids.items()
    }
    model["merges"] = [pair for pair in merge_pairs(model) if "".join(pair) not in left_out]
    continuations = set(_CHARACTER_AFTER_NEWLINE.findall("\0".join(left_out)))

    return FastSpec(
        msgspec.json.encode({**spec, "added_tokens": added, "model": model}),
        engine="gigatoken",
        divider_id=complete.divider_id,
        dummy_prefix=complete.dummy_prefix,
        # The lines that reach the fallback already have their prefix.
        fallback=replace(complete, dummy_prefix="never"),
        fallback_marker_id=marker_id,
        line_continuations="".join(sorted(continuations)),
    )


def _gigatoken_spec(
    spec: Spec, kind: Kind, *, dummy_prefix: DummyPrefix = "never", needs_nfc: bool = False
) -> FastSpec:
    """Serialize the tokenizer.json dict `spec`, and wrap it in a `FastSpec` for gigatoken.

    `spec` must already have `DIVIDER`, the character that joins a batch's texts, as an added token
    with the id `kind.vocab_size`. The keywords are only recorded. They say whether each text must
    be given a leading space, and be normalized to NFC, before the engine sees it.
    """
    return FastSpec(
        msgspec.json.encode(spec),
        engine="gigatoken",
        divider_id=kind.vocab_size,
        dummy_prefix=dummy_prefix,
        needs_nfc=needs_nfc,
    )


def _added_tokens_to_match(spec: Spec, kind: Kind, parse_special: bool) -> list[Spec] | None:
    """Return the `added_tokens` entries that gigatoken should get for the tokenizer.json `spec`.

    Special tokens are only among them with `parse_special`. The ids come from `kind`, the same
    tokenizer in its own library. One more entry comes last, with the id `kind.vocab_size`, for the
    character that joins a batch's texts. Returns None if gigatoken would give wrong ids, as for a
    `single_word` token.
    """
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if parsed_part(spec["model"], key):
            return None

    all_tokens = spec["added_tokens"]
    matched = [token for token in all_tokens if parse_special or not token.get("special")]
    if any(token.get("single_word") or DIVIDER in token["content"] for token in matched):
        return None

    # The reference matches `normalized` tokens in a second pass, after normalizing.
    is_normalized = [bool(token.get("normalized")) for token in matched]
    if any(is_normalized) and (spec["normalizer"] or not all(is_normalized)):
        return None

    matched_texts = {token["content"] for token in matched}
    removed_texts = {token["content"] for token in all_tokens} - matched_texts
    if _can_start_inside(matched_texts, removed_texts):
        return None

    # The reference numbers added tokens by itself, so the ids in the file may be wrong.
    entries = [{**token, "id": kind.token_to_id(token["content"])} for token in matched]
    return [*entries, added_token(kind.vocab_size, DIVIDER, special=False)]


def _can_start_inside(added_tokens: set[str], special_tokens: set[str]) -> bool:
    """Return True if, in some text, one of `added_tokens` starts inside one of `special_tokens`.

    It may lie wholly inside, or run past the end. `tokenizers` does not match it there, even when
    it encodes the special token as text. An engine without the special tokens would.
    """
    all_special = DIVIDER.join(special_tokens)
    if any(token in all_special for token in added_tokens):
        return True
    prefixes = {token[:end] for token in added_tokens for end in range(1, len(token))}
    suffixes = (token[start:] for token in special_tokens for start in range(1, len(token)))
    return not prefixes.isdisjoint(suffixes)
