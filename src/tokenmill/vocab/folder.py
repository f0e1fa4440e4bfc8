"""The files in a tokenizer's folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.atomic import atomic_folder
from tokenmill.tokenizer.files import CONFIG_FILE, JSON_FILE, SENTENCEPIECE_FILE, TEMPLATE_FILE
from tokenmill.vocab.base import Base, NewToken
from tokenmill.vocab.specs import Spec, adding_bos

EXTENSION_FILE = "extension.json"

_OPTIONAL_FILES = (SENTENCEPIECE_FILE, TEMPLATE_FILE, EXTENSION_FILE, "special_tokens_map.json")


@contextmanager
def tokenizer_folder(path: str | Path, *, overwrite: bool) -> Iterator[Path]:
    """Files of the tokenizer that was there before go, or they would be read with the new one."""
    with atomic_folder(Path(path), overwrite=overwrite) as folder:
        yield folder
        stale = [name for name in _OPTIONAL_FILES if not (folder / name).exists()]
    for name in stale:
        Path(path, name).unlink(missing_ok=True)


def write_tokenizer(folder: Path, spec: Spec, config: dict[str, Any], model: Any = None) -> None:
    (folder / JSON_FILE).write_bytes(msgspec.json.encode(spec))
    if model is not None:
        (folder / SENTENCEPIECE_FILE).write_bytes(model.SerializeToString())
    # Under any other class, transformers rebuilds the pipeline instead of reading the file.
    stock = {"tokenizer_class": "PreTrainedTokenizerFast"}
    write_config(folder, {"clean_up_tokenization_spaces": False} | config | stock)


def write_config(folder: Path, config: dict[str, Any]) -> None:
    text = json.dumps(config, indent=2, ensure_ascii=False)
    (folder / CONFIG_FILE).write_text(text + "\n", encoding="utf-8")


def write_extension(
    folder: Path, base: Base, spec: Spec, model: Any, tokens: Sequence[NewToken]
) -> None:
    """Write `base` with more tokens. Its special tokens, BOS and chat template carry over."""
    old = base.tokenizer
    old.save(folder)
    roles = {
        f"{role}_token": token
        for role in ("bos", "eos", "pad", "unk")
        if (token := old.role_token(role)) in base.vocab
    }
    config = {k: v for k, v in (old.config | roles).items() if k not in ("vocab_size", "auto_map")}
    # The base's own class may have added the BOS; now the file has to.
    if old.prefix_ids == [old.bos_id] and not old.suffix_ids:
        if '"TemplateProcessing"' not in json.dumps(spec.get("post_processor")):
            spec = {**spec, "post_processor": adding_bos(roles["bos_token"], old.prefix_ids[0])}
    elif old.kind == "sentencepiece":
        spec = {**spec, "post_processor": None}
    write_tokenizer(folder, spec, config, model)
    record = {
        "base_vocab_size": base.size,
        "new_tokens": [
            {"id": token_id, "token": new.token, "base_ids": new.base_ids}
            for token_id, new in enumerate(tokens, base.size)
        ],
    }
    (folder / EXTENSION_FILE).write_bytes(msgspec.json.encode(record))
