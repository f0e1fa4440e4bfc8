"""`tokenizer convert`: make a folder with a tokenizer.json from another kind of tokenizer file."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder, as_list
from tokenmill.core.progress import warn
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.tokenizer.files.added_tokens import merged_config
from tokenmill.tokenizer.files.byte_level_json import (
    byte_level_json,
    merged_tokens,
    ranks_json,
    read_merges,
    read_ranks,
)
from tokenmill.tokenizer.files.configs import json_bytes, parse_json_file
from tokenmill.tokenizer.files.find import find_tokenizer
from tokenmill.tokenizer.files.folder import consolidate_folder
from tokenmill.tokenizer.files.names import (
    CONFIG_FILE,
    JSON_FILE,
    MERGES_FILE,
    RANKS_FILE,
    VOCAB_FILE,
)
from tokenmill.tokenizer.files.spec import Spec, added_token, template_processor
from tokenmill.tokenizer.files.split_patterns import (
    PATTERNS,
    from_tiktoken_regex,
    pattern_name,
    token_contradicting_pattern,
)
from tokenmill.tokenizer.files.transformers_classes import GENERIC_CLASS
from tokenmill.vocab.folder import CONFIG_ROLES, tokenizer_output, write_tokenizer
from tokenmill.vocab.serving import Serving, where_it_runs
from tokenmill.vocab.summaries import first_tokens

_SPECIAL_TOKENS_SHOWN = 12

# A rank file has no special tokens. These are the usual ones, written as `--special` takes them.
_NANOCHAT_BOS = "<|bos|>"
_NANOCHAT_SPECIAL_TOKENS = [
    _NANOCHAT_BOS,
    "<|user_start|>",
    "<|user_end|>",
    "<|assistant_start|>",
    "<|assistant_end|>",
    "<|python_start|>",
    "<|python_end|>",
    "<|output_start|>",
    "<|output_end|>",
]
# OpenAI's tokenizers are recognized by their pattern's name and their number of ranks.
_OPENAI_SPECIAL_TOKENS = {
    ("gpt2", 50256): ["<|endoftext|>=50256"],
    ("gpt2", 50280): ["<|endoftext|>=50256"],
    ("cl100k", 100256): [
        "<|endoftext|>=100257",
        "<|fim_prefix|>",
        "<|fim_middle|>",
        "<|fim_suffix|>",
        "<|endofprompt|>=100276",
    ],
    ("o200k", 199998): ["<|endoftext|>=199999", "<|endofprompt|>=200018"],
}


class ConvertSummary(msgspec.Struct):
    """What `convert` wrote.

    Attributes:
        output: The folder.
        vocab_size: The number of tokens, including special ones.
        special_tokens: The special tokens.
        bos: The token that the tokenizer puts before each text, or None if it puts none.
        eos: The token that ends a document, or None if none is named.
        serving: Whether transformers, vLLM and llama.cpp will give the tokenizer's ids.
    """

    output: str
    vocab_size: int
    special_tokens: list[str]
    bos: str | None
    eos: str | None
    serving: Serving | None = None

    def describe(self) -> str:
        """Return the summary as the command prints it."""
        special_tokens = first_tokens(self.special_tokens, _SPECIAL_TOKENS_SHOWN)
        lines = [
            f"Wrote {self.output}: a tokenizer of {self.vocab_size:,} tokens.",
            f"Special tokens: {special_tokens or 'none'}",
            f"Added before each text: {self.bos or 'nothing'}. End-of-document token: "
            f"{self.eos or 'none is named'}.",
        ]
        if self.serving:
            lines += self.serving.lines()
        return "\n".join(lines)


@with_shared_help
def convert(
    source: str | Path,
    output: OutputFolder,
    *,
    pattern: Annotated[str | None, Flag("NAME|REGEX")] = None,
    special: Annotated[Sequence[str] | None, Flag("TOKEN[=ID]")] = None,
    bos: Annotated[str | None, Flag("TOKEN|none")] = None,
    eos: Annotated[str | None, Flag("TOKEN")] = None,
    overwrite: bool = False,
) -> ConvertSummary:
    """Convert another kind of tokenizer file to a folder with a tokenizer.json.

    Every library can load the result. No code from the source is run, and no pickle is loaded.

    >>> convert("cl100k_base.tiktoken", "out", pattern="cl100k").vocab_size
    100277

    Args:
        source: A tiktoken rank file, a tekken.json, a vocab.json with its merges.txt, a
            SentencePiece model, or a folder or hub name with one of them.
        pattern: The pre-tokenizer pattern that splits text into words, which rank and merge files
            do not record: gpt2, cl100k, o200k, llama3, qwen2, kimi, nanochat, or a regular
            expression in tiktoken's syntax.
        special: A special token. Without =ID, it keeps its id if it is in the vocabulary, and
            otherwise gets the next id after the highest. Default: those that the source's folder
            declares, or the usual ones for the pattern.
        bos: The token to put before each text. Default: the source's, if it adds one.
        eos: The token that ends a document. Default: the source's EOS.
    """
    special_tokens = as_list(special)
    destination = tokenizer_output(output, overwrite=overwrite)
    with destination.open(inputs=local_paths(source)):
        files = _read_source(source, pattern, special_tokens)
        normalized = consolidate_folder(files, str(source))
        normalized.warn(str(source), bos_is_chosen=bos is not None)
        tokenizer = Tokenizer(normalized.files, str(source), "reference")

        is_nanochat = RANKS_FILE in files and pattern_name(pattern or "") == "nanochat"
        if is_nanochat and bos is None and not special_tokens:
            bos = _NANOCHAT_BOS
        _write_converted(destination.staged, tokenizer, bos=bos, eos=eos)
        written = Tokenizer.load(destination.staged, "reference")
        serving = where_it_runs(written, ask=False)
        destination.publish()

    return ConvertSummary(
        output=str(output),
        vocab_size=written.vocab_size,
        special_tokens=written.special_tokens,
        bos=written.id_to_token(written.prefix_ids[0]) if written.prefix_ids else None,
        eos=written.role_token("eos"),
        serving=serving,
    )


def _read_source(
    source: str | Path, pattern: str | None, special_tokens: list[str]
) -> dict[str, bytes]:
    """Read the tokenizer at a path or hub name, and return its files' contents by name.

    Given a `pattern`, the name or regex of a split pattern, a tokenizer.json is built from the
    ranks or merges, with the `special_tokens` (each TOKEN or TOKEN=ID). Raises TokenmillError if a
    rank file or `special_tokens` come without a pattern. The returned tokenizer_config.json has no
    `auto_map`, which would make transformers run the source's code.
    """
    files = dict(find_tokenizer(source).files)
    if pattern is not None:
        try:
            files[JSON_FILE] = msgspec.json.encode(_build_spec(files, pattern, special_tokens))
        except ValueError as error:
            raise TokenmillError(f"{source} is not a usable tokenizer: {error}.") from None
    elif RANKS_FILE in files:
        raise TokenmillError(
            "A rank file does not say how text is cut into words. "
            f"Pass --pattern with one of {', '.join(PATTERNS)}, or with its regular expression."
        )
    elif special_tokens:
        raise TokenmillError("--special goes with --pattern. Leave it out, or give both.")

    config = {key: value for key, value in merged_config(files).items() if key != "auto_map"}
    if pattern is not None:
        config["tokenizer_class"] = GENERIC_CLASS
    files[CONFIG_FILE] = json_bytes(config)
    return files


def _build_spec(files: Mapping[str, bytes], pattern: str, special_tokens: list[str]) -> Spec:
    """Return a tokenizer.json dict for the rank file, or vocab.json and merges.txt, in `files`.

    Warns if the pattern does not fit the tokens. Raises ValueError if a file is malformed, and
    TokenmillError if the pattern is invalid or `files` has neither format.

    Args:
        files: The content of each file, by name.
        pattern: How text is split into words: a name such as `cl100k`, or a tiktoken regex.
        special_tokens: Each is TOKEN or TOKEN=ID. If there are none and the configuration declares
            none, a well-known rank file gets its usual ones.
    """
    name = pattern_name(pattern)
    looks_like_a_name = re.fullmatch(r"[\w.-]+", pattern)
    if name is None and looks_like_a_name:
        raise TokenmillError(
            f"--pattern {pattern} is none of {', '.join(PATTERNS)}. Give one, or a regular "
            "expression."
        )
    regex = PATTERNS[name] if name else from_tiktoken_regex(pattern)

    if RANKS_FILE in files:
        ranks = read_ranks(files[RANKS_FILE])
        tokens = list(ranks)
        if not special_tokens and not parse_json_file(files, CONFIG_FILE).get(
            "added_tokens_decoder"
        ):
            special_tokens = _usual_special_tokens(name, len(ranks))
        special_ids = _assign_ids(special_tokens, {}, last_id=max(ranks.values(), default=0))
        spec = ranks_json(ranks, regex, special_ids)
    elif VOCAB_FILE in files:
        vocab = parse_json_file(files, VOCAB_FILE)
        merges = read_merges(files[MERGES_FILE])
        tokens = merged_tokens(merges)
        special_ids = _assign_ids(special_tokens, vocab, last_id=max(vocab.values()))
        spec = byte_level_json(vocab | special_ids, merges, regex)
        spec["added_tokens"] = [
            added_token(token_id, token, special=True) for token, token_id in special_ids.items()
        ]
    else:
        raise TokenmillError(
            "--pattern is only for a rank file, or a vocabulary with merges. This source has its "
            "own split pattern. Leave it out."
        )

    if example := token_contradicting_pattern(regex, tokens):
        warn(
            f"That pattern always splits some of the vocabulary's tokens, such as {example!r}, so "
            "it is probably not the one that the tokenizer was trained with."
        )
    if name == "qwen2":
        spec["normalizer"] = {"type": "NFC"}
    return spec


def _usual_special_tokens(name: str | None, rank_count: int) -> list[str]:
    """Return the special tokens of a rank file known by its pattern name and size, or []."""
    if name == "nanochat":
        return _NANOCHAT_SPECIAL_TOKENS
    return _OPENAI_SPECIAL_TOKENS.get((name or "", rank_count), [])


def _assign_ids(
    special_tokens: Sequence[str], vocab: Mapping[str, int], *, last_id: int
) -> dict[str, int]:
    """Return a map from each special token to its id, given texts of the form TOKEN or TOKEN=ID.

    A token without an id keeps the one that it has in `vocab`. Otherwise it gets the id after the
    highest so far, starting from `last_id`, the highest in the vocabulary. An explicit id is taken
    as it is given, even if another token has it.
    """
    ids = {}
    for given in special_tokens:
        with_id = re.fullmatch(r"(.+)=(\d+)", given)
        if with_id:
            token = with_id[1]
            token_id = int(with_id[2])
        else:
            token = given
            token_id = vocab.get(token, last_id + 1)
        ids[token] = token_id
        last_id = max(last_id, token_id)
    return ids


def _write_converted(
    folder: Path, tokenizer: Tokenizer, *, bos: str | None, eos: str | None
) -> None:
    """Write `tokenizer` into `folder` as a tokenizer.json with its configuration and other files.

    `bos` is the token to put before each text, or "none" for no token. `eos` is the token to name
    as the EOS, which does not make the tokenizer append it. Each is a token's text or id, and None
    keeps the tokenizer's own choice. Raises TokenmillError for an unknown token, or if the
    tokenizer has no equivalent tokenizer.json.
    """
    spec = tokenizer.file_kind.as_spec()
    if spec is None:
        raise TokenmillError(
            f"{tokenizer.name} cannot be converted to a tokenizer.json. Use it as it is."
        )
    roles = {f"{role}_token": tokenizer.role_token(role) for role in CONFIG_ROLES}
    if bos is None:
        prefix_ids = tokenizer.prefix_ids
    elif bos.lower() == "none":
        prefix_ids = []
    else:
        bos_token = tokenizer.find_token("--bos", bos)
        prefix_ids = [tokenizer.token_to_id(bos_token) or 0]
        roles["bos_token"] = bos_token
    if eos is not None:
        roles["eos_token"] = tokenizer.find_token("--eos", eos)

    def with_tokens(ids: Sequence[int]) -> list[tuple[str, int]]:
        return [(tokenizer.id_to_token(token_id) or "", token_id) for token_id in ids]

    post_processor = template_processor(with_tokens(prefix_ids), with_tokens(tokenizer.suffix_ids))
    config = tokenizer.config | {key: token for key, token in roles.items() if token}
    config["add_bos_token"] = bool(prefix_ids)
    tokenizer.save(folder)
    write_tokenizer(folder, {**spec, "post_processor": post_processor}, config)
