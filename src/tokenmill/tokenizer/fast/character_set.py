"""Find the texts in a batch that contain certain characters, without a loop over the texts."""

from collections.abc import Callable, Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.text_batch import TextBatch

_CODE_POINT_COUNT = 0x110000

# What is known about a character.
_UNSEEN = 0
_NOT_MEMBER = 1
_MEMBER = 2


class ClassifiedCharacters(msgspec.Struct, frozen=True):
    """The characters whose membership in a set is decided. Each string is in code point order."""

    members: str = ""
    non_members: str = ""


class NewCharacters:
    """The characters of a batch that a `CharacterSet` has not seen before.

    Attributes:
        characters: Each of them once, in code point order.
    """

    def __init__(self, texts: TextBatch, unseen: NDArray[np.intp]) -> None:
        """Collect the characters at the positions `unseen` of `texts.non_ascii_code_points`."""
        code_points, first = np.unique(texts.non_ascii_code_points[unseen], return_index=True)
        self.characters = _as_text(code_points)
        self._texts = texts
        self._first_positions = unseen[first]

    def contexts(self) -> list[str]:
        """Return a short excerpt around the first occurrence of each of the characters."""
        offsets = self._texts.non_ascii_offsets(self._first_positions)
        return [self._texts.context_at(offset) for offset in offsets.tolist()]


class CharacterSet:
    """A set of non-ASCII characters, whose membership is decided when each is first seen.

    Args:
        select_members: Is given the new characters of a batch, and returns those of them that
            belong to the set.
    """

    def __init__(self, select_members: Callable[[NewCharacters], Iterable[str]]) -> None:
        self._select_members = select_members
        self._states = np.zeros(_CODE_POINT_COUNT, np.uint8)
        # The result of `classified`, until a state changes. It takes a pass over all of Unicode.
        self._classified: ClassifiedCharacters | None = None

    def found_in(self, texts: TextBatch) -> set[int]:
        """Return the indices of the `texts` that contain a character of this set.

        Non-ASCII characters that were never seen before are first passed to the set's
        `select_members` callback, and its answer is remembered. ASCII is never in the set.
        """
        if texts.joined.isascii():
            return set()
        code_points = texts.non_ascii_code_points
        candidates = np.flatnonzero(self._states.take(code_points) != _NOT_MEMBER)
        if not len(candidates):
            return set()

        unseen = candidates[self._states.take(code_points[candidates]) == _UNSEEN]
        if len(unseen):
            self._classify(NewCharacters(texts, unseen))
        members = candidates[self._states.take(code_points[candidates]) == _MEMBER]
        if not len(members):
            return set()
        return texts.indices_at(texts.non_ascii_offsets(members))

    def _classify(self, new: NewCharacters) -> None:
        """Ask the `select_members` callback which new characters are in the set, and store that."""
        members = "".join(self._select_members(new))
        self._states[_as_code_points(new.characters)] = _NOT_MEMBER
        self._states[_as_code_points(members)] = _MEMBER
        self._classified = None

    def classified(self) -> ClassifiedCharacters:
        """Return the characters tested so far: those that are in this set, and those not in it."""
        if self._classified is None:
            self._classified = ClassifiedCharacters(
                members=_as_text(np.flatnonzero(self._states == _MEMBER)),
                non_members=_as_text(np.flatnonzero(self._states == _NOT_MEMBER)),
            )
        return self._classified

    def add_classified(self, classified: ClassifiedCharacters) -> None:
        """Adopt another process's results on which characters are in this set, to avoid retesting.

        That process must have used the same `select_members`. No member is ever removed.
        """
        if classified == self._classified:
            return
        self._classified = None
        non_members = _as_code_points(classified.non_members)
        unseen = non_members[self._states[non_members] == _UNSEEN]
        self._states[unseen] = _NOT_MEMBER
        self._states[_as_code_points(classified.members)] = _MEMBER


def _as_text(code_points: NDArray[np.integer]) -> str:
    return code_points.astype("<u4").tobytes().decode("utf-32-le")


def _as_code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
