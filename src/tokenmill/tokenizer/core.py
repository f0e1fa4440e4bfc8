"""The Tokenizer class."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import msgspec
import xxhash

from tokenmill.atomic import write_atomically
from tokenmill.errors import require_choice
from tokenmill.records import EngineReport
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.engines import CheckedEngine, EngineChoice
from tokenmill.tokenizer.files import CONFIG_FILE, TEMPLATE_FILE, read_files
from tokenmill.tokenizer.kinds import is_byte_level, open_kind
from tokenmill.tokenizer.widths import TokenWidths


class Tokenizer:
    """Gives the ids of a tokenizer's own library, from the fastest engine that agrees with it.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")
    >>> tokenizer.encode("hello world")
    [31373, 995]

    Truncation, padding and dropout saved in the file are off. Encoding adds no BOS or EOS;
    `prefix_ids` and `suffix_ids` say what the tokenizer would add.
    """

    def __init__(self, files: dict[str, bytes], name: str, engine: EngineChoice = "auto") -> None:
        require_choice("--engine", engine, get_args(EngineChoice))
        self.files = files
        self.name = name
        self.engine = engine
        self.config: dict[str, Any] = json.loads(files.get(CONFIG_FILE, "{}"))
        self._kind = open_kind(files, name)
        self._engine = CheckedEngine(self._kind, engine)
        self.kind = self._kind.kind
        self.special_tokens = self._kind.special_tokens
        self.added_tokens = self._kind.added_tokens

    @classmethod
    def load(cls, source: "str | Path | Tokenizer", engine: EngineChoice = "auto") -> "Tokenizer":
        """Load a hub name, a folder, a tokenizer.json, a SentencePiece model or a Nano file."""
        if not isinstance(source, Tokenizer):
            return cls(read_files(source), str(source), engine)
        same = engine in ("auto", source.engine)
        return source if same else cls(source.files, source.name, engine)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files, self.name, self.engine)

    def save(self, folder: str | Path) -> None:
        for name, content in self.files.items():
            write_atomically(Path(folder, name), content)

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """Text that spells a special token stays text, unless `parse_special` is set."""
        ids: list[int] = self.encode_batch([text], parse_special=parse_special).ids.tolist()
        return ids

    def encode_batch(self, texts: Sequence[str], *, parse_special: bool = False) -> Encoded:
        return self._engine.encode(texts, parse_special)

    def take_report(self) -> EngineReport:
        """Say which engine encoded how much since the last report, and whether it was caught out.

        After a fault, ids that the fast engine gave earlier must be encoded again.
        """
        return self._engine.take_report()

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        return self._kind.decode([int(token_id) for token_id in ids])

    def token_to_id(self, token: str) -> int | None:
        return self._kind.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        return self._kind.id_to_token(int(token_id))

    def role_token(self, role: str) -> str | None:
        """The text of the "bos", "eos", "pad" or "unk" token."""
        token = self.config.get(f"{role}_token") or self._kind.roles.get(role)
        return token["content"] if isinstance(token, dict) else token

    @property
    def default_separator(self) -> str | None:
        """Nano's corpora are plain text with its EOS between documents."""
        return self.role_token("eos") if self.kind == "nano" else None

    def _role_id(self, role: str) -> int | None:
        token = self.role_token(role)
        return None if token is None else self.token_to_id(token)

    @property
    def bos_id(self) -> int | None:
        return self._role_id("bos")

    @property
    def eos_id(self) -> int | None:
        return self._role_id("eos")

    @property
    def pad_id(self) -> int | None:
        return self._role_id("pad")

    @cached_property
    def unk_id(self) -> int | None:
        """The id that encoding gives to what it cannot spell, if there is one."""
        token = self._kind.unknown_token()
        return None if token is None else self.token_to_id(token)

    @property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return self._kind.vocab_size

    @cached_property
    def widths(self) -> TokenWidths:
        return TokenWidths(self._kind)

    @cached_property
    def is_byte_level(self) -> bool:
        return is_byte_level(self._kind)

    @cached_property
    def prefix_ids(self) -> list[int]:
        prefix, _ = self._kind.frame()
        wanted = self.config.get("add_bos_token")
        if wanted and not prefix and self.bos_id is not None:
            return [self.bos_id]
        # A SentencePiece model has no post-processor, so only the configuration can say no.
        return [] if wanted is False and self.kind == "sentencepiece" else prefix

    @cached_property
    def suffix_ids(self) -> list[int]:
        return self._kind.frame()[1]

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template's text, or several by name."""
        if TEMPLATE_FILE in self.files:
            return self.files[TEMPLATE_FILE].decode().replace("\r\n", "\n")
        template = self.config.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        return template

    @cached_property
    def content_hash(self) -> str:
        """Changes with any byte of the tokenizer's files."""
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self.files, order="sorted"))

    @cached_property
    def fingerprint(self) -> str:
        """The same for tokenizers whose ids mean the same, however their files were saved."""
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self._kind.tokens))
