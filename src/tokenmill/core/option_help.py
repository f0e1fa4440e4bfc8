"""The help text of the options that several commands share, written once.

A public function documents only its own parameters under `Args:`, and is decorated with
`with_shared_help`. The decorator adds the other parameters to the docstring, from which `help()`,
`--help` and the reference pages all take their text.
"""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

SHARED_HELP = {
    # What is read and written
    "inputs": "Files, folders, globs, URLs, or - for standard input. They may be text, JSON "
    "Lines, JSON, Parquet, Arrow or CSV, compressed or not. code:DIR reads the files of a source "
    "tree.",
    "tokenizer": "A Hugging Face hub name (NAME or NAME@REVISION), a folder, or a tokenizer file.",
    "dataset": "A tokenmill dataset: its folder, or a URL such as s3://bucket/data.",
    "output": "The folder to write.",
    "overwrite": "Replace an existing output that was made from other inputs or options. The old "
    "output is kept until the new one is complete.",
    # Reading records
    "field": "The field that contains the text. Default: text, content, or the field with a "
    "record's assembly.",
    "text": "A Jinja template that builds the text from a record's fields, such as "
    "'{{ title }}: {{ body }}'.",
    "where": "Keep only the records for which this Jinja expression is true, such as 'score >= 3'.",
    "separator": "Split plain text files into documents wherever this string occurs.",
    "encoding": "The input's text encoding. It is needed only if that is not UTF-8 or UTF-16.",
    "limit": "Read only the first N records.",
    "strict": "Stop with an error at the first bad record, instead of rejecting it and continuing.",
    "max_rejected": "The largest share of records that may be rejected before the command fails. "
    "Up to 20 rejected records are always allowed.",
    # Tokenizing
    "bos": "The token that starts a document, or `none` for no such token. Default: the one that "
    "the tokenizer adds, if any.",
    "eos": "The token that ends a document. Default: the tokenizer's EOS.",
    "parse_special": "Encode special tokens in the input, such as <|endoftext|>, as those tokens. "
    "By default they are encoded as ordinary text.",
    "engine": "The library that tokenizes. `auto` uses the fastest one that passes tokenmill's "
    "checks. `reference` always uses the tokenizer's own library.",
    "max_tokens": "The maximum number of tokens in a piece, including any special tokens that the "
    "tokenizer adds.",
    "overlap": "The most tokens that each piece repeats from the end of the previous one. They "
    "count towards the piece's token limit.",
    "reserve": "Keep each piece this many tokens below the limit, to leave room for an EOS or a "
    "prompt.",
    # Chats
    "template": "The chat template: a Jinja file, another model's folder or hub name, the built-in "
    "`alpaca` or `nano`, or `own` for the tokenizer's template. If given, it applies to every "
    "record. By default, chats get the tokenizer's template, and records with a plain-text prompt "
    "and completion get no template.",
    "template_var": "Variables for the chat template, such as enable_thinking=false or "
    "date=2026-03-01.",
    "train_on": "Train on every assistant turn, only the last one, or all tokens.",
    "per_turn": "Make a separate document for each assistant turn, with the conversation up to "
    "that turn. Use it to train on every turn's reasoning, since many templates keep only the last "
    "turn's.",
    "rename": "Read one of your fields, message keys or roles under a name that tokenmill knows. "
    "For example, customer=user turns the role customer into the role user.",
    "ignore_field": "Skip this field or message key without a warning.",
    "system": "A Jinja template that builds the system message from a record's fields.",
    "user": "A Jinja template that builds the user's message, such as "
    "'{{ context }} {{ question }}'.",
    "assistant": "A Jinja template that builds the assistant's answer from a record's fields.",
    "chosen": "Read preference pairs, and use only their chosen answers.",
    "skip_media": "Leave out records that contain an image, audio, a video or a file. By default "
    "they are rejected as bad records.",
    # Rows, the validation split and decontamination
    "seq_len": "The exact number of tokens in each row. If your trainer reads one more token than "
    "its context length, as the last target, add 1: pass 513 for a context of 512.",
    "seed": "The seed of the shuffle.",
    "val": "The share of documents held out for validation.",
    "val_seed": "The seed that chooses the validation split.",
    "group_by": "Keep records with the same value of this field in the same split, training or "
    "validation. For a nested field, use a dotted path such as meta.book.",
    "min_tokens": "Leave out training documents that have fewer tokens than this.",
    "dedup": "Drop documents that have the same text or tokens as an earlier one.",
    "exclude": "A test set to decontaminate against, in any input format. Records that overlap it "
    "are left out.",
    "exclude_field": "The field of the test set to search for. It may be a dotted path. Default: "
    "every field that contains text.",
    "exclude_ngram": "A record is left out if it shares this many consecutive words with an item "
    "of the test set. An item with fewer words must match in full.",
    # Where the work runs
    "workers": "The number of worker processes. Default: one for each core.",
    "executor": "Run on this machine, or on a Ray cluster.",
    # Tokenizers and models
    "sample_mb": "Learn from a random sample of at most this many megabytes of text.",
    "base": "The tokenizer to add tokens to: a hub name, a folder or a file.",
    "check_transformers": "Check the result with transformers' AutoTokenizer too, if it is "
    "installed. This is on by default.",
    "model": "A causal language model: a hub name (NAME or NAME@REVISION) or a folder.",
    "precision": "The precision to compute in. `auto` is bf16 on a GPU that supports it, and fp32 "
    "otherwise.",
    "save_every": "Save a checkpoint and compute the validation loss every N steps.",
    "trainer_option": "Set any of transformers' `TrainingArguments` that has no option here, such "
    "as report_to=tensorboard.",
    "callbacks": "More callbacks for transformers' `Trainer`.",
}

_ARGS_HEADING = "\nArgs:\n"
# A parameter's line under `Args:`, with the lines that continue it.
_ARGS_ENTRY = re.compile(r"(?m)^ {4}(\w+): (.*(?:\n {8}.*)*)")


def parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Return a docstring's text before `Args:`, and each parameter's help on one line."""
    description, _, section = (inspect.getdoc(function) or "").partition(_ARGS_HEADING)
    entries = _ARGS_ENTRY.findall(section)
    return description.strip(), {name: " ".join(text.split()) for name, text in entries}


def with_shared_help(function: Function) -> Function:
    """Complete a function's `Args:` section from `SHARED_HELP`, and return the same function.

    Its `__doc__` is rewritten in place. `Args:` must be the docstring's last section, and is added
    if it is missing. The function's own text for a parameter wins. Raises `KeyError` for a
    parameter that has no text in either place.
    """
    if function.__doc__ is None:  # as under `python -OO`
        return function
    description, own_help = parse_docstring(function)
    entries = []
    for name in inspect.signature(function).parameters:
        text = own_help.get(name) or SHARED_HELP[name]
        lines = textwrap.wrap(f"{name}: {text}", 88, break_on_hyphens=False)
        entries.append("    " + "\n        ".join(lines))
    function.__doc__ = description + "\n" + _ARGS_HEADING + "\n".join(entries)
    return function
