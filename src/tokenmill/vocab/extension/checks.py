"""Read a newly extended tokenizer back with the stock libraries, before it is published."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from tokenmill.core.errors import TokenmillError
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.auto_tokenizer import (
    AutoTokenizerError,
    encode_with_auto_tokenizer,
    has_transformers,
)
from tokenmill.tokenizer.files.names import JSON_FILE, SENTENCEPIECE_FILE
from tokenmill.tokenizer.files.spec import load_spec
from tokenmill.vocab.extension.base import BaseTokenizer
from tokenmill.vocab.file_agreement import (
    encode_with_sentencepiece,
    encode_with_tokenizers,
    warn_if_files_disagree,
    warn_of_disagreement,
)
from tokenmill.vocab.serving import Serving, model_type_of, where_it_runs

# How many passages of general text a caller should include in the texts to check.
GENERAL_PASSAGES_CHECKED = 20

_EDGE_CASE_TEXTS = [
    "The quick brown fox's 12,345 jumps.\n\n  Indented\twith a tab, and trailing spaces  \r\n",
    " leading space, 中文，标点。 ü é 🦉 <0x41>",
    "loop:\n\tnop  ; x",
    "int main(void) {\n    return 0x1f % n;\n}\n",
]
_EXAMPLE_LENGTH = 80


def check_extension(
    folder: Path, base: BaseTokenizer, texts: Sequence[str], *, transformers: bool
) -> list[str]:
    """Check the extension of `base` in `folder`, and return the names of the libraries that passed.

    Raises TokenmillError if an old token's id has changed, if a text decodes otherwise than with
    the base, or if two libraries give different ids. Decoding is not compared for a text in which
    the base gives its unknown token. A difference between tokenizer.json and tokenizer.model is
    only a warning for a unigram model, or on a text where the base's two files differ too.

    Args:
        folder: The extended tokenizer's files.
        base: The tokenizer that was extended.
        texts: Sample texts to encode. A few edge cases are always added.
        transformers: Whether to try `AutoTokenizer` too, if transformers is installed.
    """
    texts = [*_EDGE_CASE_TEXTS, *texts]
    old_tokenizer = load_spec(base.spec)
    new_tokenizer = tokenizers.Tokenizer.from_buffer((folder / JSON_FILE).read_bytes())
    new_tokenizer.no_padding()
    new_tokenizer.encode_special_tokens = True
    if moved := base.vocab.items() - new_tokenizer.get_vocab().items():
        example, _ = min(moved)
        raise _failed_check_error("an old token's id has changed", example)

    old_ids = encode_with_tokenizers(old_tokenizer, texts)
    new_ids = encode_with_tokenizers(new_tokenizer, texts)
    decoded = new_tokenizer.decode_batch(new_ids, skip_special_tokens=False)
    for text, ids, new_decoded in zip(texts, old_ids, decoded, strict=True):
        if base.tokenizer.unk_id in ids:
            continue  # the extension may have a token for what the base did not know
        if new_decoded != old_tokenizer.decode(ids, skip_special_tokens=False):
            raise _failed_check_error("it does not decode as its base does", text)

    batch = Tokenizer.load(folder).encode_batch(texts)
    tokenmill_ids = [batch.of(index).tolist() for index in range(len(texts))]
    _require_same("tokenmill and tokenizers give different ids", texts, tokenmill_ids, new_ids)
    libraries = ["tokenizers"]

    if (folder / SENTENCEPIECE_FILE).exists():
        comparable = _indices_where_base_files_agree(base, texts, old_ids)
        if "merges" in base.spec["model"]:
            model_ids = encode_with_sentencepiece((folder / SENTENCEPIECE_FILE).read_bytes(), texts)
            for index in comparable:
                if model_ids[index] != new_ids[index]:
                    fault = "sentencepiece and tokenizers give different ids"
                    raise _failed_check_error(fault, texts[index])
            libraries.append("sentencepiece")
        else:
            warn_if_files_disagree(folder, texts)

    if transformers and has_transformers():
        _check_with_transformers(folder, base, texts, expected_ids=new_ids, expected_texts=decoded)
        libraries.append("transformers")
    return libraries


def check_serving(extended: Tokenizer, base: BaseTokenizer, *, transformers: bool) -> Serving:
    """Return whether transformers, vLLM and llama.cpp will give the ids of `extended`.

    It is judged as the tokenizer of the model that `base` came with. With `transformers`, that
    library may be asked in a subprocess.
    """
    model_type = model_type_of(base.tokenizer)
    # Without a model type, transformers would only repeat what `check_extension` has done.
    return where_it_runs(extended, model_type, ask=transformers and bool(model_type))


def _indices_where_base_files_agree(
    base: BaseTokenizer, texts: Sequence[str], json_ids: Sequence[list[int]]
) -> list[int]:
    """Return the indices of the `texts` on which the base's two vocabulary files agree.

    `json_ids` are each text's ids from its tokenizer.json, and are compared with those from its
    tokenizer.model, which must exist. Warns if any differ, since the extension's two files cannot
    be expected to agree on those.
    """
    model_ids = encode_with_sentencepiece(base.tokenizer.files[SENTENCEPIECE_FILE], texts)
    agreeing = [index for index, ids in enumerate(model_ids) if ids == json_ids[index]]
    if len(agreeing) < len(texts):
        warn_of_disagreement("The base's", len(texts) - len(agreeing), len(texts))
    return agreeing


def _check_with_transformers(
    folder: Path,
    base: BaseTokenizer,
    texts: list[str],
    *,
    expected_ids: Sequence[list[int]],
    expected_texts: Sequence[str],
) -> None:
    """Raise TokenmillError unless `AutoTokenizer` loads `folder`, and agrees with `tokenizers`.

    It must encode `texts` as `expected_ids`, and decode those as `expected_texts`. Decoding is not
    compared if the base's configuration has transformers clean up spaces.
    """
    try:
        served = encode_with_auto_tokenizer(str(folder), texts, split_special_tokens=True)
    except AutoTokenizerError as error:
        raise TokenmillError(
            f"transformers could not load the new tokenizer ({error}), so nothing was written. "
            "If it is transformers that is broken, pass --no-check-transformers."
        ) from None
    _require_same(
        "AutoTokenizer and tokenizers give different ids", texts, served.ids, expected_ids
    )
    if not base.tokenizer.config.get("clean_up_tokenization_spaces"):
        _require_same("AutoTokenizer decodes it differently", texts, served.decoded, expected_texts)


def _require_same(
    fault: str, texts: Sequence[str], actual: Sequence[object], expected: Sequence[object]
) -> None:
    """Raise TokenmillError unless `actual` equals `expected`, item by item.

    Both have one result for each of `texts`. The message names `fault`, and quotes the first text
    whose results differ.
    """
    for text, actual_result, expected_result in zip(texts, actual, expected, strict=True):
        if actual_result != expected_result:
            raise _failed_check_error(fault, text)


def _failed_check_error(fault: str, example: str) -> TokenmillError:
    """Return the error that names a check's `fault`, and quotes the text or token that shows it."""
    return TokenmillError(
        f"The new tokenizer failed its check, so nothing was written: {fault}, "
        f"for {example[:_EXAMPLE_LENGTH]!r}. This base is not supported as it is; please report it."
    )
