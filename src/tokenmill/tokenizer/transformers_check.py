"""Check that `AutoTokenizer` gives tokenmill's ids for a folder, if transformers is installed.

The result is cached on disk, unless transformers failed. It only ever leads to a warning, so no
output depends on whether transformers is installed.
"""

import os

import msgspec

from tokenmill.core.cache import CacheEntry, installation_key
from tokenmill.core.hashing import checksum
from tokenmill.core.progress import log, warn
from tokenmill.tokenizer.auto_tokenizer import (
    BOS_PROBE,
    SCRIPT,
    AutoTokenizerError,
    encode_with_auto_tokenizer,
    has_transformers,
)
from tokenmill.tokenizer.core import Tokenizer
from tokenmill.tokenizer.fast.probes import EDGE_CASE_TEXTS, added_token_probe
from tokenmill.tokenizer.files.configs import parse_json_file
from tokenmill.tokenizer.files.names import CONFIG_FILE, JSON_FILE, MODEL_CONFIG_FILE

# Setting this to 0 turns the comparison off.
_ENVIRONMENT_VARIABLE = "TOKENMILL_ASK_TRANSFORMERS"
_IDS_SHOWN = 6
_LONGEST_TEXT_SHOWN = 40


class TransformersComparison(msgspec.Struct):
    """How `AutoTokenizer` compares with tokenmill on one tokenizer.

    Attributes:
        name: The name of the class that it chose. Empty if it failed, or was not tried.
        difference: A phrase that shows where its ids first differ, or None if they never do.
        chat: `PROBE_CHAT` as its chat template renders it, or None if it rendered none.
        failure: The error with which it failed to load the tokenizer, or None.
    """

    name: str = ""
    difference: str | None = None
    chat: str | None = None
    failure: str | None = None


def warn_if_transformers_differs(
    tokenizer: Tokenizer, *, bos_is_chosen: bool = False
) -> TransformersComparison:
    """Warn if the tokenizer's folder contradicts itself, or if `AutoTokenizer` gives other ids.

    The first comparison for a tokenizer runs transformers in a subprocess, and is cached on disk. A
    folder that has neither a tokenizer_config.json nor a config.json is not compared.

    Args:
        tokenizer: Only one that came from `Tokenizer.load` is checked.
        bos_is_chosen: The user gave `--bos`, so there is no need to warn of a missing BOS.

    Returns:
        A struct with the `name` of the class that transformers chose, the first `difference` in
        ids, a sample `chat` as it renders it, and any `failure` to load. All are empty if no
        comparison could be made.
    """
    origin = tokenizer.origin
    if origin is None:
        return TransformersComparison()
    origin.consolidated.warn(tokenizer.name, bos_is_chosen=bos_is_chosen)
    if {CONFIG_FILE, MODEL_CONFIG_FILE}.isdisjoint(origin.found.files):
        return TransformersComparison()

    comparison = compare_with_transformers(tokenizer) or TransformersComparison()
    mismatched_class = origin.consolidated.mismatched_class
    if mismatched_class and (comparison.difference or not has_transformers()):
        example = f" ({comparison.difference})" if comparison.difference else ""
        warn(
            f"{tokenizer.name} names the class {mismatched_class}, which pre-tokenizes text "
            f"differently from its {JSON_FILE}. So AutoTokenizer in transformers 5 gives it other "
            f"ids, perhaps for much of your text{example}. tokenmill follows the file: train and "
            "serve with the tokenizer/ folder that it writes."
        )
    elif comparison.failure:
        warn(
            f"AutoTokenizer cannot load {tokenizer.name} ({comparison.failure}), so tokenmill "
            "could not compare their ids. To serve this tokenizer with transformers, upgrade "
            "transformers, or try `tokenmill tokenizer convert`."
        )
    elif comparison.difference:
        from importlib.metadata import version

        warn(
            f"AutoTokenizer gives other ids than the files of {tokenizer.name} say, as "
            f"{comparison.name} in transformers {version('transformers')}: "
            f"{comparison.difference}. "
            "tokenmill follows the files. To serve these ids, load a dataset's tokenizer folder "
            "with PreTrainedTokenizerFast. To train on AutoTokenizer's, save it with "
            "save_pretrained, and give -t that folder."
        )
    return comparison


