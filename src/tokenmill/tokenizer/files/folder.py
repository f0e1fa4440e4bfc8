"""Consolidate a tokenizer folder: put everything that affects its ids into one tokenizer.json.

A folder spreads a tokenizer over many files, which a class of transformers then interprets. The
consolidated files give the ids that transformers serves, and every library reads them alike:

1. A SentencePiece model, `vocab.json` with `merges.txt`, or `tekken.json` is converted. A
   SentencePiece model that no other file adds to stays as it is.
2. The class decides where a dummy prefix (a leading space) goes, by `legacy` and
   `add_prefix_space`.
3. Tokens that other files declare are added.
4. The BOS is that of the post-processor, or of `add_bos_token` where there was no tokenizer.json.
5. A class that would split words differently from the file is replaced by the generic class.

Consolidating the result again changes nothing.
"""

from collections.abc import Mapping
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.files.added_tokens import (
    assign_added_token_ids,
    declared_tokens,
    merged_config,
    token_text,
)
from tokenmill.tokenizer.files.byte_level_json import (
    byte_level_json,
    merged_tokens,
    read_merges,
    tekken_json,
)
from tokenmill.tokenizer.files.configs import json_bytes, parse_json_file, stop_ids
from tokenmill.tokenizer.files.names import (
    CONFIG_FILE,
    EXTENSION_FILE,
    GENERATION_FILE,
    JSON_FILE,
    MERGES_FILE,
    MODEL_CONFIG_FILE,
    RANKS_FILE,
    SENTENCEPIECE_FILE,
    TEKKEN_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    VOCAB_FILE,
)
from tokenmill.tokenizer.files.sentencepiece_json import metaspace_parts
from tokenmill.tokenizer.files.spec import (
    Spec,
    added_tokens_decoder,
    parse_top_level,
    parsed_part,
    pretokenizer_stages,
    template_processor,
)
from tokenmill.tokenizer.files.split_patterns import PATTERNS, token_contradicting_pattern
from tokenmill.tokenizer.files.transformers_classes import (
    BYTE_LEVEL_CLASSES,
    CLASS_OF_MODEL_TYPE,
    GENERIC_CLASS,
    LLAMA_CLASS,
    MODEL_TYPES_IGNORING_CLASS,
    QWEN2_CLASS,
    splits_like_class,
)
from tokenmill.tokenizer.kinds import open_kind
from tokenmill.tokenizer.kinds.tokenizers_library import post_processor_ids
from tokenmill.tokenizer.token_bytes import SPACE

_KEPT_FILES = (JSON_FILE, SENTENCEPIECE_FILE, TEMPLATE_FILE, GENERATION_FILE, EXTENSION_FILE)
_LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_TEKKEN_CONFIG = {**_LLAMA_ROLES, "pad_token": "<pad>", "add_bos_token": True}
_END_OF_TEXT = "<|endoftext|>"
# A vocabulary that marks the ends of words with `</w>` has such a token among this many.
_TOKENS_SEARCHED_FOR_WORD_ENDS = 1000
# For messages: what is notable about each of Metaspace's schemes for the dummy prefix.
_PREFIX_SCHEME_DESCRIPTIONS = {
    "always": "on no text that starts with a space",
    "first": "only at the start of a text",
    "never": "nowhere",
}


class ConsolidatedFolder(NamedTuple):
    """A folder's consolidated files, and what was found while making them.

    Attributes:
        files: The content of each file, under its standard name.
        changes: A phrase for each reason why the ids differ from those of the vocabulary file
            alone.
        id_conflicts: A phrase for each added token that could not get the id that it declares.
        missing_bos_reason: Why no BOS is added although one might be expected, or None.
        mismatched_class: The class that the folder names, if it splits words differently from the
            tokenizer.json, or else None.
    """

    files: dict[str, bytes]
    changes: list[str]
    id_conflicts: list[str]
    missing_bos_reason: str | None
    mismatched_class: str | None

    def warn(self, name: str, *, bos_is_chosen: bool) -> None:
        """Log warnings about the problems that were found in the tokenizer folder called `name`.

        One is for the first added token that could not get the id that it declares. The other says
        that texts get no BOS although one might be expected. It is left out if `bos_is_chosen`,
        which means that the user gave `--bos`.
        """
        if self.id_conflicts:
            warn(f"{name} contradicts itself: {self.id_conflicts[0]}. Correct its {CONFIG_FILE}.")
        if self.missing_bos_reason and not bos_is_chosen:
            warn(
                f"No BOS is put before a text, because transformers adds none for {name}: "
                f"{self.missing_bos_reason}. If the model needs one, give --bos TOKEN to "
                "`pretrain`, or to `tokenizer convert` for a folder that adds it."
            )


