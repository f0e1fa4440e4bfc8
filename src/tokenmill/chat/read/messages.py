"""Read one message's role, content and loss flags, in any trainer's or provider's form."""

import re
from typing import Any

from tokenmill.chat.read.fields import FieldUsage, RemainingFields
from tokenmill.chat.read.keyed_parts import with_typed_parts
from tokenmill.chat.read.parts import REASONING_KEYS, MessageContent, read_content
from tokenmill.chat.read.tools import read_calls
from tokenmill.chat.read.values import as_weight
from tokenmill.chat.reasons import unknown_role_error
from tokenmill.core.errors import RecordError

# The role of a message whose content is tool calls. It becomes, or joins, an assistant message.
CALL_ROLE = "tool_call"
ASSISTANT_ROLES = ("assistant", CALL_ROLE)
# Each name for a role that is understood, with the role that it means.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "chatbot", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), CALL_ROLE),
    **dict.fromkeys(("human", "prompter"), "user"),
}
_ROLE_KEYS = ("role", "from", "author")
_CONTENT_KEYS = ("content", "value", "parts", "refusal")
# Any other role is passed to the template if it is like this, and so cannot spell a control token.
_PLAIN_NAME = re.compile(r"[^\W\d][\w -]{0,39}")

# 0 or false in one of these keys means that the message is not trained.
_LOSS_FLAGS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask"),
    *("train", "training", "output_with_loss"),
)
# In this key, it is 1 or true that does.
_INVERSE_LOSS_FLAG = "masked"
_ALL_LOSS_FLAGS = frozenset((*_LOSS_FLAGS, _INVERSE_LOSS_FLAG))

# The standard keys of a message, which `--rename` can map other names to.
MESSAGE_KEYS = (
    *("role", "content", "tool_calls", "tool_call_id", "name"),
    *REASONING_KEYS,
    *_LOSS_FLAGS,
)

_LONGEST_KEY_SHOWN = 40
_MOST_KEYS_SHOWN = 10


class ConstructedMessage(dict[str, Any]):
    """A message that tokenmill made from a field, so `--rename` and `--ignore-field` spare it."""


def take_role(fields: RemainingFields) -> str:
    """Remove a message's role from its `fields`, and return its standard name.

    That is "system", "developer", "user", "assistant", "tool", or "tool_call" for a message whose
    content is calls. An unknown name is returned as it is, since the chat template may know it. A
    message with `parts` and no role is the user's, as in Gemini. Raises RecordError if the role is
    missing or is not a plain name.
    """
    key = fields.first_present(_ROLE_KEYS)
    if key is None:
        if "parts" in fields:  # Gemini's default
            return "user"
        keys = ", ".join(
            repr(name[:_LONGEST_KEY_SHOWN]) for name in list(fields)[:_MOST_KEYS_SHOWN]
        )
        raise RecordError(
            "malformed message",
            f"has no role among its keys {keys} (--rename YOURS=role maps a key)",
        )
    given = str(fields.pop(key))
    if role := ROLES.get(fields.usage.apply_rename(given.strip().casefold())):
        return role
    if not _PLAIN_NAME.fullmatch(given):
        raise unknown_role_error(given)
    return given


def take_content(fields: RemainingFields, role: str, usage: FieldUsage) -> MessageContent:
    """Remove a message's content, tool calls and reasoning from its `fields`, and return them.

    The result has `text`, `reasoning`, `calls`, `results` (tool results among its parts) and
    `is_absent`. `role` is a standard name from `take_role`. Unread keys of parts and calls are
    entered in `usage`. Raises RecordError if the message is malformed or is not text.
    """
    content_key = fields.first_present(_CONTENT_KEYS)
    value = fields.pop(content_key) if content_key else None
    # The content of a tool message is data, which may only look like parts.
    if role != CALL_ROLE and (role != "tool" or content_key == "parts"):
        value = with_typed_parts(value)
    if role != CALL_ROLE:
        content = read_content(value, usage, is_tool_result=role == "tool")
    elif value is None:
        content = MessageContent()
    else:
        content = MessageContent(calls=read_calls(value, usage))

    for key in ("tool_calls", "function_call"):
        if key not in fields:
            continue
        if content.calls:
            fields.skip(key)
        elif calls := fields.take(key):
            content.calls = read_calls(calls, usage)

    if role in ASSISTANT_ROLES:
        _take_reasoning(fields, content, usage)
    elif content.reasoning:
        raise RecordError("malformed message", "has reasoning, and is not the assistant's")

    content.is_absent = value is None and not content.calls and not content.reasoning
    return content


def _take_reasoning(fields: RemainingFields, content: MessageContent, usage: FieldUsage) -> None:
    """Remove a message's reasoning keys from `fields`, and set `content.reasoning` in place.

    The keys are `reasoning_content`, `thinking` and `reasoning`, and the first that has text wins,
    unless `content` has reasoning already. A later key is entered as unread, with a warning unless
    it is empty or says the same. A number or a boolean is a switch or a budget, and is entered as
    unread too.

    A key may hold typed parts, whose own unread keys are entered in `usage`. Raises RecordError if
    such a part is not text.
    """
    for key in REASONING_KEYS:
        if key not in fields:
            continue
        if isinstance(fields[key], (int, float)):  # a switch or a budget, and not the reasoning
            fields.skip(key)
        elif content.reasoning:
            fields.skip(key, matters=fields[key] not in ("", content.reasoning))
        else:
            content.reasoning = "".join(read_content(fields.take(key), usage).texts)


def take_loss_flags(fields: RemainingFields, is_assistant: bool) -> bool:
    """Remove a message's loss flags from its `fields`. Return False if they turn its loss off.

    0 or false turns it off in a key such as `weight`, `loss` or `train`, and 1 or true does in
    `masked`. With no flag the result is True, as it always is for a message that is not the
    assistant's. A flag that asks for what a mask cannot give, such as half a loss or a trained user
    message, is entered as unread.
    """
    if _ALL_LOSS_FLAGS.isdisjoint(fields):
        return True
    is_trained = True
    flags = [name for name in fields if name in _ALL_LOSS_FLAGS]
    for name in flags:
        weight = as_weight(fields[name])
        if name == _INVERSE_LOSS_FLAG and weight is not None:
            weight = 1 - weight
        if weight == 0:
            fields.take(name)
            is_trained = False
        elif weight == 1 and is_assistant:
            fields.take(name)
        else:
            fields.skip(name, matters=fields[name] != "")
    return is_trained or not is_assistant
