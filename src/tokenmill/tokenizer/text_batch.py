"""A batch of texts that is converted to UTF-8 once, and can be searched as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.arrays import sparse_nonzero

# What stands between the texts when they are joined: a control character that text hardly ever has.
DIVIDER = "\x06"

_ASCII_BYTES = bytes(range(128))
_BLOCK_BYTES = 8
# In UTF-8, a character of several bytes starts with this byte or a higher one.
_FIRST_LEAD_BYTE = 0xC0
_LONGEST_CHARACTER_BYTES = 4
_CONTEXT_BYTES = 9
# With up to this many texts, searching each for a character is faster than one pass over them all.
_SMALL_BATCH = 512


class TextBatch(Sequence[str]):
    """An immutable sequence of texts, whose UTF-8 is shared by hashing, searching and encoding.

    A batch is made from strings, or with `from_utf8` from bytes. It converts its texts to the other
    form at most once, and only if that is needed. Indexing decodes a single text.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._strings: list[str] | None = list(texts)
        self._utf8: list[bytes] | None = None

    @classmethod
    def from_utf8(cls, texts: list[bytes]) -> "TextBatch":
        """Make a batch of `texts`, which must be valid UTF-8. The list must not change later."""
        batch = cls()
        batch._strings = None
        batch._utf8 = texts
        return batch

    @classmethod
    def of(cls, texts: Sequence[str]) -> "TextBatch":
        """Return `texts` itself if it is a `TextBatch`, and otherwise a new batch of them."""
        return texts if isinstance(texts, TextBatch) else cls(texts)

    def __len__(self) -> int:
        return len(self.utf8 if self._strings is None else self._strings)

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if self._strings is None and not isinstance(index, slice):
            return self.utf8[index].decode()
        return self.strings[index]

    @property
    def strings(self) -> list[str]:
        """Each text as a string. The caller must not change the list."""
        if self._strings is None:
            self._strings = list(map(bytes.decode, self.utf8))
        return self._strings

    @property
    def utf8(self) -> list[bytes]:
        """Each text in UTF-8. The caller must not change the list."""
        if self._utf8 is None:
            self._utf8 = list(map(str.encode, self.strings))
        return self._utf8

    @cached_property
    def joined(self) -> bytes:
        """All the texts in UTF-8, with `DIVIDER` between them."""
        return DIVIDER.encode().join(self.utf8)

    @property
    def size(self) -> int:
        """The total number of bytes in the texts."""
        divider_count = max(len(self) - 1, 0)
        return len(self.joined) - divider_count

    def has_text_longer_than(self, characters: int) -> bool:
        """Return True if some text has more than this many characters."""
        # The sizes in bytes are needed anyway, and no text has more characters than bytes.
        if self._utf8 is not None and self._sizes.max(initial=0) <= characters:
            return False
        return max(map(len, self), default=0) > characters

    @cached_property
    def _sizes(self) -> NDArray[np.int64]:
        """The number of bytes in each text."""
        return np.fromiter(map(len, self.utf8), np.int64, count=len(self))

    @cached_property
    def _next_text_offsets(self) -> NDArray[np.int64]:
        """For each text, where the one after it starts in `joined`."""
        return (self._sizes + len(DIVIDER)).cumsum()

    @property
    def _joined_array(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.joined, np.uint8)

    @cached_property
    def _non_ascii_blocks(self) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
        """The numbers and the bytes of the eight-byte blocks of `joined` that are not all ASCII.

        Most text is mostly ASCII, and NumPy copies such a block as fast as it copies one byte. The
        last block is always included, and has fewer than eight bytes.
        """
        whole_blocks = np.frombuffer(self.joined, np.uint64, len(self.joined) // _BLOCK_BYTES)
        in_whole_blocks, last_block = np.split(self._joined_array, [whole_blocks.nbytes])
        # Packing turns the eight flags of a block into one byte.
        numbers = np.flatnonzero(np.packbits(in_whole_blocks >= len(_ASCII_BYTES)) != 0)
        block_bytes = np.append(whole_blocks.take(numbers).view(np.uint8), last_block)
        return np.append(numbers, len(whole_blocks)), block_bytes

    @cached_property
    def non_ascii_code_points(self) -> NDArray[np.uint32]:
        """One flat array of the code points of all non-ASCII characters, in order, with repeats."""
        content = b""
        if not self.joined.isascii():
            _, block_bytes = self._non_ascii_blocks
            content = block_bytes.tobytes().translate(None, _ASCII_BYTES)
        return np.frombuffer(content.decode().encode("utf-32-le"), "<u4")

    def non_ascii_offsets(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the byte offsets in `joined` of the `non_ascii_code_points` at these `indices`."""
        numbers, block_bytes = self._non_ascii_blocks
        positions = np.flatnonzero(block_bytes >= _FIRST_LEAD_BYTE)[indices]
        blocks, within_block = np.divmod(positions, _BLOCK_BYTES)
        offsets: NDArray[np.intp] = numbers[blocks] * _BLOCK_BYTES + within_block
        return offsets

    def offsets_of_byte(self, byte: int) -> NDArray[np.intp]:
        """Return the rising offsets at which `joined` has this byte, which should be a rare one."""
        if byte not in self.joined:
            return np.empty(0, np.intp)
        return sparse_nonzero(self._joined_array == byte)

    def indices_at(self, offsets: NDArray[np.intp]) -> set[int]:
        """Return the indices of the texts in which these increasing `offsets` into `joined` lie."""
        return set(np.unique(self._next_text_offsets.searchsorted(offsets, "right")).tolist())

    def context_at(self, offset: int) -> str:
        """Return an excerpt with the character at a byte `offset`, and a few more on each side.

        `offset` is a position in `self.joined`, the UTF-8 of all the texts. A boundary between two
        texts appears as a newline.
        """
        start = max(offset - _CONTEXT_BYTES, 0)
        end = offset + _LONGEST_CHARACTER_BYTES + _CONTEXT_BYTES
        return self.joined[start:end].decode(errors="ignore").replace(DIVIDER, "\n")

    def indices_containing(self, substring: str) -> set[int]:
        """Return the indices of the texts that contain `substring`."""
        wanted = substring.encode()
        # Usually none does, which one pass over the whole batch can show.
        if len(self) <= _SMALL_BATCH:
            may_occur = True
        elif substring == DIVIDER:
            divider_count = int(np.count_nonzero(self._joined_array == ord(DIVIDER)))
            may_occur = divider_count > len(self) - 1
        else:
            may_occur = wanted in self.joined
        if not may_occur:
            return set()
        return {index for index, text in enumerate(self.utf8) if wanted in text}

    def indices_starting_with(self, prefixes: tuple[str, ...]) -> list[int]:
        """Return the indices of the texts that start with one of the non-empty `prefixes`."""
        if not self.joined:
            return []
        wanted = tuple(map(str.encode, prefixes))
        # Comparing first bytes in NumPy rules out most texts without a Python loop.
        starts_a_prefix = np.zeros(256, np.bool_)
        starts_a_prefix[[prefix[0] for prefix in wanted]] = True
        text_offsets = np.append(0, self._next_text_offsets[:-1])
        first_bytes = self._joined_array.take(text_offsets, mode="clip")
        candidates = np.flatnonzero(starts_a_prefix.take(first_bytes))
        texts = self.utf8
        return [index for index in candidates.tolist() if texts[index].startswith(wanted)]

    def with_leading_spaces(self, unless_starting_with: tuple[str, ...]) -> "TextBatch":
        """Return a copy with a space before each text that is not empty and has no such prefix."""
        kept = tuple(map(str.encode, unless_starting_with))
        return TextBatch.from_utf8(
            [text if not text or text.startswith(kept) else b" " + text for text in self.utf8]
        )

    def with_replaced(self, replacements: dict[int, str]) -> "TextBatch":
        """Return a copy in which each index in `replacements` has the text that it maps to.

        This batch is not changed, and is itself returned if there are no replacements.
        """
        if not replacements:
            return self
        changed = TextBatch.from_utf8(list(self.utf8))
        if self._strings is not None:
            changed._strings = list(self._strings)
        for index, text in replacements.items():
            changed.utf8[index] = text.encode()
            if changed._strings is not None:
                changed._strings[index] = text
        return changed
