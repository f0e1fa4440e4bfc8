"""Render a chat template, and adapt messages to the form that the template expects."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from jinja2 import nodes

from tokenmill.chat.examples import NO_CONTENT_KEY, Message, Tools
from tokenmill.chat.mask.watcher import TemplateWatcher
from tokenmill.chat.reasons import TEMPLATE_RAISED
from tokenmill.core.errors import RecordError, TokenmillError
from tokenmill.core.jinja_sandbox import ChatSandbox
from tokenmill.tokenizer import Tokenizer

# The date that a template sees. Today's would make the output differ from day to day.
DEFAULT_DATE = "2025-01-01"
# tokenmill's own template variable: the text that the tokenizer puts first, such as its BOS.
PREFIX_VARIABLE = "tokenizer_prefix"

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_LONGEST_ERROR_SHOWN = 300

# Templates with one date share a sandbox, which compiles each source only once.
_sandbox_for_date = lru_cache(4)(ChatSandbox)


class _CallStyle(NamedTuple):
    """The form in which a template is given tool calls.

    Templates disagree about it, and some render the wrong form without raising an error.

    Attributes:
        keep_empty_content: Whether a message with calls keeps its "content" key when it is empty.
        arguments: Whether arguments are converted to an "object", converted to JSON "text", or
            left "as given".
    """

    keep_empty_content: bool = False
    arguments: Literal["object", "text", "as given"] = "as given"


# Any style suits a message without calls. Finding the template's own takes several renderings.
_STYLE_WITHOUT_CALLS = _CallStyle()


class ChatTemplate:
    """A Jinja chat template, which renders like transformers' `apply_chat_template`.

    The one difference is that the template sees a fixed date.
    """

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        """Compile the Jinja `source`, to be rendered with `variables` such as `eos_token`.

        The template sees a fixed date: the variable `date` in ISO format, or else 2025-01-01.
        Raises TokenmillError if the source or the date is invalid, or if a variable is named
        `messages`, `tools` or `add_generation_prompt`.
        """
        for name in _RESERVED_VARIABLES:
            if name in variables:
                raise TokenmillError(f"--template-var cannot set {name}; tokenmill sets it.")
        date = variables.get("date", DEFAULT_DATE)
        try:
            self._now = datetime.fromisoformat(str(date))
        except ValueError:
            raise TokenmillError(
                f"--template-var date={date} is not a date such as {DEFAULT_DATE}."
            ) from None
        self._source = source
        self._variables = {"documents": None, **variables}
        self._run_jinja = _sandbox_for_date(self._now).renderer(source, self._variables)
        self._knows_developer_role = "developer" in source

        # Some multimodal templates show content only if it is a list of typed parts.
        self._needs_typed_parts = False
        if not self._shows_content():
            self._needs_typed_parts = True
            if not self._shows_content():
                self._needs_typed_parts = False

    def render(
        self, messages: list[Message], tools: Tools = None, *, add_generation_prompt: bool = False
    ) -> str:
        """Return a conversation's text, or raise a RecordError if the template raises anything.

        The template gets the messages in the form that it expects: a `developer` role may become
        `system`, and tool arguments may be converted to or from JSON text. Arguments that must be
        parsed and are not JSON also raise a RecordError. `messages` is not changed.
        """
        return self._render_adapted(self.adapt(messages), tools, add_generation_prompt)

    def searched_strings(self, messages: list[Message]) -> set[str] | None:
        """Return the strings that the template searches messages for, such as `</think>`.

        The content of message i must be the dummy word `PLACEHOLDER.format(i)`. Every call returns
        the same set, which grows, so it includes what earlier calls found. The result is None if
        the template fails, or does more with a content than copy, trim and search it.
        """
        try:
            watcher, render = self._watched_renderer
            render(messages=self.adapt(messages), tools=None, add_generation_prompt=False)
            render(messages=self.adapt(messages[:-1]), tools=None, add_generation_prompt=True)
        except Exception:  # a template is a program, and can raise anything
            return None
        return watcher.searched_strings

    def variable_names(self) -> list[str]:
        """Return the names of all variables that the template reads, its own included, sorted."""
        tree = _sandbox_for_date(self._now).parse(self._source)
        return sorted({node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"})

    def names_role(self, role: str) -> bool:
        """Return True if the template's source has `role` in quotes, and so seems to know it."""
        return f"'{role}'" in self._source or f'"{role}"' in self._source

    @property
    def knows_reasoning_key(self) -> bool:
        """Whether the template's source has the message key `reasoning_content`."""
        return "reasoning_content" in self._source

    @property
    def takes_only_text_arguments(self) -> bool:
        """Whether the template needs the arguments of a tool call as JSON text."""
        return self._call_style.arguments == "text"

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Return `messages` with the roles, keys and content that the template expects.

        `developer` may become `system`, `reasoning_content` is repeated as `thinking` and
        `reasoning`, content may become a list of typed parts, and tool arguments may be converted
        to or from JSON text. An empty `content` may be removed. Raises RecordError if arguments to
        be parsed are not JSON.

        The result is a new list. A message is copied if it needs a change, and is otherwise shared.
        """
        adapted = []
        for message in messages:
            if "tool_calls" in message:
                adapted.append(self._adapt_message(message, self._call_style))
            elif len(message) > 2 or message["role"] == "developer" or self._needs_typed_parts:
                adapted.append(self._adapt_message(message, _STYLE_WITHOUT_CALLS))
            else:
                adapted.append(message)
        return adapted

    def with_arguments_converted(self, messages: list[Message]) -> list[Message]:
        """Return `messages` with their calls' arguments in the template's form: objects or text.

        If the template renders both forms alike, the arguments stay as given. The originals are not
        changed. Raises RecordError if arguments to be parsed are not JSON.
        """
        converted = list(messages)
        for index, message in enumerate(messages):
            if "tool_calls" in message and self._call_style.arguments != "as given":
                style = self._call_style
                calls = [_convert_arguments(call, style) for call in message["tool_calls"]]
                converted[index] = {**message, "tool_calls": calls}
        return converted

    @cached_property
    def _watched_renderer(self) -> tuple[TemplateWatcher, Callable[..., str]]:
        """A watcher, and a function that renders this template under it."""
        watcher = TemplateWatcher(self._now)
        return watcher, watcher.renderer(self._source, self._variables)

    def _render_adapted(
        self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False
    ) -> str:
        """Run the Jinja template on `messages` exactly as they are, and return the text.

        Any exception becomes a RecordError.
        """
        try:
            return self._run_jinja(
                messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RecordError(TEMPLATE_RAISED, str(error)[:_LONGEST_ERROR_SHOWN]) from None

    def _adapt_message(self, message: Message, style: _CallStyle) -> Message:
        """Return a copy of `message` with the role, keys and content that the template expects.

        `developer` may become `system`, reasoning is repeated as `thinking` and `reasoning`, and
        content may become a list of typed parts. `style` says whether the arguments of tool calls
        become objects or JSON text, and whether an empty `content` stays beside them. Raises
        RecordError if arguments to be parsed are not JSON.
        """
        adapted = dict(message)
        if message["role"] == "developer" and not self._knows_developer_role:
            adapted["role"] = "system"
        if "reasoning_content" in message:
            # Templates know it by three names.
            adapted["thinking"] = message["reasoning_content"]
            adapted["reasoning"] = message["reasoning_content"]
        if self._needs_typed_parts and isinstance(message["content"], str):
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        is_absent = adapted.pop(NO_CONTENT_KEY, False) and not message["content"]
        if "tool_calls" in message:
            calls = message["tool_calls"]
            adapted["tool_calls"] = [_convert_arguments(call, style) for call in calls]
            if not message["content"] and not style.keep_empty_content:
                del adapted["content"]
        elif is_absent:
            del adapted["content"]  # as transformers does with None
        return adapted

    def _shows_content(self) -> bool:
        """Return True if a made-up question and answer both appear in the template's rendering.

        A template that raises an error gives False.
        """
        messages = [
            {"role": "user", "content": "Probe question"},
            {"role": "assistant", "content": "Probe answer"},
        ]
        try:
            text = self.render(messages)
        except RecordError:
            return False
        return all(message["content"] in text for message in messages)

    @cached_property
    def _call_style(self) -> _CallStyle:
        """The form in which to give this template tool calls, found by rendering a made-up call.

        It says whether arguments are objects, JSON text or left as given (if both render alike),
        and whether an empty `content` is kept. If no form works, it is objects with the content
        kept.
        """
        choices = (True,) if self._needs_content_to_end_calls() else (False, True)
        for keep_empty_content in choices:
            with_object = self._render_probe_call(_CallStyle(keep_empty_content, "object"))
            with_text = self._render_probe_call(_CallStyle(keep_empty_content, "text"))
            if with_object is not None:
                if with_object == with_text:
                    return _CallStyle(keep_empty_content, "as given")
                return _CallStyle(keep_empty_content, "object")
            if with_text is not None:
                return _CallStyle(keep_empty_content, "text")
        return _CallStyle(keep_empty_content=True, arguments="object")

    def _needs_content_to_end_calls(self) -> bool:
        """Return True if the template ends a turn of tool calls only if it has a "content" key."""
        with_key = self._render_probe_call(_CallStyle(True, "object"))
        without_key = self._render_probe_call(_CallStyle(False, "object"))
        if with_key is None or without_key is None:
            return False
        return with_key != without_key and with_key.startswith(without_key)

    def _render_probe_call(self, style: _CallStyle) -> str | None:
        """Render a made-up question and tool call, to test whether the template takes `style`.

        `style` says whether the call's arguments are an object or JSON text, and whether its empty
        `content` is kept. The result is the text, or None if the template fails, leaves the
        arguments out, or quotes their JSON twice.
        """
        function = {"name": "probe_function", "arguments": {"probe_key": "probe value"}}
        call = {"id": "c00000000", "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "user", "content": "Probe question"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        adapted = [self._adapt_message(message, style) for message in messages]
        try:
            text = self._render_adapted(adapted, tools=None)
        except RecordError:
            return None
        is_quoted_twice = '\\"probe' in text
        if is_quoted_twice or "probe value" not in text:
            return None
        return text


def _convert_arguments(call: dict[str, Any], style: _CallStyle) -> dict[str, Any]:
    """Return an OpenAI-style tool call with its arguments as `style.arguments` says.

    `text` serializes them as JSON, `object` parses them if they are a string, and `as given` leaves
    them alone. The result is a copy if they change, and otherwise `call` itself. Raises RecordError
    if they must be parsed and are not JSON.
    """
    arguments = call["function"]["arguments"]
    if style.arguments == "text" and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    elif style.arguments == "object" and isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RecordError("malformed tool call", f"arguments are not JSON: {error}") from None
    else:
        return call
    return {**call, "function": {**call["function"], "arguments": arguments}}


def tokenizer_variables(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the variables that a chat template gets from a tokenizer, as texts by name.

    They are its named special tokens, such as `eos_token`, as transformers passes them, and
    `tokenizer_prefix`: the text that it puts before any input, such as its BOS, or "".
    """
    config = tokenizer.config
    extra_tokens = config.get("extra_special_tokens")
    if isinstance(extra_tokens, dict):
        config = {**config, **extra_tokens}
    roles = {"bos", "eos", "pad", "unk"}
    roles.update(key.removesuffix("_token") for key in config if key.endswith("_token"))
    variables = {}
    for role in roles:
        token = tokenizer.role_token(role) or config.get(f"{role}_token")
        if isinstance(token, str):
            variables[f"{role}_token"] = token
    variables[PREFIX_VARIABLE] = tokenizer.decode(tokenizer.prefix_ids)
    return variables
