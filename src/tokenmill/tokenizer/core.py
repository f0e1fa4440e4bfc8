"""The Tokenizer class."""

import json
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import xxhash

from tokenmill.core.atomic import write_atomically
from tokenmill.core.errors import require_choice
from tokenmill.core.options import Flag
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.engines import CheckedEngine, EngineChoice
from tokenmill.tokenizer.files import CONFIG_FILE, TEMPLATE_FILE, read_files, template_text
from tokenmill.tokenizer.kinds import open_kind
from tokenmill.tokenizer.report import EngineReport
from tokenmill.tokenizer.spelling import Spelling
from tokenmill.tokenizer.widths import TokenWidths


class Tokenizer:
    """Gives the ids of a tokenizer's own library, from the fastest engine that agrees with it.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")
    >>> tokenizer.encode("hello world")
    [31373, 995]

    Truncation, padding and dropout saved in the file are off. Encoding adds no BOS or EOS;
    `prefix_ids` and `suffix_ids` say what the tokenizer would add.

    Args:
        files: The content of its files, under their standard names. `load` finds them.
        name: What messages call it.
        engine: `auto` is the fastest engine that passes its checks; `reference` is the library's.
    """

    def __init__(self, files: dict[str, bytes], name: str, engine: EngineChoice = "auto") -> None:
        require_choice("--engine", engine, get_args(EngineChoice))
        self.files = files
        self.name = name
        self.engine = engine
        self.config: dict[str, Any] = json.loads(files.get(CONFIG_FILE, "{}"))
        self.file_kind = open_kind(files, name)
        self._engine = CheckedEngine(self.file_kind, engine)
        self.kind = self.file_kind.name
        self.special_tokens = self.file_kind.special_tokens
        self.added_tokens = self.file_kind.added_tokens

    @classmethod
    def load(cls, source: "str | Path | Tokenizer", engine: EngineChoice = "auto") -> "Tokenizer":
        """Open a tokenizer. Nothing in its files is ever run.

        Args:
            source: A hub name, a folder, a tokenizer.json, a SentencePiece model or a Nano file.
            engine: `auto` is the fastest engine that passes its checks; `reference` is the
                library's.
        """
        if not isinstance(source, Tokenizer):
            return cls(read_files(source), str(source), engine)
        same = engine in ("auto", source.engine)
        return source if same else cls(source.files, source.name, engine)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files, self.name, self.engine)

    def save(self, folder: str | Path) -> None:
        """Write its files into `folder`, replacing those of the same names."""
        for name, content in self.files.items():
            write_atomically(Path(folder, name), content)

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """The ids of `text`. It becomes no special token, unless `parse_special`."""
        ids: list[int] = self.encode_batch([text], parse_special=parse_special).ids.tolist()
        return ids

    def encode_batch(self, texts: Sequence[str], *, parse_special: bool = False) -> Encoded:
        """The ids of all `texts` in one flat array. `parse_special` is as in `encode`."""
        return self._engine.encode(texts, parse_special)

    def take_report(self) -> EngineReport:
        """Say which engine encoded how much since the last report, and any fault of the fast one.

        After a fault, ids that the fast engine gave earlier must be encoded again.
        """
        return self._engine.take_report()

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens spelled out."""
        return self.file_kind.decode([int(token_id) for token_id in ids])

    def token_to_id(self, token: str) -> int | None:
        """The id of `token` as the vocabulary spells it, or None."""
        return self.file_kind.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        """The vocabulary's spelling of `token_id`, or None."""
        return self.file_kind.id_to_token(int(token_id))

    def role_token(self, role: str) -> str | None:
        """The text of the token that has a `role`: "bos", "eos", "pad" or "unk"."""
        token = self.config.get(f"{role}_token") or self.file_kind.roles.get(role)
        return token["content"] if isinstance(token, dict) else token

    @property
    def default_separator(self) -> str | None:
        """What divides plain text files unless the user says: for Nano, its EOS."""
        return self.role_token("eos") if self.file_kind.eos_divides_text else None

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
        token = self.file_kind.unknown_token()
        return None if token is None else self.token_to_id(token)

    @property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return self.file_kind.vocab_size

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.file_kind.spell, self.vocab_size)

    @cached_property
    def widths(self) -> TokenWidths:
        return TokenWidths(self.file_kind.spell, self.vocab_size, self.unk_id)

    @property
    def is_byte_level(self) -> bool:
        return self.file_kind.byte_level

    @cached_property
    def prefix_ids(self) -> list[int]:
        wanted = self.config.get("add_bos_token")
        prefix, _ = self.file_kind.frame(wanted)
        if wanted and not prefix and self.bos_id is not None:
            return [self.bos_id]
        return prefix

    @cached_property
    def suffix_ids(self) -> list[int]:
        return self.file_kind.frame(None)[1]

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The template's text, or several by name."""
        if TEMPLATE_FILE in self.files:
            return template_text(self.files[TEMPLATE_FILE], f"{TEMPLATE_FILE} of {self.name}")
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
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self.file_kind.tokens))


TokenizerSource = Annotated[str | Path | Tokenizer, Flag("TOKENIZER", "--tokenizer")]


def local_paths(*sources: str | Path | Tokenizer) -> list[Path]:
    """The files or folders that tokenizers come from, which no output may replace."""
    names = (source.name if isinstance(source, Tokenizer) else source for source in sources)
    return [Path(name).expanduser() for name in names if os.path.exists(os.path.expanduser(name))]
