"""Compare a fast engine with the reference on probe texts, and on each new character."""

from tokenmill.tokenizer.cache import ConversionCache
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.character_set import CharacterSet, NewCharacters
from tokenmill.tokenizer.fast.character_verdicts import CharacterVerdictCache
from tokenmill.tokenizer.fast.engine import FastEngine, reencode_at
from tokenmill.tokenizer.fast.probes import character_probe, is_stable_letter, probe_texts
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.text_batch import TextBatch

_LONGEST_TEXT_SHOWN = 40


class EngineMismatch(Exception):
    """A fast engine's ids differ from the reference's.

    The message is the rest of a sentence that starts with the engine's name.
    """

    @classmethod
    def on(cls, text: str) -> "EngineMismatch":
        """Make the error for a mismatch on `text`."""
        return cls(f"gave other ids than the reference on {text[:_LONGEST_TEXT_SHOWN]!r}")


class ProbedEngine:
    """A fast engine that has passed the probes, for one value of `parse_special`."""

    def __init__(
        self, engine: FastEngine, kind: Kind, parse_special: bool, cache: ConversionCache
    ) -> None:
        """Wrap a fast `engine`, after testing it against the tokenizer's own library, `kind`.

        Both encode a set of difficult texts. The wrapper then always encodes with this value of
        `parse_special`. `engine` is changed: it learns which substrings to leave to the library.
        `cache` is the tokenizer's, and supplies the verdicts on characters that were tested before.

        Raises:
            EngineMismatch: Their ids differ.
        """
        self.engine = engine
        self._kind = kind
        self._parse_special = parse_special
        self._unsafe_characters = CharacterSet(self._select_unsafe_characters)
        self._verdict_cache = CharacterVerdictCache(cache, engine.spec, parse_special)
        self.exchange_verdicts()

        engine.find_unsafe_substrings(parse_special)
        probes = probe_texts(kind)
        try:
            agrees = self.encode(TextBatch(probes)).equals(kind.encode(probes, parse_special))
        except EngineMismatch:
            agrees = False
        if not agrees:
            raise EngineMismatch("gave other ids than the reference on the probe texts")

    def exchange_verdicts(self) -> None:
        """Cache the verdicts on newly tested characters, and adopt those of other processes."""
        self._verdict_cache.exchange(self._unsafe_characters)

    def encode(self, texts: TextBatch) -> Encoded:
        """Encode `texts` with the fast engine, or with the tokenizer's own library where needed.

        Each non-ASCII character is tested against that library when it is first seen, unless its
        verdict came from the cache. The library encodes every text with a character that failed.

        Raises:
            EngineMismatch: The engine is wrong on the text around a new character.
            SwitchToFastokens: The engine is gigatoken, and the text suits fastokens better.
        """
        for_reference = self._unsafe_characters.found_in(texts)
        blanked = texts.with_replaced(dict.fromkeys(for_reference, ""))
        encoded = self.engine.encode(blanked, self._parse_special)
        return reencode_at(encoded, texts, for_reference, self._kind.encode, self._parse_special)

    def _select_unsafe_characters(self, new: NewCharacters) -> list[str]:
        """Return the `new` characters that the fast engine encodes unlike the reference.

        That happens when their Unicode tables put a character in different classes. The answer
        depends on the character alone, so every worker reaches the same one. A short excerpt of the
        real text around each character is compared too.

        Raises:
            EngineMismatch: The two differ on an excerpt, and none of its characters explains that.
        """
        suspects = [character for character in new.characters if not is_stable_letter(character)]
        wrong_probes = self._mismatches([character_probe(character) for character in suspects])
        unsafe = [suspects[index] for index in wrong_probes]

        contexts = new.contexts()
        for index in self._mismatches(contexts):
            context = contexts[index]
            probes = [
                character_probe(character)
                for character in set(context)
                if not is_stable_letter(character)
            ]
            if not self._mismatches(probes):
                self._verdict_cache.disable()
                raise EngineMismatch.on(context)
        return unsafe

    def _mismatches(self, texts: list[str]) -> list[int]:
        """Return the indices of the texts on which the engine and the reference differ."""
        encoded = self.engine.encode(texts, self._parse_special)
        return encoded.differing_indices(self._kind.encode(texts, self._parse_special))