def consolidate_folder(files: Mapping[str, bytes], name: str) -> ConsolidatedFolder:
    """Merge a folder's configuration into its tokenizer.json, as transformers would apply it.

    Other vocabulary formats are converted to a tokenizer.json where needed. The folder is not
    changed, and the result is cached on disk.

    Args:
        files: The content of each file, under its standard name. It is not changed.
        name: What error messages call the tokenizer.

    Returns:
        A named tuple. Its `files` are the new contents by name, and its other fields describe the
        changes and problems that were found.

    Raises:
        TokenmillError: The files are malformed, or do not say how to split text into words.
    """
    cached = ConversionCache(files.values()).get(
        "folders",
        list(files),
        kind=ConsolidatedFolder,
        compute=lambda: _consolidate_for_cache(files, name),
    )
    all_contents = {file: content or files[file] for file, content in cached.files.items()}
    return cached._replace(files=all_contents)


def _consolidate_for_cache(files: Mapping[str, bytes], name: str) -> ConsolidatedFolder:
    """Consolidate a tokenizer's files, and give `b""` as the content of each unchanged one.

    Usually the large tokenizer.json is one of those, and the cache then needs no copy of it.
    """
    try:
        folder = _FolderConsolidator(files, name).consolidate()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TokenmillError(f"{name} is not a usable tokenizer: {error}") from None
    changed_contents = {
        file: b"" if content == files.get(file) else content
        for file, content in folder.files.items()
    }
    return folder._replace(files=changed_contents)


