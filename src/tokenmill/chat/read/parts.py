"""Read a message's content: a text, a JSON value, or a list of typed parts.

A typed part is an object such as `{"type": "text", "text": "Hi"}`, as OpenAI and Anthropic write.
"""

import re
from typing import Any

import msgspec

from tokenmill.chat.examples import JoinedParts, Message
from tokenmill.chat.read.field_names import MEDIA_FIELDS
from tokenmill.chat.read.fields import PART_PREFIX, FieldUsage, RemainingFields
from tokenmill.chat.read.keyed_parts import with_typed_parts
from tokenmill.chat.read.tools import read_calls
from tokenmill.chat.read.values import as_text
from tokenmill.chat.reasons import NOT_TEXT
from tokenmill.core.errors import RecordError
from tokenmill.sources.json_cells import parse_json_or_pandas_cell

# Reasoning goes by these names, both as a message's key and as a part's type.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_FILE_TYPES = ("file", "document")
_KNOWN_TYPES = (
    *_TEXT_TYPES,
    *_CALL_TYPES,
    *REASONING_KEYS,
    *_FILE_TYPES,
    *("tool_result", "redacted_thinking"),
)
_MEDIA_TYPE_PREFIXES = ("input_", *MEDIA_FIELDS)
_MEDIA_FIELD_SET = frozenset(MEDIA_FIELDS)
# The keys under which a part may have its text.
_TEXT_KEYS = ("text", "value", "content", "refusal")
_LONGEST_TYPE_SHOWN = 40
_START_OF_OBJECT_LIST = re.compile(r"""\s*\[\s*\{\s*['"]""")


class MessageContent(msgspec.Struct):
    """What one message holds.

    Attributes:
        texts: The text of each of its text parts, or its one text.
        reasoning: Its reasoning parts, joined with nothing between them.
        calls: Its tool calls, in OpenAI's form.
        results: Its `tool_result` parts, as tool messages. Anthropic puts them in user messages.
        is_absent: Whether the message has none of these, not even an empty text.
    """

    texts: list[str] = []
    reasoning: str = ""
    calls: list[dict[str, Any]] = []
    results: list[Message] = []
    is_absent: bool = False

    @property
    def text(self) -> str:
        """The texts that are not empty, with a line end between each two, as servers join them.

        If there are several, the string is a `JoinedParts`, which remembers them.
        """
        parts = [text for text in self.texts if text]
        if len(parts) < 2:
            return parts[0] if parts else ""
        joined = JoinedParts("\n".join(parts))
        joined.parts = parts
        return joined


def read_content(value: Any, usage: FieldUsage, *, is_tool_result: bool = False) -> MessageContent:
    """Return the text, reasoning, calls and results in a message's content.

    `value` is usually a string, a typed part such as `{"type": "text", "text": "Hi"}`, or a list of
    parts. Unread keys of parts are entered in `usage`. A list without parts must be empty or hold
    one string. Any other list raises RecordError, as does a media part such as an image. None gives
    an empty text, and other values are written as JSON.

    With `is_tool_result`, only a list in which every item is a part is read as parts. Any other
    list or object is the tool's data, and is written as JSON.
    """
    if type(value) is str:
        return MessageContent([value])
    items = value if isinstance(value, list) else [value]
    if is_tool_result:
        # A result's data may happen to look like a part, so only a list of nothing else counts.
        is_list_of_parts = isinstance(value, list) and value and all(map(_is_part, items))
        if not is_list_of_parts:
            return MessageContent([as_text(value)])
    elif not any(map(_is_part, items)):
        text = _only_text_in(value) if isinstance(value, list) else as_text(value)
        return MessageContent([text])
    content = MessageContent()
    for item in items:
        if isinstance(item, dict):
            _add_part(content, RemainingFields(item, usage, PART_PREFIX))
        else:
            content.texts.append(as_text(item))
    return content


def _only_text_in(items: list[Any]) -> str:
    """Return the one string in a content list that has no known parts, or "" if it is empty.

    Raises RecordError for any other list: one with several items, or whose item is not a string.
    """
    if not items:
        return ""
    first = items[0]
    if _has_type(first):
        raise _not_text_error(first["type"])
    if len(items) > 1 or not isinstance(first, str):
        raise RecordError(
            "malformed message",
            "holds a list with no typed parts; join its texts, or give it as JSON text",
        )
    return first


