"""A short cut for plain conversations: most differ from an earlier one only in their words."""

import re
from functools import lru_cache
from typing import NamedTuple

from tokenmill.errors import RecordError
from tokenmill.prepare.chat.anchors import THINK_END
from tokenmill.prepare.chat.shapes import Chat
from tokenmill.prepare.chat.spans import SpanFinder, Spans

_HOLE = "hole5180293746x{}x"
_HOLES = re.compile(_HOLE.format(r"(\d+)"))

# A message's role, with the white space around its words if there is any: templates trim it.
_Slot = str | tuple[str, str, str]


class _Layout(NamedTuple):
    """`pattern` is a format string. Each bound is a length of fixed text and a count of holes."""

    pattern: str
    bounds: list[tuple[int, int]]
    notes: dict[str, int]


class LayoutCache:
    """Gives the spans of `SpanFinder` without rendering again, if the text proves to fit."""

    def __init__(self, finder: SpanFinder) -> None:
        self._finder = finder
        self._layout = lru_cache(maxsize=4096)(self._learn)

    def find(self, chat: Chat, text: str) -> Spans:
        slots: list[_Slot] = []
        words = []
        totals = [total := 0]
        for message in chat.messages:
            content = message["content"]
            core = content.strip()
            if len(message) > 2 or not core or THINK_END in core or chat.tools:
                return self._finder.find(chat, text)
            if len(core) == len(content):
                slots.append(message["role"])
            else:
                lead, _, trail = content.partition(core)
                slots.append((message["role"], lead, trail))
            words.append(core)
            totals.append(total := total + len(core))
        layout = self._layout(tuple(slots), tuple(chat.turns))
        if layout is None or layout.pattern.format(*words) != text:
            return self._finder.find(chat, text)
        return Spans([fixed + totals[holes] for fixed, holes in layout.bounds], layout.notes)

    def _learn(self, slots: tuple[_Slot, ...], turns: tuple[int, ...]) -> _Layout | None:
        messages = []
        for index, slot in enumerate(slots):
            role, lead, trail = (slot, "", "") if isinstance(slot, str) else slot
            messages.append({"role": role, "content": lead + _HOLE.format(index) + trail})
        try:
            text = self._finder.template.render(messages)
            spans = self._finder.find(Chat(messages, list(turns)), text)
        except RecordError:
            return None
        if _HOLES.findall(text) != [str(index) for index in range(len(slots))]:
            return None
        pattern = _HOLES.sub("{}", text.replace("{", "{{").replace("}", "}}"))
        before = [_HOLES.subn("", text[:bound]) for bound in spans.bounds]
        return _Layout(pattern, [(len(fixed), holes) for fixed, holes in before], dict(spans.notes))
