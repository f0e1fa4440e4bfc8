"""`tokenmill pretrain`: raw text to shuffled, packed rows."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from tokenmill.errors import RecordError, TokenmillError, require_choice
from tokenmill.jobs.building import RowOptions, Tally, build_dataset
from tokenmill.jobs.summary import DatasetSummary
from tokenmill.prepare.framing import frame
from tokenmill.prepare.holdout import SPLIT_FIELDS, group_hash
from tokenmill.progress import warn
from tokenmill.records import TEXT_FIELDS, Record, content_hash
from tokenmill.run.executor import ExecutorChoice
from tokenmill.sources.files import Inputs
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.rules import RejectionRules
from tokenmill.store.writer import Documents
from tokenmill.tokenizer import EngineChoice, Tokenizer

_USUAL_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


def pretrain(
    inputs: Inputs,
    tokenizer: str | Path | Tokenizer,
    output: str | Path,
    *,
    seq_len: int = 2048,
    pack: Literal["concat", "best-fit"] = "concat",
    val: float = 0.01,
    val_seed: int = 0,
    group_by: str | None = None,
    seed: int = 0,
    dedup: bool = False,
    eos: str | None = None,
    parse_special: bool = False,
    field: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
    engine: EngineChoice = "auto",
    workers: int | None = None,
    executor: ExecutorChoice = "local",
    overwrite: bool = False,
) -> DatasetSummary:
    """Tokenize documents, hold out validation, shuffle, and pack rows of `seq_len` tokens.

    >>> summary = pretrain("corpus/*.jsonl.zst", "openai-community/gpt2", "out", seq_len=1024)
    >>> summary.splits["train"].tokens
    """
    require_choice("--pack", pack, ("concat", "best-fit"))
    rows = RowOptions(seq_len, pack, seed, val, val_seed, dedup)
    rules = RejectionRules(strict, max_rejected)
    loaded = Tokenizer.load(tokenizer, engine)
    eos = _choose_eos(loaded, eos)
    if separator is None:
        separator = loaded.default_separator
    wanted = [*([field] if field else TEXT_FIELDS), *([group_by] if group_by else SPLIT_FIELDS)]
    summary = build_dataset(
        "pretrain",
        TextEncoder,
        {"field": field, "group_by": group_by, "eos": eos, "parse_special": parse_special},
        inputs,
        loaded,
        output,
        rows=rows,
        reading=ReadOptions(field or TEXT_FIELDS[0], separator, encoding, tuple(wanted), limit),
        rules=rules,
        workers=workers,
        executor=executor,
        overwrite=overwrite,
    )
    _warn_of_counters(summary.counters, eos)
    longest = max(split.longest_document for split in summary.splits.values())
    if pack == "best-fit" and longest == seq_len + 1:
        warn(
            "Some documents overflow a row by their EOS alone. Give `tokenmill split` --reserve 1."
        )
    return summary


def _choose_eos(tokenizer: Tokenizer, chosen: str | None) -> str:
    eos = chosen if chosen is not None else tokenizer.role_token("eos")
    known = ", ".join(tokenizer.special_tokens[:8]) or "none"
    if eos is None:
        raise TokenmillError(
            f"{tokenizer.name} names no end-of-document token. Choose one with --eos TOKEN "
            f"(its special tokens: {known})."
        )
    if eos not in tokenizer.added_tokens and tokenizer.token_to_id(eos) is None:
        by_id = tokenizer.id_to_token(int(eos)) if eos.isdecimal() and len(eos) < 10 else None
        if by_id is None:
            raise TokenmillError(
                f"{eos!r} is not a token of {tokenizer.name}. Choose one with --eos TOKEN "
                f"(its special tokens: {known})."
            )
        eos = by_id
    template = str(tokenizer.chat_template or "")
    others = [token for token in _USUAL_END_OF_TEXT if token in tokenizer.special_tokens]
    if eos not in _USUAL_END_OF_TEXT and (eos in template or (template and others)):
        instead = f"--eos '{others[0]}'" if others else "another --eos"
        warn(f"{eos} ends a chat turn. For pretraining, base models mostly use {instead}.")
    return eos


def _warn_of_counters(counters: dict[str, int], eos: str) -> None:
    if count := counters.get("documents_spelling_eos"):
        warn(
            f"{count:,} document(s) spell {eos}, which stayed plain text. To divide plain text "
            f"files there, pass --separator '{eos}'; to make it the token, --parse-special."
        )
    if count := counters.get("unknown_tokens"):
        warn(f"{count:,} unknown token(s) stand for characters that the tokenizer lacks.")


class TextEncoder:
    masked: ClassVar[bool] = False

    def __init__(self, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._names = [options["field"]] if options["field"] else TEXT_FIELDS
        self._group_by, self._parse_special = options["group_by"], options["parse_special"]
        self._eos = options["eos"]
        self.eos_id = tokenizer.token_to_id(self._eos)

    def __call__(self, records: list[Record], tally: Tally) -> Documents:
        kept, texts, contents, groups = [], [], [], []
        names, group_by = self._names, self._group_by
        for record in records:
            try:
                text = record.fields.get(names[0])
                if not (text and type(text) is str):
                    text = record.fields[record.text_field(names)]
                content = content_hash(text)
                groups.append(group_hash(record, content, group_by))
            except RecordError as error:
                tally.reject(record, error)
                continue
            kept.append(record)
            texts.append(text)
            contents.append(content)

        encoded, has_tokens = frame(
            self._tokenizer, kept, texts, self.eos_id, parse_special=self._parse_special
        )
        if not has_tokens.all():
            for index in np.flatnonzero(~has_tokens)[::-1]:
                tally.reject(kept[index], RecordError("no tokens", "the tokenizer drops all of it"))
                del kept[index], contents[index], groups[index]
        if not self._parse_special:
            tally.counters["documents_spelling_eos"] += sum([self._eos in text for text in texts])
        if (unk_id := self._tokenizer.unk_id) not in (None, self.eos_id):
            tally.counters["unknown_tokens"] += int(np.count_nonzero(encoded.ids == unk_id))
        return Documents(encoded.ids, encoded.offsets, kept, contents, groups)
