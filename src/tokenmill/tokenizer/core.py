"""The `Tokenizer` class, which joins a tokenizer's files, its reference and its fast engine."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
import xxhash

from tokenmill.core.atomic import write_atomically
from tokenmill.core.errors import TokenmillError, require_choice
from tokenmill.core.options import Flag
from tokenmill.tokenizer.byte_table import TokenByteTable
from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.checked_engine import CheckedEngine, EngineChoice
from tokenmill.tokenizer.fast.fast_spec import Workload
from tokenmill.tokenizer.fast.report import EngineReport
from tokenmill.tokenizer.files.configs import (
    decode_template,
    generation_config_with_stops,
    parse_json_file,
    stop_ids,
)
from tokenmill.tokenizer.files.find import FoundFiles, find_tokenizer
from tokenmill.tokenizer.files.folder import ConsolidatedFolder, consolidate_folder
from tokenmill.tokenizer.files.names import (
    CONFIG_FILE,
    EXTENSION_FILE,
    GENERATION_FILE,
    JSON_FILE,
    SENTENCEPIECE_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
)
from tokenmill.tokenizer.kinds import open_kind

# A longer number might not fit in the 32 bits that the libraries have for an id.
_MOST_DIGITS_IN_ID = 9
_SPECIAL_TOKENS_SHOWN = 8


class FolderOrigin(NamedTuple):
    """Where `Tokenizer.load` got a tokenizer from.

    Attributes:
        found: The files as they were on disk or on the hub.
        consolidated: The files that were made of them, and what was found on the way.
    """

    found: FoundFiles
    consolidated: ConsolidatedFolder


class Tokenizer:
    """Encodes text to the ids of a tokenizer's own library, with the fastest engine that agrees.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")
    >>> tokenizer.encode("hello world")
    [31373, 995]

    Any truncation, padding or dropout that is saved in the file is turned off. Encoding adds no BOS
    or EOS; `prefix_ids` and `suffix_ids` say what the tokenizer would add.

    Args:
        files: The content of each file, under its standard name, such as `tokenizer.json`. Use
            `load` to find and read them.
        name: What messages call the tokenizer.
        engine: `auto` is the fastest engine that passes its checks; `reference` is the tokenizer's
            own library.
    """

    def __init__(self, files: dict[str, bytes], name: str, engine: EngineChoice = "auto") -> None:
        """Open a tokenizer from `files`, which maps names such as `tokenizer.json` to contents.

        The files are used as they are, whereas `load` first merges a folder's configuration into
        its tokenizer.json. `name` is what messages call the tokenizer. With the `engine` "auto", a
        fast engine is loaded on first use; "reference" uses only the tokenizer's own library.
        """
        require_choice("--engine", engine, get_args(EngineChoice))
        self.files = files
        self.name = name
        self.engine = engine
        self.origin: FolderOrigin | None = None
        self.config = parse_json_file(files, CONFIG_FILE)
        self.file_kind = open_kind(files, name)
        self.kind = self.file_kind.name
        self.special_tokens = self.file_kind.special_tokens
        self.added_tokens = self.file_kind.added_tokens
        # Shared with the copies that `for_workload` makes, so that each engine loads only once.
        self._engines: dict[Workload, CheckedEngine] = {}
        self._select_engine("undivided")

    @classmethod
    def load(cls, source: "str | Path | Tokenizer", engine: EngineChoice = "auto") -> "Tokenizer":
        """Open a tokenizer from disk or from the hub. Nothing in its files is ever executed.

        Args:
            source: A hub name, perhaps with @REVISION; a folder; or a tokenizer.json, a
                SentencePiece model, a tekken.json or a tokenizer of the Nano trainer. A `Tokenizer`
                is returned as it is, or reopened if it must change to the reference.
            engine: `auto` is the fastest engine that passes its checks; `reference` is the
                tokenizer's own library.
        """
        if isinstance(source, Tokenizer):
            if engine in ("auto", source.engine):
                return source
            reopened = cls(source.files, source.name, engine)
            reopened.origin = source.origin
            return reopened

        found = find_tokenizer(source)
        consolidated = consolidate_folder(found.files, str(source))
        loaded = cls(consolidated.files, str(source), engine)
        loaded.origin = FolderOrigin(found, consolidated)
        return loaded

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the files and settings, since engines cannot be pickled. `origin` is lost."""
        return _unpickle_tokenizer, (self.files, self.name, self.engine, self._workload)

    def _select_engine(self, workload: Workload) -> None:
        """Make this tokenizer encode from now on with the engine that suits `workload`.

        That is "tiny" for a few texts, "divided" for a job that processes share, or "undivided". If
        the tokenizer was opened with `engine="reference"`, `workload` is ignored and its own
        library is used. Each workload's engine is kept for reuse, and loads on its first `encode`.
        """
        if self.engine == "reference":
            workload = "tiny"
        if workload not in self._engines:
            vocabularies = [self.files.get(name, b"") for name in (JSON_FILE, SENTENCEPIECE_FILE)]
            cache = ConversionCache(vocabularies)
            self._engines[workload] = CheckedEngine(self.file_kind, workload, cache)
        self._workload = workload
        self._engine = self._engines[workload]

    def for_workload(self, workload: Workload) -> "Tokenizer":
        """Return a shallow copy that uses the engine that is fastest for this amount of work.

        `tiny` is a few texts, which the tokenizer's own library encodes. `divided` is a job that is
        divided among processes, or a short one. `undivided` is any amount in one process, and is
        the default. Copies for the same workload share one engine, and so its report.
        """
        # `copy.copy` would go through `__reduce__`, and open the files again.
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy._select_engine(workload)
        return copy

    def save(self, folder: str | Path) -> None:
        """Write the tokenizer's files into `folder`, replacing those of the same names.

        An existing generation_config.json keeps its settings, and only gains stop tokens.
        """
        for name, content in self.files.items():
            path = Path(folder, name)
            if name == GENERATION_FILE and path.is_file():
                existing_settings = parse_json_file({name: path.read_bytes()}, name)
                own_stop_ids = stop_ids(parse_json_file(self.files, name))
                content = generation_config_with_stops(existing_settings, own_stop_ids)
            write_atomically(path, content)

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """Return the ids of `text`, adding no BOS or EOS.

        A special token in it, such as `<|endoftext|>`, is encoded as ordinary text unless
        `parse_special` is true.
        """
        ids: list[int] = self.encode_batch([text], parse_special=parse_special).ids.tolist()
        return ids

    def encode_batch(self, texts: Sequence[str], *, parse_special: bool = False) -> Encoded:
        """Encode `texts`, adding no BOS or EOS, and return a named tuple `(ids, offsets)`.

        Both are flat NumPy arrays, and text `i` has `ids[offsets[i]:offsets[i + 1]]`. A special
        token in a text is encoded as ordinary text unless `parse_special` is true.
        """
        return self._engine.encode(texts, parse_special)

    def take_report(self) -> EngineReport:
        """Return which engine encoded how much since the last report, and reset those counts.

        If the report has a fault, the ids that the fast engine gave earlier may be wrong, and their
        texts must be encoded again.
        """
        return self._engine.take_report()

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, including that of special tokens."""
        return self.file_kind.decode([int(token_id) for token_id in ids])

    def token_to_id(self, token: str) -> int | None:
        """Return the id of `token` as the vocabulary writes it, such as `Ġthe`, or None."""
        return self.file_kind.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        """Return the token as the vocabulary writes it, or None for an unused id."""
        return self.file_kind.id_to_token(int(token_id))

    def role_token(self, role: str) -> str | None:
        """Return the text of the "bos", "eos", "pad" or "unk" token, or None if there is none."""
        token = self.config.get(f"{role}_token") or self.file_kind.roles.get(role)
        return token["content"] if isinstance(token, dict) else token

    @property
    def default_separator(self) -> str | None:
        """What separates documents in plain text files by default: Nano's EOS, or else None."""
        return self.role_token("eos") if self.file_kind.eos_divides_text else None

    def _role_id(self, role: str) -> int | None:
        token = self.role_token(role)
        return None if token is None else self.token_to_id(token)

    @property
    def bos_id(self) -> int | None:
        """The id of the BOS token, or None. `prefix_ids` says whether texts start with it."""
        return self._role_id("bos")

    @property
    def eos_id(self) -> int | None:
        """The id of the EOS token, or None."""
        return self._role_id("eos")

    @property
    def pad_id(self) -> int | None:
        """The id of the padding token, or None."""
        return self._role_id("pad")

    @cached_property
    def unk_id(self) -> int | None:
        """The id for text that the vocabulary cannot encode, or None."""
        token = self.file_kind.unknown_token()
        return None if token is None else self.token_to_id(token)

    @property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return self.file_kind.vocab_size

    @cached_property
    def byte_table(self) -> TokenByteTable:
        """The table from id to bytes, which also finds where tokens lie in their text."""
        cache = ConversionCache(self.files.values())
        return TokenByteTable(self.file_kind.id_to_bytes, self.vocab_size, self.unk_id, cache)

    @property
    def widths(self) -> TokenByteTable:
        """Another name for `byte_table`, which is part of the released interface."""
        return self.byte_table

    @cached_property
    def learnt_tokens(self) -> frozenset[str]:
        """The tokens that `tokenizer extend` learnt. They are text, even the added ones."""
        entries = parse_json_file(self.files, EXTENSION_FILE).get("new_tokens", [])
        return frozenset(entry.get("token") for entry in entries if not entry.get("special"))

    @property
    def is_byte_level(self) -> bool:
        """Whether tokens are written in GPT-2's byte alphabet, where a space is `Ġ`."""
        return self.file_kind.byte_level

    @cached_property
    def prefix_ids(self) -> list[int]:
        """The ids that go before every text when the model is served: usually a BOS, or none."""
        add_bos = self.config.get("add_bos_token")
        prefix_ids, _ = self.file_kind.prefix_and_suffix_ids(add_bos)
        if add_bos and not prefix_ids and self.bos_id is not None:
            return [self.bos_id]
        return prefix_ids

    @cached_property
    def suffix_ids(self) -> list[int]:
        """The ids that go after every text when the model is served, such as BERT's `[SEP]`."""
        _, suffix_ids = self.file_kind.prefix_and_suffix_ids(None)
        return suffix_ids

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which generation ends: the EOS, and then those of generation_config.json."""
        stops = [self.eos_id, *stop_ids(parse_json_file(self.files, GENERATION_FILE))]
        return [token_id for token_id in dict.fromkeys(stops) if token_id is not None]

    @property
    def chat_templates(self) -> dict[str, str]:
        """The text of each chat template, by name.

        The usual one is "default", and "tool_use" is for chats with tools. A template in a file of
        its own overrides one in the configuration.
        """
        configured = self.config.get("chat_template") or {}
        if isinstance(configured, list):
            templates = {entry["name"]: entry["template"] for entry in configured}
        elif isinstance(configured, dict):
            templates = dict(configured)
        else:
            templates = {"default": configured}

        for file, content in self.files.items():
            if file == TEMPLATE_FILE or file.startswith(TEMPLATE_FOLDER):
                name = "default" if file == TEMPLATE_FILE else PurePosixPath(file).stem
                templates[name] = decode_template(content, f"{file} of {self.name}")
        return templates

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The default template's text if it is the only one, or all of them by name, or None."""
        templates = self.chat_templates
        if templates.keys() == {"default"}:
            return templates["default"]
        return templates or None

    def find_token(self, option: str, typed: str) -> str:
        """Return the text of the token that a user named, either by its text or by its id.

        Args:
            option: The flag that it was given for, such as `--eos`, for the error message.
            typed: What the user gave. A number is only an id if no token has that text.

        Raises:
            TokenmillError: There is no such token.
        """
        if typed in self.added_tokens or self.token_to_id(typed) is not None:
            return typed
        if typed.isdecimal() and len(typed) <= _MOST_DIGITS_IN_ID:
            token = self.id_to_token(int(typed))
            if token:
                return token
        raise TokenmillError(
            f"{typed!r} is not a token of {self.name}. {self.token_option_hint(option)}"
        )

    def token_option_hint(self, option: str) -> str:
        """Return a sentence that tells the user to name a token with `option`, such as `--eos`."""
        examples = ", ".join(self.special_tokens[:_SPECIAL_TOKENS_SHOWN]) or "none"
        return f"Choose one with {option} TOKEN (its special tokens: {examples})."

    def has_ids_of(self, other: "Tokenizer") -> bool:
        """Return True if this vocabulary is that of `other`, perhaps followed by added tokens.

        Data that `other` encoded is then valid here. The extra tokens may not include any that
        `tokenizer extend` learnt, even as added tokens, because those change the ids of text.
        """
        own_tokens = self.file_kind.tokens
        other_tokens = other.file_kind.tokens
        allowed_extras = {None, *self.added_tokens} - self.learnt_tokens
        if own_tokens[: len(other_tokens)] != other_tokens:
            return False
        return allowed_extras.issuperset(own_tokens[len(other_tokens) :])

    @cached_property
    def content_hash(self) -> str:
        """A hash that changes with any byte of the tokenizer's files."""
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self.files, order="sorted"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the token of each id, which does not depend on how the files were saved."""
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self.file_kind.tokens))


def _unpickle_tokenizer(
    files: dict[str, bytes], name: str, engine: EngineChoice, workload: Workload
) -> Tokenizer:
    """Open a tokenizer again from what `Tokenizer.__reduce__` saved."""
    return Tokenizer(files, name, engine).for_workload(workload)


# The type of a command's tokenizer parameter.
TokenizerSource = Annotated[str | Path | Tokenizer, Flag("TOKENIZER", "--tokenizer")]


def local_paths(*sources: str | Path | Tokenizer) -> list[Path]:
    """Return the existing files or folders that `sources` name, which no output may replace.

    A `Tokenizer` stands for the path that it was loaded from. Hub names are left out.
    """
    paths = []
    for source in sources:
        name = source.name if isinstance(source, Tokenizer) else source
        if os.path.exists(os.path.expanduser(name)):
            paths.append(Path(name).expanduser())
    return paths
