"""The identity of a job: everything that decides its output."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from tokenmill.core.hashing import value_checksum
from tokenmill.core.options import flag_of

# Raise a command's number whenever a change gives other output for the same input and options.
# Its earlier outputs then no longer count as finished, and no earlier shard is reused.
REVISIONS = {
    "pretrain": 3,
    "sft": 3,
    "preference": 0,
    "split": 2,
    "repack": 1,
    "mix": 3,
    "export": 2,
    "asm build": 3,
    "decompile run": 2,
    "model train": 0,
    "model distill": 0,
}


class JobInput(msgspec.Struct, frozen=True):
    """Something that a job reads. `name` is as the user would say it.

    `version` changes with the content: it is a hash, or a remote file's ETag.
    """

    name: str
    location: str
    size: int
    version: str = ""


class Job(msgspec.Struct):
    """What was asked for. `options` is plain JSON, under the names of the function's parameters.

    `tokenizer` is a hash of the tokenizer's files.
    """

    command: str
    options: dict[str, Any]
    tokenizer: str = ""
    inputs: list[JobInput] = []
    revision: int = 0

    @classmethod
    def of(
        cls, command: str, *options: object, tokenizer: str = "", inputs: Iterable[JobInput] = ()
    ) -> "Job":
        """Today's revision of `command`, with the fields of all the structs in `options`."""
        merged: dict[str, Any] = {}
        for each in options:
            merged |= msgspec.json.decode(msgspec.json.encode(each))
        bare = [JobInput(each.name, each.location, each.size, each.version) for each in inputs]
        return cls(command, merged, tokenizer, bare, REVISIONS[command])

    def task_key(self, *own: object) -> str:
        """The identity of a task whose result depends on nothing but `own` and the tokenizer."""
        return value_checksum(self.command, self.revision, self.tokenizer, *own)

    def differences(self, earlier: "Job") -> list[str]:
        """What has changed since `earlier`, in the user's words."""
        if self.command != earlier.command:
            return [f"the command was {earlier.command}"]
        if self.revision != earlier.revision:
            age = "an earlier" if earlier.revision < self.revision else "a later"
            return [f"{age} tokenmill wrote it, and its results may differ from this one's"]
        found = []
        for name, value in self.options.items():
            # As text, since a template tells 1 from true, and sees the order of keys.
            if json.dumps(before := earlier.options.get(name)) != json.dumps(value) and not (
                type(before) in (int, float) and type(value) in (int, float) and before == value
            ):
                found.append(f"{flag_of(name)} {_as_it_was(before)}")
        if self.tokenizer != earlier.tokenizer:
            found.append("the tokenizer has changed")
        return found + list(filter(None, [_input_difference(self.inputs, earlier.inputs)]))


def _as_it_was(value: Any) -> str:
    if value is True:
        return "was given"
    if value is None or value is False or value in ({}, []):
        return "was not given"
    if isinstance(value, dict):
        value = " ".join(f"{key}={each}" for key, each in value.items())
    shown = json.dumps(value, ensure_ascii=False)
    is_readable = len(shown) < 60 and not re.fullmatch('"[0-9a-f]{32}"', shown)
    return f"was {shown}" if is_readable else "has changed"


def _input_difference(inputs: list[JobInput], earlier: list[JobInput]) -> str | None:
    def names(files: list[JobInput]) -> set[str]:
        return {name for file in files for name in (file.name, file.location)}

    for these, known, change in ((inputs, names(earlier), "new"), (earlier, names(inputs), "gone")):
        for file in these:
            if file.name not in known and file.location not in known:
                return f"the input {file.name} is {change}"
    for now, then in zip(inputs, earlier, strict=False):
        if now.name != then.name and now.location != then.location:
            return f"the input had {then.name} where it has {now.name}"
        if (now.size, now.version) != (then.size, then.version):
            return f"the input {now.name} has changed"
    return None if len(inputs) == len(earlier) else "the number of inputs has changed"


def is_first_process() -> bool:
    """Of those that torchrun has started, or the only one."""
    return os.environ.get("RANK", "0") == "0"
