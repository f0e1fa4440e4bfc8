"""Recognise a fine-tuning record by its fields, and put it in one of two forms."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.asm.prompt import decompile_prompt
from tokenmill.chat.notes import UNKNOWN_SHAPE
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.sources.records import Record

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "human": "user",
    "function_call": "function_call",
}
_PLAIN_ROLES = {
    name: role for name, role in _ROLES.items() if role not in ("tool", "function_call")
}
_MESSAGE_LISTS = ("messages", "conversations", "conversation")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", *_REASONING_KEYS)
_FIELDS = (
    *_MESSAGE_LISTS,
    *("question", "answer", "prompt", "completion", "instruction", "input", "output"),
    *("system", "history", "tools", "asm", "c"),
)
_SHAPES = (
    "messages, conversations, question and answer, prompt and completion, "
    "instruction and output, or asm and c"
)


class Completion(msgspec.Struct, gc=False):
    """Text to continue, with no template. `group` names records that belong in one split."""

    prompt: str
    completion: str
    group: str | None = None


class Chat(msgspec.Struct, gc=False):
    """Messages as transformers takes them. `turns` are the indices of those to train on."""

    messages: list[Message]
    turns: list[int]
    tools: list[dict[str, Any]] | None = None


class ShapeReader:
    """`rename` maps the input's names for fields, message keys and roles to the usual ones."""

    def __init__(self, rename: Mapping[str, str]) -> None:
        known = dict.fromkeys([*_FIELDS, *_MESSAGE_KEYS, *_ROLES])
        for theirs, ours in rename.items():
            if ours not in known:
                raise TokenmillError(
                    f"--rename {theirs}={ours}: put your name first, then one of "
                    f"{', '.join(known)}."
                )
        self._rename = {theirs.strip().casefold(): ours for theirs, ours in rename.items()}

    def read(self, record: Record) -> Chat | Completion:
        fields = self._usual_names(record.fields)
        for name in _MESSAGE_LISTS:
            if name in fields:
                return self._chat(_json_list(fields[name], name), fields)
        if "asm" in fields and "c" in fields:
            source = fields.get("source_file")
            prompt = decompile_prompt(_text(fields, "asm"))
            return Completion(prompt, _text(fields, "c"), None if source is None else str(source))
        if "prompt" in fields and "completion" in fields:
            return self._prompted(fields)
        if "instruction" in fields and "output" in fields:
            parts = [_text(fields, name, required=False) for name in ("instruction", "input")]
            if not any(map(str.strip, parts)):
                raise RecordError("empty instruction")
            return self._exchange("\n".join(filter(None, parts)), _text(fields, "output"), fields)
        if "question" in fields and "answer" in fields:
            return self._exchange(_text(fields, "question"), _text(fields, "answer"), fields)
        raise RecordError(
            UNKNOWN_SHAPE,
            f"{record.describe_fields()}; expected {_SHAPES} (--rename YOURS=OURS maps a name)",
        )

    def _usual_names(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Null counts as absent, since Parquet gives every record every column."""
        usual = {key.strip().casefold(): v for key, v in fields.items() if v is not None}
        if self._rename:
            renamed = {ours: usual.pop(key) for key, ours in self._rename.items() if key in usual}
            usual.update(renamed)
        return usual

    def _prompted(self, fields: dict[str, Any]) -> Chat | Completion:
        prompt, completion = fields["prompt"], fields["completion"]
        if not isinstance(prompt, list):
            return Completion(_text(fields, "prompt", required=False), _text(fields, "completion"))
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": completion}]
        context = [
            {**message, "weight": 0} if isinstance(message, dict) else message for message in prompt
        ]
        return self._chat(context + completion, fields)

    def _exchange(self, question: str, answer: str, fields: dict[str, Any]) -> Chat:
        pairs = _json_list(fields.get("history"), "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise RecordError("malformed history", "expected a list of [question, answer] pairs")
        messages = []
        for asked, answered in [*pairs, [question, answer]]:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answered})
        return self._chat(messages, fields)

    def _chat(self, given: list[Any], fields: dict[str, Any]) -> Chat:
        messages: list[Message] = []
        turns = []
        for index, message in enumerate(given):
            trained = True
            if plain := self._plain(message):
                message = plain
            else:
                try:
                    message = self._message(message, messages)
                except RecordError as error:
                    raise RecordError(error.reason, f"message {index} {error.detail}") from None
                trained = message.pop("weight", 1) != 0
            if trained and message["role"] == "assistant":
                if len(message) == 2 and not message["content"].strip():
                    raise RecordError("empty answer", f"message {index}")
                turns.append(index)
            messages.append(message)
        if not turns:
            raise RecordError("no assistant turn to train on")
        if "system" in fields and messages[0]["role"] != "system":
            system = _text(fields, "system", required=False)
            if system.strip():
                messages.insert(0, {"role": "system", "content": system})
                turns = [turn + 1 for turn in turns]
        return Chat(messages, turns, _tools(fields))

    def _plain(self, message: Any) -> Message | None:
        """A short cut for the usual message: a role and a text, and nothing else."""
        if type(message) is not dict or len(message) != 2 or self._rename:
            return None
        try:
            if "role" in message:
                role, content = _PLAIN_ROLES[message["role"]], message["content"]
            else:
                role, content = _PLAIN_ROLES[message["from"]], message["value"]
        except (KeyError, TypeError):
            return None
        return {"role": role, "content": content} if type(content) is str else None

    def _message(self, given: Any, earlier: list[Message]) -> Message:
        if not isinstance(given, dict):
            raise RecordError("malformed message", f"is {type(given).__name__}, not an object")
        rest = self._usual_names(given)
        named = rest.pop("role" if "role" in rest else "from", None)
        folded = str(named).strip().casefold()
        role = _ROLES.get(self._rename.get(folded, folded))
        if role is None:
            raise RecordError(
                "unknown role",
                f"has the role {str(named)[:40]!r}; expected system, user, assistant or tool "
                "(--rename YOURS=OURS maps a name)",
            )
        content = rest.pop("content" if "content" in rest else "value", None)
        calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
        if role == "function_call":
            role, calls, content = "assistant", content, None
        reasoning = next(filter(None, [rest.pop(key, None) for key in _REASONING_KEYS]), None)
        if content is None and not calls and not reasoning:
            raise RecordError("malformed message", "has no content")
        message = {"role": role, "content": _content(content), **rest}
        if reasoning:
            message["reasoning_content"] = _content(reasoning)
        if calls and (calls := _tool_calls(calls, len(earlier))):
            message["tool_calls"] = calls
        if role == "tool":
            _link_to_call(message, earlier)
        return message


def _text(fields: dict[str, Any], name: str, *, required: bool = True) -> str:
    value = fields.get(name, "")
    if type(value) in (int, float):
        value = str(value) if value == value else ""  # pandas writes an empty cell as NaN
    if not isinstance(value, str):
        raise RecordError("text is not a string", f"{name!r} holds {type(value).__name__}")
    if required and not value.strip():
        raise RecordError(f"empty {name}")
    return value


def _json_list(value: Any, name: str) -> list[Any]:
    """CSV cells, and some datasets' tools, hold their lists as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise RecordError(f"malformed {name}", "it is text, and not JSON") from None
    if value is None or value != value:
        return []
    if not isinstance(value, list):
        raise RecordError(f"malformed {name}", f"expected a list, not {type(value).__name__}")
    return value


def _content(value: Any) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    if type(value) in (int, float) and value == value:
        return str(value)
    if not isinstance(value, list):
        raise RecordError("malformed message", f"holds {type(value).__name__}, not text")
    texts = []
    for part in value:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise RecordError("content that is not text", f"has a part of type {str(kind)[:40]!r}")
        texts.append(text)
    return "".join(texts)


def _tool_calls(given: Any, position: int) -> list[dict[str, Any]]:
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise RecordError("malformed tool call", f"is not JSON: {error}") from None
    calls = []
    for number, call in enumerate(given if isinstance(given, list) else [given]):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError("malformed tool call", "calls a function without a name")
        arguments = function.get("arguments", function.get("parameters")) or {}
        calls.append(
            {
                # Nine letters and digits, which the strictest templates insist on.
                "id": call.get("id") or f"c{position:05d}{number:03d}",
                "type": "function",
                "function": {"name": function["name"], "arguments": arguments},
            }
        )
    return calls


def _link_to_call(result: Message, earlier: list[Message]) -> None:
    """Templates look a result's function up by name or by id, so give it both."""
    answered = 0
    while answered < len(earlier) and earlier[-1 - answered]["role"] == "tool":
        answered += 1
    calls = earlier[-1 - answered].get("tool_calls", []) if answered < len(earlier) else []
    by_id = [call for call in calls if call["id"] == result.get("tool_call_id")]
    for call in (by_id or calls[answered:])[:1]:
        result.setdefault("tool_call_id", call["id"])
        result.setdefault("name", call["function"]["name"])


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    if "tools" not in fields and "functions" not in fields:
        return None
    tools = _json_list(fields.get("tools") or fields.get("functions"), "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise RecordError("malformed tools", "expected a list of objects")
    if "messages" not in fields or "tools" not in fields:
        # ShareGPT and OpenAI's older format list bare functions.
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return tools or None
