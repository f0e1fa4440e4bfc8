"""Find a tokenizer's files, on disk or on the hub. Nothing in them is ever run."""

import json
import re
from pathlib import Path
from typing import Any

from tokenmill.core.decoding import read_as_utf8
from tokenmill.core.errors import TokenmillError

JSON_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "tokenizer.model"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
EXTENSION_FILE = "extension.json"
# What transformers would read as part of any tokenizer in the same folder.
DEFINING_FILES = (
    *(JSON_FILE, SENTENCEPIECE_FILE, CONFIG_FILE, EXTENSION_FILE),
    *("special_tokens_map.json", "added_tokens.json"),
)

_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_MODEL_CONFIG_FILE = "config.json"
_COMPANIONS = [CONFIG_FILE, TEMPLATE_FILE, EXTENSION_FILE]
_OTHER_SENTENCEPIECE_NAMES = ["spiece.model", "sentencepiece.bpe.model"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.model)", re.ASCII)
_ACCEPTED = "a hub name, a folder, a tokenizer.json, a SentencePiece .model or a Nano file"


def read_files(source: str | Path) -> dict[str, bytes]:
    """Return the tokenizer's files under their standard names."""
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(str(source))
    if path.is_dir():
        folder, files = path, _main_files(path)
    else:
        folder, files = path.parent, _named_by_content(path)
        # Other files in the folder describe this one only if it has a standard name.
        if path.name not in files:
            return files
    for name in _COMPANIONS:
        if (folder / name).is_file():
            files[name] = read_as_utf8(folder / name)
    if config := _gather_config(folder):
        files[CONFIG_FILE] = json.dumps(config, indent=2, ensure_ascii=False).encode()
    return files


def template_text(content: bytes, name: str) -> str:
    try:
        return content.decode().replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise TokenmillError(f"The template {name} is not UTF-8 text. Save it as that.") from None


def _named_by_content(path: Path) -> dict[str, bytes]:
    content = read_as_utf8(path)
    is_json = re.match(rb'\s*\{\s*"', content)
    return {JSON_FILE if is_json else SENTENCEPIECE_FILE: content}


def _main_files(folder: Path) -> dict[str, bytes]:
    names = [JSON_FILE, SENTENCEPIECE_FILE]
    if files := {name: read_as_utf8(folder / name) for name in names if (folder / name).is_file()}:
        return files
    if (folder / "tokenizer" / JSON_FILE).is_file():
        raise TokenmillError(f"{folder} has no tokenizer. Did you mean {folder / 'tokenizer'}?")
    others = [*folder.glob("*.model"), *folder.glob("tokenizer_[0-9]*.json")]
    if len(others) != 1:
        raise TokenmillError(
            f"{folder} has no {JSON_FILE} or {SENTENCEPIECE_FILE}. Name the tokenizer's file."
        )
    return _named_by_content(others[0])


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(read_as_utf8(path)))
    except (ValueError, TypeError) as error:
        raise TokenmillError(f"{path} is not a JSON object: {error}") from None


def _gather_config(folder: Path) -> dict[str, Any]:
    """Older folders name their special tokens in three files; one is easier to carry along."""
    config = _read_object(folder / CONFIG_FILE)
    for key, value in _read_object(folder / _SPECIAL_TOKENS_FILE).items():
        if key.endswith("_token") and not config.get(key):
            config[key] = value.get("content") if isinstance(value, dict) else value
    model_config = _read_object(folder / _MODEL_CONFIG_FILE)
    for role in ("bos_token", "eos_token"):
        token_id = model_config.get(f"{role}_id")
        if role not in config and isinstance(token_id, int):
            for added in _read_object(folder / JSON_FILE).get("added_tokens", []):
                if added.get("id") == token_id:
                    config[role] = added["content"]
    return config


def _download(name: str) -> Path:
    if not _HUB_NAME.fullmatch(name):
        raise TokenmillError(f"There is no tokenizer at {name}. Give {_ACCEPTED}.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    wanted = [JSON_FILE, SENTENCEPIECE_FILE, _SPECIAL_TOKENS_FILE, _MODEL_CONFIG_FILE]
    try:
        return Path(
            snapshot_download(
                name, allow_patterns=wanted + _COMPANIONS + _OTHER_SENTENCEPIECE_NAMES
            )
        )
    except Exception as error:  # the hub client raises many unrelated types
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise TokenmillError(
            f"{name} is not a local path, and the hub did not give it ({cause}). "
            f"Give {_ACCEPTED}; a gated model needs `hf auth login`."
        ) from None