class _FolderConsolidator:
    """Carries out this module's steps on one folder, once.

    Each step edits the tokenizer.json (`spec`) and the tokenizer's configuration in place. The
    parts of `spec` stay unparsed until they are needed, since a large model takes half a second.
    """

    def __init__(self, files: Mapping[str, bytes], name: str) -> None:
        """Parse the configurations in `files`, and find the class that transformers would use.

        `files` maps the names of a tokenizer folder's files to their contents. `name` is what error
        messages call the tokenizer.
        """
        self._files = files
        self._name = name
        self._config = merged_config(files)
        self._model_config = parse_json_file(files, MODEL_CONFIG_FILE)

        model_type = self._model_config.get("model_type", "")
        class_name = (
            self._config.get("tokenizer_class")
            or self._model_config.get("tokenizer_class")
            or CLASS_OF_MODEL_TYPE.get(model_type, "")
        )
        self._class = class_name.removesuffix("Fast")
        self._is_rebuilt_by_llama_class = (
            self._class == LLAMA_CLASS and model_type not in MODEL_TYPES_IGNORING_CLASS
        )

        self._changes: list[str] = []
        self._id_conflicts: list[str] = []
        self._missing_bos_reason: str | None = None
        self._mismatched_class: str | None = None

    def consolidate(self) -> ConsolidatedFolder:
        """Merge the folder's configuration into its tokenizer.json, in memory. Call it only once.

        Returns a named tuple with the new `files` by name, and the changes and problems that were
        found. Files that are no longer needed, such as config.json, are left out. An unchanged
        tokenizer.json keeps its bytes.
        """
        files = {
            name: content
            for name, content in self._files.items()
            if name in _KEPT_FILES or name.startswith(TEMPLATE_FOLDER)
        }
        if spec := self._initial_spec():
            original = dict(spec)
            self._apply_llama_rules(spec)
            self._apply_add_prefix_space(spec)
            self._add_declared_tokens(spec)
            self._reconcile_bos_and_eos(spec)
            self._replace_mismatched_class(spec)
            if spec != original or JSON_FILE not in files:
                files[JSON_FILE] = msgspec.json.encode(spec)

        for key, token in self._config.items():
            if key.endswith("_token") and isinstance(token, dict):
                self._config[key] = token_text(token)
        if self._config:
            files[CONFIG_FILE] = json_bytes(self._config)

        # config.json is not kept, and the EOS alone cannot stand for several stop tokens.
        model_stop_ids = stop_ids(self._model_config)
        if GENERATION_FILE not in files and len(model_stop_ids) > 1:
            files[GENERATION_FILE] = json_bytes({"eos_token_id": model_stop_ids})

        return ConsolidatedFolder(
            files=files,
            changes=self._changes,
            id_conflicts=self._id_conflicts,
            missing_bos_reason=self._missing_bos_reason,
            mismatched_class=self._mismatched_class,
        )

    def _initial_spec(self) -> Spec | None:
        """Return the tokenizer.json to edit: the folder's own, or one converted from its files.

        The values of the folder's own are left as unparsed JSON. A conversion also sets the default
        special tokens and the generic tokenizer class in `self._config`.

        Returns:
            A dict, or None if the vocabulary file is to be used as it is. That is so for a Nano
            file, and for a file that no configuration affects.

        Raises:
            TokenmillError: The folder has only tiktoken ranks, which lack a split pattern.
        """
        if JSON_FILE in self._files:
            parts: Spec = parse_top_level(self._files[JSON_FILE])
            is_configured = self._config or self._model_config
            return parts if "model" in parts and is_configured else None
        if RANKS_FILE in self._files:
            raise TokenmillError(
                f"{self._name} has tiktoken ranks, which do not say how text is cut into words. "
                f"Run: tokenmill tokenizer convert {self._name} -o DIR --pattern NAME"
            )

        if SENTENCEPIECE_FILE in self._files:
            spec = self._convert_sentencepiece()
        elif TEKKEN_FILE in self._files:
            spec = tekken_json(self._files[TEKKEN_FILE])
            self._config = _TEKKEN_CONFIG | self._config
        else:
            spec = self._convert_vocab_and_merges()
        if spec:
            self._config["tokenizer_class"] = GENERIC_CLASS
        return spec

    def _convert_sentencepiece(self) -> Spec | None:
        """Return the folder's SentencePiece model as a tokenizer.json dict, if it needs to be one.

        It does if the folder names `LlamaTokenizer`, adds tokens or sets `legacy: false`. Otherwise
        the result is None, and nothing changes. A conversion makes the model's BOS, EOS and pad the
        defaults in `self._config`. Where `add_bos_token` is not set, it is turned on if no class is
        named, and otherwise the missing BOS is recorded for a warning.
        """
        config = self._config
        model = open_kind({SENTENCEPIECE_FILE: self._files[SENTENCEPIECE_FILE]}, self._name)
        model_tokens = set(model.whole_tokens())
        declared = declared_tokens(self._files, config, existing=[])
        adds_tokens = any(token["content"] not in model_tokens for token in declared)
        legacy_is_off = config.get("legacy") is False
        if not (self._class == LLAMA_CLASS or adds_tokens or legacy_is_off):
            return None

        spec = model.as_spec() or {}
        roles = {f"{role}_token": token for role, token in model.roles.items()}
        self._config = roles | config
        if legacy_is_off and _normalizer_adds_prefix(spec) and not self._is_rebuilt_by_llama_class:
            spec |= metaspace_parts(spec, "first")
            self._changes.append("`legacy: false` puts no dummy prefix after an added token")
        if "add_bos_token" not in config and "bos" in model.roles:
            if self._class:
                self._record_missing_bos("its configuration has no add_bos_token")
            else:
                # Nothing says how it is served, and SentencePiece models usually get a BOS.
                self._config["add_bos_token"] = True
        return spec

    def _convert_vocab_and_merges(self) -> Spec:
        """Return the folder's vocab.json and merges.txt as a byte-level tokenizer.json dict.

        The files have no split pattern. If the folder names Qwen's class, the result has Qwen's
        pattern and NFC, and `<|endoftext|>` becomes the default EOS and pad in `self._config`.
        Otherwise it has GPT-2's pattern, and that token, if it exists, is the default BOS and EOS.

        Raises:
            ValueError: The vocabulary is not byte-level.
            TokenmillError: No known class is named, and the merges contradict GPT-2's pattern.
        """
        vocab = parse_json_file(self._files, VOCAB_FILE)
        first_tokens = islice(vocab, _TOKENS_SEARCHED_FOR_WORD_ENDS)
        if "Ġ" not in vocab or any(token.endswith("</w>") for token in first_tokens):
            raise ValueError(f"its {VOCAB_FILE} is not byte-level. Save it as a tokenizer.json")

        merges = read_merges(self._files[MERGES_FILE])
        is_qwen = self._class == QWEN2_CLASS
        regex = PATTERNS["qwen2" if is_qwen else "gpt2"]
        if self._class not in BYTE_LEVEL_CLASSES:
            token = token_contradicting_pattern(regex, merged_tokens(merges))
            if token:
                raise TokenmillError(
                    f"{self._name} does not say how text is cut into words, and GPT-2's pattern "
                    f"would cut its token {token!r}. Run: tokenmill tokenizer convert "
                    f"{self._name} -o DIR --pattern NAME"
                )

        spec = byte_level_json(vocab, merges, regex)
        if is_qwen:
            spec["normalizer"] = {"type": "NFC"}
            self._config = {"eos_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT} | self._config
        elif _END_OF_TEXT in vocab:
            self._config = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT} | self._config
        return spec

    def _apply_llama_rules(self, spec: Spec) -> None:
        """Edit the tokenizer.json `spec` in place, to add a leading space like `LlamaTokenizer`.

        Nothing happens unless the folder names that class and `spec` is in SentencePiece's style.
        Then `self._config` gets that class's default special tokens, and names the generic class.
        `legacy` and `add_prefix_space` decide where the space goes, and a change is recorded.
        `spec` stays as it is for model types such as Mistral, where transformers ignores the class.
        """
        parts = {key: parsed_part(spec, key) for key in ("normalizer", "pre_tokenizer", "decoder")}
        # Many byte-level tokenizers are labeled as Llama's, and would be ruined by its rules.
        is_sentencepiece_style = SPACE in str(parts) and "ByteLevel" not in str(parts)
        if self._class != LLAMA_CLASS or not is_sentencepiece_style:
            return
        self._config = _LLAMA_ROLES | self._config | {"tokenizer_class": GENERIC_CLASS}
        if not self._is_rebuilt_by_llama_class:
            return

        if self._config.get("add_prefix_space") is False:
            scheme = "never"
        elif self._config.get("legacy"):
            scheme = "always"
        else:
            scheme = "first"
        new_parts = metaspace_parts(parts, scheme)
        if new_parts["pre_tokenizer"] != parts["pre_tokenizer"]:
            spec.update(new_parts)
            where = _PREFIX_SCHEME_DESCRIPTIONS[scheme]
            self._changes.append(f"`legacy` and `add_prefix_space` put a dummy prefix {where}")

    def _apply_add_prefix_space(self, spec: Spec) -> None:
        """Copy the configured `add_prefix_space` into the tokenizer.json `spec`, in place.

        This is only done if the folder names GPT-2's or Qwen's class. It sets the ByteLevel
        pre-tokenizer, and a missing setting counts as false. A change is recorded in
        `self._changes`.
        """
        if self._class not in BYTE_LEVEL_CLASSES:
            return
        pre_tokenizer = parsed_part(spec, "pre_tokenizer")
        wanted = bool(self._config.get("add_prefix_space"))
        for stage in pretokenizer_stages(pre_tokenizer):
            if stage["type"] == "ByteLevel" and bool(stage.get("add_prefix_space")) != wanted:
                stage["add_prefix_space"] = wanted
                spec["pre_tokenizer"] = pre_tokenizer
                self._changes.append(
                    f"its configuration has `add_prefix_space: {str(wanted).lower()}`"
                )

    def _add_declared_tokens(self, spec: Spec) -> None:
        """Put the added tokens that other files declare into the tokenizer.json `spec`, in place.

        They also go into `self._config`, and the change and any id conflicts are recorded. `spec`
        stays as it is if it has them all, with the same ids and flags. Either way, a BOS or EOS
        that the configuration lacks is taken from config.json.
        """
        existing = parsed_part(spec, "added_tokens") or []
        self._take_roles_from_model_config(existing)
        tokens = declared_tokens(self._files, self._config, existing)
        if JSON_FILE not in self._files and _normalizer_adds_prefix(spec):
            # A normalized token would get the dummy prefix too, and match only after a space.
            tokens = [{**token, "normalized": False} for token in tokens]
        new_texts = [token["content"] for token in tokens if token not in existing]
        if not new_texts:
            return

        spec["model"] = parsed_part(spec, "model")
        self._id_conflicts += assign_added_token_ids(tokens, spec["model"], existing)
        tokens.sort(key=itemgetter("id"))
        spec["added_tokens"] = tokens
        self._config["added_tokens_decoder"] = added_tokens_decoder(tokens)
        self._changes.append(
            f"it declares {len(new_texts):,} added token(s) or their flags, "
            f"such as {new_texts[-1]!r}"
        )

    def _take_roles_from_model_config(self, added_tokens: list[Spec]) -> None:
        """Fill in a missing `bos_token` or `eos_token` in `self._config`, from config.json's id.

        The id is looked up in `added_tokens`, the entries of a tokenizer.json. If none has it,
        nothing is set.
        """
        for role in ("bos_token", "eos_token"):
            role_id = self._model_config.get(f"{role}_id")
            texts = [token["content"] for token in added_tokens if token["id"] == role_id]
            if texts and role not in self._config:
                self._config[role] = texts[0]

    def _reconcile_bos_and_eos(self, spec: Spec) -> None:
        """Make the tokenizer.json `spec` and `self._config` agree on the tokens around a text.

        If `spec` was converted from another format, its post-processor is replaced in place by one
        that follows `add_bos_token` and `add_eos_token`. If the folder had a tokenizer.json, its
        post-processor wins: a configured `add_bos_token` is corrected, and a BOS that is lost in
        this way is recorded for a warning.
        """
        config = self._config
        if JSON_FILE not in self._files:
            spec["post_processor"] = template_processor(
                before=self._token_added_to_texts(spec, "bos"),
                after=self._token_added_to_texts(spec, "eos"),
            )
        elif "add_bos_token" in config:
            prefix_ids, _ = post_processor_ids(parsed_part(spec, "post_processor"), self._name)
            if config["add_bos_token"] and not prefix_ids and token_text(config.get("bos_token")):
                self._record_missing_bos(
                    f"its configuration has add_bos_token, but its {JSON_FILE} adds none"
                )
            config["add_bos_token"] = bool(prefix_ids)

    def _token_added_to_texts(self, spec: Spec, role: str) -> list[tuple[str, int]]:
        """Return `[(text, id)]` for the BOS or EOS, if the configuration adds it to every text.

        `role` is "bos" or "eos". The configuration must set `add_{role}_token`, and its
        `{role}_token` must be among the added tokens of the tokenizer.json `spec`. Otherwise the
        result is `[]`. The post-processor is not consulted.
        """
        ids = {token["content"]: token["id"] for token in spec["added_tokens"]}
        text = token_text(self._config.get(f"{role}_token")) or ""
        if self._config.get(f"add_{role}_token") and text in ids:
            return [(text, ids[text])]
        return []

    def _replace_mismatched_class(self, spec: Spec) -> None:
        """Set `tokenizer_class` to the generic class, if the named one would split words wrongly.

        This applies to GPT-2's and Qwen's classes, which ignore the pre-tokenizer of the
        tokenizer.json `spec`. `self._config` is changed and the old class is recorded. `spec` is
        only read.
        """
        if self._class not in BYTE_LEVEL_CLASSES:
            return
        if not splits_like_class(self._class, parsed_part(spec, "pre_tokenizer")):
            self._mismatched_class = self._class
            self._config["tokenizer_class"] = GENERIC_CLASS

    def _record_missing_bos(self, reason: str) -> None:
        """Record why texts get no BOS, for a later warning."""
        self._changes.append(f"{reason}, so no BOS is served")
        self._missing_bos_reason = reason


def _normalizer_adds_prefix(spec: Spec) -> bool:
    """Return True if the parsed normalizer of `spec` has a step that adds the dummy prefix."""
    return "Prepend" in str(spec["normalizer"])
