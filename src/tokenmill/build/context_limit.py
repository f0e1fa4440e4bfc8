"""Tell the user when an advised `--seq-len` is more than the model takes."""

from tokenmill.tokenizer import Tokenizer


def context_limit_note(tokenizer: Tokenizer, seq_len: int) -> str:
    """Return a sentence to append to advice, if `seq_len` exceeds the model's limit, or else "".

    The limit is the `model_max_length` in the tokenizer's config. The sentence starts with a space.
    """
    limit = tokenizer.config.get("model_max_length")
    if type(limit) is not int or seq_len <= limit:
        return ""
    return (
        f" But the tokenizer says that its model takes at most {limit:,} tokens "
        "(model_max_length), so longer rows need a model with a longer context."
    )
