"""Cache a tokenizer's converted forms on disk, so that later processes start sooner."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path

from tokenmill.core.cache import CacheEntry, Value, installation_key
from tokenmill.core.hashing import checksum

# A smaller tokenizer is converted as quickly as its cache entry is found.
_SMALLEST_CACHED_BYTES = 2**18


class ConversionCache:
    """Finds the cache entries of the tokenizer whose files have these `contents`."""

    def __init__(self, contents: Iterable[bytes]) -> None:
        self._contents = list(contents)

    @cached_property
    def _checksums(self) -> list[str]:
        return [checksum([content]) for content in self._contents]

    def entry(self, topic: str, *key: object) -> CacheEntry | None:
        """Return the cache entry for one result, or None if the tokenizer is too small to cache.

        The entry may not have been written yet. Its `read` then gives None, and `write` stores it.

        Args:
            topic: The cache's subfolder for this type of result.
            key: What the result depends on, besides the files and the converting code.
        """
        if sum(map(len, self._contents)) < _SMALLEST_CACHED_BYTES:
            return None
        return CacheEntry(topic, self._checksums, _code_version(), *key)

    def get(
        self, topic: str, *key: object, kind: type[Value], compute: Callable[[], Value]
    ) -> Value:
        """Return a result from the cache, or else call `compute` and cache what it returns.

        `topic` and `key` are as for `entry`. `kind` is the result's type, which msgspec must be
        able to decode.
        """
        entry = self.entry(topic, *key)
        result = entry.read(kind) if entry else None
        if result is None:
            result = compute()
            if entry:
                entry.write(result)
        return result


@cache
def _code_version() -> list[object]:
    """Return a key that changes with this package's source, or with any engine's installation."""
    source_files = sorted(Path(__file__).parent.rglob("*.py"))
    libraries = installation_key("tokenizers", "sentencepiece", "fastokens", "gigatoken")
    return [checksum(path.read_bytes() for path in source_files), *libraries]