def has_text_parts(value: Any) -> bool:
    """Return True if `value` is a list of typed parts, of which at least one is text."""
    if not isinstance(value, list) or not all(map(_has_type, value)):
        return False
    return any(part["type"] in _TEXT_TYPES for part in value)


def parts_spelled_by(value: Any) -> list[Any] | None:
    """Return the typed parts that a string spells as JSON or as pandas writes it, as in a CSV cell.

    Returns None for any other value, and for a list in which no part is text.
    """
    if not (isinstance(value, str) and _START_OF_OBJECT_LIST.match(value)):
        return None
    try:
        parts: list[Any] = with_typed_parts(parse_json_or_pandas_cell(value))
    except ValueError:
        return None
    return parts if has_text_parts(parts) else None


def _has_type(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_part(value: Any) -> bool:
    """Return True for an object with a known part type, or with no type and only a "text" key.

    The known types are those of text, reasoning, tool calls, tool results and media.
    """
    if not isinstance(value, dict):
        return False
    part_type = value.get("type")
    if part_type is None:
        return value.keys() - {"type"} == {"text"}
    if not isinstance(part_type, str):
        return False
    return part_type in _KNOWN_TYPES or part_type.startswith(_MEDIA_TYPE_PREFIXES)


def _add_part(content: MessageContent, part: RemainingFields) -> None:
    """Add one typed part to the text, reasoning, calls or results of `content`.

    `content` is changed in place, and `part` is emptied: its leftover keys are entered as unread. A
    part with no type is text, and redacted thinking is dropped. Raises RecordError for media, for
    an unknown type, and for a malformed part.
    """
    part_type = part.pop("type", "text")
    if part_type in _TEXT_TYPES:
        content.texts.append(_pop_text(part, _TEXT_KEYS, part_type))
    elif part_type in REASONING_KEYS:
        content.reasoning += _pop_text(part, (part_type, *_TEXT_KEYS), part_type)
        if part.get("closed") is True:  # Mistral's mark of reasoning that was not cut off
            part.take("closed")
    elif part_type in _CALL_TYPES and "value" in part:
        content.calls += read_calls(part.pop("value"), part.usage)
    elif part_type in _CALL_TYPES:
        content.calls += read_calls(part.take_rest_as_given(), part.usage)
    elif part_type == "tool_result":
        text = read_content(part.pop("content", None), part.usage, is_tool_result=True).text
        result = {"role": "tool", "content": text}
        if "tool_use_id" in part:
            result["tool_call_id"] = part.pop("tool_use_id")
        if "name" in part:
            result["name"] = part.take("name")
        content.results.append(result)
    elif part_type != "redacted_thinking":
        raise _not_text_error(str(part_type))
    part.skip_rest()


def _pop_text(part: RemainingFields, keys: tuple[str, ...], part_type: str) -> str:
    """Remove the first of `keys` that a typed part has, and return its value as text.

    Text parts nested in it are joined with nothing between them. Raises RecordError if the part has
    none of `keys`. `part_type` serves only for that error's message.
    """
    key = part.first_present(keys)
    if key is None:
        raise RecordError("malformed message", f"has a part of type {part_type!r} with no text")
    value = part.pop(key)
    if has_text_parts(value):  # Mistral nests text parts in a thinking part
        return "".join(read_content(value, part.usage).texts)
    return as_text(value)


def _not_text_error(part_type: str) -> RecordError:
    """Return the error for a part of a type that is not read. Only media gives `NOT_TEXT`."""
    is_media = part_type in _FILE_TYPES or part_type.startswith(_MEDIA_TYPE_PREFIXES)
    reason = NOT_TEXT if is_media else "malformed message"
    return RecordError(reason, f"has a part of type {part_type[:_LONGEST_TYPE_SHOWN]!r}")


def refuse_media(fields: RemainingFields) -> None:
    """Raise RecordError if a record or a message has an image, a video or audio."""
    if _MEDIA_FIELD_SET.isdisjoint(fields):
        return
    for name in MEDIA_FIELDS:
        if name in fields and fields[name] not in ("", "[]", [], False):
            raise RecordError(NOT_TEXT, f"has {name!r}")
