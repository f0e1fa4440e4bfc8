"""Make gigatoken end a word at `_` and `(`, by swapping them with `!` and `?`.

For a Llama-style BPE, gigatoken caches the ids of each word. A word ends at a space, or before one
of `.,");:!?` where no token spans the cut. In source code such words are long and seldom repeat, as
`kfree(dev_priv` shows, so most of them miss the cache.

BPE does not care what a character is called. So if two characters trade places in the vocabulary
and in the text, the ids stay the same. Prose loses little, because `!` and `?` are rare in it.
"""

import msgspec
from msgspec.structs import replace

from tokenmill.tokenizer.fast.fast_spec import FastSpec
from tokenmill.tokenizer.files.spec import parse_top_level, parsed_part

# None of these is JSON syntax or occurs in a byte token's name, so unparsed JSON can be translated.
SWAPPED_CHARACTERS = "!?_("
_SWAP_TABLE = bytes.maketrans(SWAPPED_CHARACTERS.encode(), b"_(!?")


def swap_punctuation(utf8: bytes) -> bytes:
    """Return `utf8` with `!` and `_` swapped, and `?` and `(`."""
    return utf8.translate(_SWAP_TABLE)


def with_swapped_punctuation(form: FastSpec) -> FastSpec:
    """Return a copy of gigatoken's `form` that encodes text which went through `swap_punctuation`.

    `form.content` must be a tokenizer.json that has a token for each of `SWAPPED_CHARACTERS`,
    because byte fallback would not follow the swap.
    """
    parts = parse_top_level(form.content)
    model = parse_top_level(parts["model"])
    for key in ("vocab", "merges"):
        # Encoding it again writes out any character that the file has as an escape sequence.
        unescaped = msgspec.json.encode(parsed_part(model, key))
        model[key] = msgspec.Raw(swap_punctuation(unescaped))
    added_tokens = [
        {**token, "content": swap_punctuation(token["content"].encode()).decode()}
        for token in parsed_part(parts, "added_tokens")
    ]
    content = msgspec.json.encode({**parts, "added_tokens": added_tokens, "model": model})
    return replace(form, content=content, swaps_punctuation=True)
