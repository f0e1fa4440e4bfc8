"""Share through the disk cache which characters a fast engine encodes as the reference does.

Each character is then tested once for a tokenizer, and not again in every worker and run. There is
no lock. If two processes write at once, the verdicts of one are missing until it writes again, and
at worst those characters are tested again.
"""

import unicodedata

import msgspec

from tokenmill.core.hashing import checksum
from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.fast.character_set import CharacterSet, ClassifiedCharacters
from tokenmill.tokenizer.fast.fast_spec import FastSpec


class CharacterVerdictCache:
    """The cached verdicts on characters, for one engine form and one value of `parse_special`."""

    def __init__(self, cache: ConversionCache, spec: FastSpec, parse_special: bool) -> None:
        """Find the entries for the engine form `spec` in a tokenizer's `cache`, and read nothing.

        For a tokenizer that is too small to be cached, the methods do nothing.
        """
        spec_checksum = checksum([msgspec.msgpack.encode(spec)])
        # Python's Unicode tables decide which tests a character gets.
        key = (spec_checksum, parse_special, unicodedata.unidata_version)
        self._verdicts = cache.entry("characters", *key)
        # This is an entry of its own, so that no concurrent write of verdicts can replace it.
        self._disabled = cache.entry("character-faults", *key)

    def exchange(self, unsafe_characters: CharacterSet) -> None:
        """Add the cached verdicts to `unsafe_characters`, and write its new ones to the cache.

        The set's members are the characters that the engine gets wrong. After `disable`, in any
        process, this does nothing.
        """
        if not self._verdicts or not self._disabled or self._disabled.read(bool):
            return
        cached = self._verdicts.read(ClassifiedCharacters) or ClassifiedCharacters()
        unsafe_characters.add_classified(cached)
        all_verdicts = unsafe_characters.classified()
        if all_verdicts != cached:
            self._verdicts.write(all_verdicts)

    def disable(self) -> None:
        """Stop sharing verdicts for this engine form, in later runs too.

        Call it when the engine is wrong on the text around a new character. Another worker may have
        passed that character in other text, and its verdict would hide the fault from the next run.
        """
        if self._disabled:
            self._disabled.write(True)