def compare_with_transformers(
    tokenizer: Tokenizer, model_type: str | None = None
) -> TransformersComparison | None:
    """Compare the ids of `tokenizer` with those that `AutoTokenizer` gives for the same folder.

    The first call starts a subprocess. Its result is cached on disk, for the same tokenizer files,
    config.json and `model_type`. A failure is not, since its cause may be a kill, a lack of memory,
    or a library that is installed later.

    Args:
        tokenizer: The tokenizer, from `Tokenizer.load`.
        model_type: Have transformers read the folder as if it held a model of this type.

    Returns:
        A struct whose `difference` describes the first mismatch, and whose `failure` is the error
        with which transformers failed. Both are None if the ids agree. The result itself is None if
        transformers is not installed, TOKENMILL_ASK_TRANSFORMERS is 0, or the tokenizer has no
        folder that transformers could load.
    """
    if not (tokenizer.origin and tokenizer.file_kind.loads_in_transformers):
        return None
    files, address, revision = tokenizer.origin.found
    if not address or os.environ.get(_ENVIRONMENT_VARIABLE) == "0" or not has_transformers():
        return None
    if model_type == parse_json_file(files, MODEL_CONFIG_FILE).get("model_type"):
        model_type = None

    file_checksums = {name: checksum([content]) for name, content in files.items()}
    # A local folder's path is no part of the key, so that its copies share the result.
    hub_name = address if revision else None
    tokenizer_key = (file_checksums, hub_name, tokenizer.content_hash, model_type)
    libraries = installation_key("transformers", "tokenizers")
    entry = CacheEntry("served", tokenizer_key, libraries, SCRIPT, EDGE_CASE_TEXTS)
    cached = entry.read(TransformersComparison)
    if cached and cached.failure is None:  # release a66fb29 cached failures too
        return cached

    # AutoTokenizer chooses its class by the model too, so one tokenizer may be compared again.
    if model_type:
        subject = f"as it would load this tokenizer for a {model_type!r} model"
    elif MODEL_CONFIG_FILE in files:
        subject = "as it loads this model's folder"
    else:
        subject = "as it loads this tokenizer without a model"
    log.info("Comparing with AutoTokenizer, %s. The result is cached for these files.", subject)
    comparison = _compare_uncached(tokenizer, address, revision, model_type)
    if comparison.failure is None:
        entry.write(comparison)
    return comparison


def _compare_uncached(
    tokenizer: Tokenizer, address: str, revision: str | None, model_type: str | None
) -> TransformersComparison:
    """Encode test texts with both `tokenizer` and `AutoTokenizer`, and find the first difference.

    transformers runs in a subprocess. It loads the folder or hub name `address` at the commit
    `revision`, as if beside a model of `model_type` if that is given. The result's `difference` is
    a phrase, or None if the ids agree. If transformers fails, its error is the result's `failure`.
    """
    learnt_ids = [tokenizer.token_to_id(token) for token in sorted(tokenizer.learnt_tokens)]
    texts = [
        *EDGE_CASE_TEXTS,
        *map(added_token_probe, tokenizer.added_tokens),
        tokenizer.decode(token_id for token_id in learnt_ids if token_id),
    ]
    try:
        auto = encode_with_auto_tokenizer(address, texts, revision=revision, model_type=model_type)
    except AutoTokenizerError as error:
        return TransformersComparison(failure=str(error))

    texts += [auto.chat or "", BOS_PROBE]
    auto_id_lists = [*auto.ids, auto.chat_ids, auto.bos_probe_ids]
    encoded = tokenizer.file_kind.encode(texts, parse_special=True)
    own_id_lists = [encoded.of(index).tolist() for index in range(len(texts))]
    own_id_lists[-1] = [*tokenizer.prefix_ids, *own_id_lists[-1], *tokenizer.suffix_ids]

    difference = None
    for text, own_ids, auto_ids in zip(texts, own_id_lists, auto_id_lists, strict=True):
        if own_ids != auto_ids:
            difference = _describe_difference(tokenizer, text, own_ids, auto_ids)
            break
    return TransformersComparison(name=auto.name, difference=difference, chat=auto.chat)


def _describe_difference(
    tokenizer: Tokenizer, text: str, own_ids: list[int], auto_ids: list[int]
) -> str:
    """Return a phrase that shows where our ids for `text` and transformers' first differ.

    `own_ids` are tokenmill's and `auto_ids` are `AutoTokenizer`'s, and they must differ. The phrase
    has a few ids of each, and the text of tokenmill's.
    """
    shorter_length = min(len(own_ids), len(auto_ids))
    position = 0
    while position < shorter_length and own_ids[position] == auto_ids[position]:
        position += 1
    shown = slice(max(position - 1, 0), position + _IDS_SHOWN)
    near = tokenizer.decode(own_ids[shown]) or text[:_LONGEST_TEXT_SHOWN]
    return f"near {near!r} it gives {auto_ids[shown]} where tokenmill gives {own_ids[shown]}"
