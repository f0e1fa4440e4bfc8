"""One `Tokenizer` class for every kind of tokenizer file, with fast engines that are checked.

`Tokenizer.load` has `files` find a tokenizer and merge its folder into one tokenizer.json. `kinds`
opens the result with its reference, the library that defines its ids. `Tokenizer.encode_batch`
then passes a `TextBatch` to `fast`, which encodes it with a faster engine, compares a sample with
the reference, and returns an `Encoded`.

Subpackages:
    files: Finds a tokenizer's files, and converts between their formats.
    kinds: Opens each kind of file with its reference.
    fast: The fast engines, and the checks on them.

The class and its data:
    core: `Tokenizer`.
    text_batch: `TextBatch`, the texts that go in.
    encoded: `Encoded`, the ids that come out.
    token_bytes: Converts between one token's name and the bytes that it stands for.
    byte_table: Looks up the bytes and the positions of many ids at once.
    cache: Keeps converted tokenizers, and verdicts on their engines, on disk.
    literal_patterns: Searches a text for any of several tokens.
    word_ends: Finds the positions that no token of a byte-level tokenizer can span.

Built on `Tokenizer`:
    long_texts: Encodes a text in parts, with the ids that it has as a whole.
    batch_decoder: Turns many documents' ids back into their text.
    control_tokens: Keeps control tokens in a user's text from being parsed.
    training_config: Sets the BOS, stop tokens and chat templates that a model is trained with.
    transformers_check: Warns if `AutoTokenizer` gives other ids.
    auto_tokenizer: Calls `AutoTokenizer` in a subprocess, for that check.
"""

from tokenmill.tokenizer.core import Tokenizer
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.checked_engine import EngineChoice

__all__ = ["Encoded", "EngineChoice", "Tokenizer"]
