"""Results that are slow to work out, kept in the user's cache folder from one run to the next.

An entry that is damaged, or a folder that cannot be written, costs only time.
"""

import importlib.util
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from tokenmill.core.atomic import write_atomically
from tokenmill.core.hashing import value_checksum

Value = TypeVar("Value")

_MOST_ENTRIES = 64  # of one topic
_DIGEST_SIZE = 16


class CacheEntry:
    """The place of one result. `key` is all that the result depends on."""

    def __init__(self, topic: str, *key: object) -> None:
        root = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self._path = Path(root, "tokenmill", topic, value_checksum(*key))

    def read(self, kind: type[Value]) -> Value | None:
        with suppress(OSError, ValueError):
            stored = memoryview(self._path.read_bytes())
            if xxhash.xxh3_128_digest(content := stored[_DIGEST_SIZE:]) == stored[:_DIGEST_SIZE]:
                return msgspec.msgpack.decode(content, type=kind)
        return None

    def write(self, value: object) -> None:
        content = msgspec.msgpack.encode(value)
        with suppress(OSError):
            write_atomically(self._path, xxhash.xxh3_128_digest(content) + content)
            by_age = sorted(self._path.parent.iterdir(), key=os.path.getmtime, reverse=True)
            for old in by_age[_MOST_ENTRIES:]:
                old.unlink()

    def read_or_make(self, kind: type[Value], make: Callable[[], Value]) -> Value:
        if (value := self.read(kind)) is None:
            self.write(value := make())
        return value


def installed(*libraries: str) -> list[object]:
    """A key that changes when one of them is installed anew. Their versions are slow to find."""
    paths = (spec.origin for spec in map(importlib.util.find_spec, libraries) if spec)
    return [(path, os.stat(path).st_ctime_ns) for path in paths if path]
