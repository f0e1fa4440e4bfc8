"""Convert a list of messages, in any trainer's or provider's form, to the form of transformers.

The two lists need not match one to one. A user message may hold several tool results, and an
assistant's text and its tool calls may come as separate messages.
"""

from typing import Any

from tokenmill.chat.examples import NO_CONTENT_KEY, STANDARD_KEYS, Message
from tokenmill.chat.read.field_names import ANSWER_FIELDS, QUESTION_FIELDS
from tokenmill.chat.read.fields import MESSAGE_PREFIX, FieldUsage, RemainingFields
from tokenmill.chat.read.messages import (
    ASSISTANT_ROLES,
    CALL_ROLE,
    ConstructedMessage,
    take_content,
    take_loss_flags,
    take_role,
)
from tokenmill.chat.read.parts import refuse_media
from tokenmill.chat.read.plain import plain_answer_with_reasoning, plain_message
from tokenmill.chat.read.tools import add_calls, link_result_to_call
from tokenmill.core.errors import RecordError

_REASONING_KEY = f"{MESSAGE_PREFIX}reasoning_content"
# Reported like an unread key, so that the user is warned.
_CONFLICTING_FLAGS = f"{MESSAGE_PREFIX}(loss flags that differ in one turn)"
# The keys of an item that holds a question and its answer, instead of one message.
_QUESTION_KEYS = ("human", "user", *QUESTION_FIELDS)
_ANSWER_KEYS = ("assistant", "gpt", "bot", *ANSWER_FIELDS)
# The keys of a message that has only a text and its speaker's name.
_KEYS_OF_NAMED_TEXT = frozenset(("role", "content", "name"))


class ConversationBuilder:
    """Collects the messages of one conversation, and converts each to the standard form.

    Attributes:
        messages: The converted messages so far.
        untrained: The indices of the assistant messages whose loss flags make them only context.
    """

    __slots__ = ("_usage", "messages", "untrained")

    def __init__(self, usage: FieldUsage) -> None:
        self._usage = usage
        self.messages: list[Message] = []
        self.untrained: set[int] = set()

    def extend(self, given_messages: list[Any]) -> None:
        """Convert messages from any supported form to the standard one, and append them.

        `given_messages` has dicts as the input has them, such as `{"from": "gpt", "value": "Hi"}`.
        One of them may become several messages, as a question with its answer does. One that has
        the role of a tool call may join the assistant message before it.

        An assistant message whose loss flags turn training off has its index added to `untrained`.
        Used and unread keys are entered in the `FieldUsage` that the builder was made with. Raises
        RecordError for a bad message, and names it by its index in `given_messages`.
        """
        usage = self._usage
        for index, given in enumerate(given_messages):
            if not usage.renames:
                if message := plain_message(given):
                    self.messages.append(message)
                    continue
                if not usage.ignored and (message := plain_answer_with_reasoning(given)):
                    self.messages.append(message)
                    usage.used.add(_REASONING_KEY)
                    continue
            try:
                if not isinstance(given, dict):
                    detail = f"is {type(given).__name__}, not an object"
                    raise RecordError("malformed message", detail)
                if isinstance(given, ConstructedMessage):
                    self._add_constructed(given)
                    continue
                fields = RemainingFields(given, usage, MESSAGE_PREFIX)
                if _is_exchange(fields):
                    self._add_exchange(fields)
                else:
                    self._add(fields)
            except RecordError as error:
                raise RecordError(error.reason, f"message {index} {error.detail}") from None

    def trained_turns(self, first: int = 0) -> list[int]:
        """Return the indices of the assistant messages to train on, from index `first` onwards.

        Those whose loss flags turn training off are left out. Raises RecordError if one of the
        others has a blank text, and no tool calls, reasoning or other key besides `name`.
        """
        turns = []
        for index, message in enumerate(self.messages):
            if message["role"] != "assistant" or index < first or index in self.untrained:
                continue
            # Besides calls and reasoning, the template may show a key that only it knows.
            has_other_keys = len(message) > 2 and message.keys() != _KEYS_OF_NAMED_TEXT
            if not has_other_keys and not message["content"].strip():
                raise RecordError("empty answer", f"message {index}")
            turns.append(index)
        return turns

    def _add_exchange(self, fields: RemainingFields) -> None:
        """Append the messages of a question and its answer, and of any `system` key before them.

        ms-swift writes `{"human": ..., "assistant": ...}`, and XTuner `{"input": ..., "output":
        ...}`. Other keys belong to the answer. Raises RecordError if the question is empty.
        """
        if system := fields.take("system"):
            self._add_constructed(ConstructedMessage(role="system", content=system))
        question = fields.take(fields.first_present(_QUESTION_KEYS) or "")
        if question == "":
            raise RecordError("empty question", "has an answer alone")
        self._add_constructed(ConstructedMessage(role="user", content=question))
        answer = fields.take(fields.first_present(_ANSWER_KEYS) or "")
        if "content" in fields:
            fields.skip("content")
        fields.update(role="assistant", content=answer)
        self._add(fields)

    def _add_constructed(self, message: ConstructedMessage) -> None:
        # Its keys are not the user's, so they are neither renamed nor reported.
        self._add(RemainingFields(message, FieldUsage({}, (), {}), MESSAGE_PREFIX))

    def _add(self, fields: RemainingFields) -> None:
        """Convert the `fields` of one input message, and append what it becomes to `messages`.

        Tool results inside it become messages of their own, before it. If it has nothing but such
        results, only they are appended. A message with a role such as "function_call" and no
        reasoning joins an assistant message just before it. Raises RecordError if the message is
        malformed or has media.
        """
        refuse_media(fields)
        role = take_role(fields)
        is_assistant = role in ASSISTANT_ROLES
        content = take_content(fields, role, self._usage)
        is_trained = take_loss_flags(fields, is_assistant)
        if content.is_absent and (role == CALL_ROLE or fields.keys() <= STANDARD_KEYS):
            raise RecordError("malformed message", "has no content")

        for result in content.results:
            link_result_to_call(result, self.messages)
            self.messages.append(result)
        has_own_content = content.text.strip() or content.calls or content.reasoning
        if content.results and not has_own_content:
            fields.skip_rest()
            return

        follows_assistant = bool(self.messages) and self.messages[-1]["role"] == "assistant"
        if role == CALL_ROLE and follows_assistant and not content.reasoning:
            # Text and calls that come as separate messages are one turn, with one end.
            self.messages[-1] |= fields.pass_rest_to_template()
            text_is_trained = len(self.messages) - 1 not in self.untrained
            if is_trained != text_is_trained:
                self._usage.mark_unread(_CONFLICTING_FLAGS, matters=True)
        else:
            message: Message = {
                "role": "assistant" if is_assistant else role,
                "content": content.text,
            }
            if role == "tool":
                for key in ("tool_call_id", "name"):
                    if key in fields:
                        message[key] = fields.take(key)
            if content.reasoning:
                message["reasoning_content"] = content.reasoning
            if content.is_absent:
                message[NO_CONTENT_KEY] = True
            message |= fields.pass_rest_to_template()
            if role == "tool":
                link_result_to_call(message, self.messages)
            self.messages.append(message)

        index = len(self.messages) - 1
        if content.calls:
            add_calls(self.messages[index], content.calls, index)
        if not is_trained:
            self.untrained.add(index)


def _is_exchange(fields: RemainingFields) -> bool:
    """Return True if an item of a conversation has a question and an answer, and no role."""
    if "role" in fields or "from" in fields:
        return False
    return bool(fields.first_present(_QUESTION_KEYS) and fields.first_present(_ANSWER_KEYS))
