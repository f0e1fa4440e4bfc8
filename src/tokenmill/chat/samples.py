"""Turn an example into a sample: the text to encode, and the spans of it to train on.

A completion's two texts are simply joined. A chat is rendered by the chat template, and its spans
come from the quickest of three methods that applies (see `tokenmill.chat.mask`). In both cases, a
control token that the user's own text spells is escaped, so that it is encoded as text.
"""

import json
import re
from copy import copy
from functools import lru_cache, partial
from typing import Any, Literal, get_args

import msgspec

from tokenmill.chat.arguments import with_parsed_arguments
from tokenmill.chat.counters import ChatCounters
from tokenmill.chat.examples import STANDARD_ROLES, Chat, Completion, Example
from tokenmill.chat.extra_keys import account_for_extra_keys
from tokenmill.chat.mask.cut_reasoning import (
    cuts_reasoning,
    restore_think_end,
    with_hidden_think_end,
)
from tokenmill.chat.mask.layouts import LayoutCache
from tokenmill.chat.mask.markers import THINK_END
from tokenmill.chat.mask.spans import SpanFinder
from tokenmill.chat.mask.template import PREFIX_VARIABLE, ChatTemplate, tokenizer_variables
from tokenmill.chat.mask.tokens import Sample
from tokenmill.chat.mask.turns import TurnCache
from tokenmill.chat.read.assembly import listing_counters
from tokenmill.chat.read.field_names import VARIABLES_FIELD
from tokenmill.chat.read.fields import FieldUsage
from tokenmill.chat.read.records import ShapeOptions
from tokenmill.chat.reasons import (
    TEMPLATE_ACTS_ON_TEXT,
    TEMPLATE_RAISED,
    UNMASKABLE,
    unknown_role_error,
)
from tokenmill.chat.text_parts import PartJoiner
from tokenmill.core.errors import RecordError, TokenmillError, require_choice
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.control_tokens import ControlTokenGuard, marker_tokens

TrainOn = Literal["assistant", "last", "all"]

_RESULT_START = "<tool_response>"
_RESULT_END = "</tool_response>"
# Each set of variables that records bring needs its own template objects and caches.
_CACHED_VARIABLE_SETS = 256


class SampleOptions(ShapeOptions, frozen=True, kw_only=True):
    """The options that decide how an example becomes text, and which of the text is trained.

    Attributes:
        template: Jinja sources by name: "default", and perhaps "tool_use" for chats with tools.
            It is empty if there is no chat template.
        template_var: Variables for the template.
        train_on: Whether to train every assistant turn, only the last one, or all tokens.
        per_turn: Whether each assistant turn becomes a sample of its own.
        parse_special: Whether text that spells a special token becomes that token.
        eos: The token that ends a completion, which templates see as `eos_token`. None means the
            tokenizer's own.
    """

    template: dict[str, str] = msgspec.field(default_factory=dict)
    template_var: dict[str, Any] = msgspec.field(default_factory=dict)
    train_on: TrainOn = "assistant"
    per_turn: bool = False
    parse_special: bool = False
    eos: str | None = None

    def __post_init__(self) -> None:
        """Raise TokenmillError if `train_on` is invalid, or conflicts with `per_turn`.

        It must be "assistant", "last" or "all", and with `per_turn` only the first is allowed.
        """
        super().__post_init__()
        require_choice("--train-on", self.train_on, get_args(TrainOn))
        if self.per_turn and self.train_on != "assistant":
            raise TokenmillError(
                f"--per-turn trains each assistant turn once; leave out --train-on {self.train_on}."
            )


class SampleMaker:
    """Turns examples into samples, for one tokenizer and one set of options.

    Attributes:
        eos_id: The id that ends a completion, or None if there is no EOS token.
    """

    def __init__(
        self, tokenizer: Tokenizer, options: SampleOptions, *, use_fast_paths: bool = True
    ) -> None:
        """Compile the chat templates. Raises TokenmillError if one, or a variable, is invalid.

        The fast paths give the same samples as the general method, but first have to study the
        template. To make only a few samples, it is quicker to turn `use_fast_paths` off.
        """
        self._tokenizer = tokenizer
        self._options = options
        self._eos = options.eos or tokenizer.role_token("eos")
        self.eos_id = None if self._eos is None else tokenizer.token_to_id(self._eos)

        self._variables = tokenizer_variables(tokenizer)
        if options.eos is not None:
            self._variables["eos_token"] = options.eos
        self._variables |= options.template_var
        self._marker_tokens = marker_tokens(tokenizer)
        self._finders = self._make_finders({})
        self._cached_maker_for = lru_cache(_CACHED_VARIABLE_SETS)(self._make_maker_for)

        sources = "".join(options.template.values())
        self._words_in_templates = set(re.findall(r"\w+", sources))
        self._template_tags_results = _RESULT_START in sources

        # Turn markers are guarded even with --parse-special, or a message could forge a turn.
        special_tokens = set() if options.parse_special else set(tokenizer.special_tokens)
        turn_markers = {
            token for finder in self._finders.values() for token in finder.probe.turn_markers()
        }
        self._completion_guard = ControlTokenGuard(tokenizer, special_tokens)
        self._chat_guard = ControlTokenGuard(tokenizer, special_tokens | turn_markers)

        fast_paths_apply = options.train_on != "all" and tokenizer.engine == "auto"
        self._uses_fast_paths = use_fast_paths and fast_paths_apply
        self._layouts = self._make_layout_cache(self._finders)
        make_turn_cache = partial(TurnCache, guard=self._chat_guard)
        self._turn_cache_for = lru_cache(_CACHED_VARIABLE_SETS)(make_turn_cache)
        self._cuts_reasoning = lru_cache(_CACHED_VARIABLE_SETS)(cuts_reasoning)
        self._joiner_for = lru_cache(_CACHED_VARIABLE_SETS)(PartJoiner)

    def sample(self, example: Example, turn: int | None = None) -> Sample:
        """Return the text of an example, and the spans of it to train on.

        The result has `text`, and `bounds`: character offsets that alternate starts and ends. A
        control token that the example spells may be a placeholder in `text`. A completion's BOS and
        EOS are not in `text`, since they are added later as ids.

        If `turn` is the index of an assistant message, the chat ends there and only that message is
        trained. If it is None, `--train-on` decides. A completion ignores `turn`. Raises
        RecordError if the example cannot be rendered or masked, and TokenmillError if it needs a
        chat template or an EOS token and there is none.
        """
        if isinstance(example, Completion):
            return self._completion_sample(example)
        maker = self
        if example.variables:
            maker = self._cached_maker_for(json.dumps(example.variables, default=str))
        if example.has_joined_parts:
            example = self._joiner_for(maker._finder_for(example).template).rejoin(example)
        try:
            if turn is not None:
                sample = maker._turn_sample(example, turn)
            elif self._options.train_on == "last":
                sample = maker._chat_sample(
                    Chat(example.messages, example.turns[-1:], example.tools)
                )
            else:
                sample = maker._chat_sample(example)
        except RecordError as error:
            raise maker._blame_unknown_role(example, error) from None
        if example.origin and example.origin.listing:
            _add_counters(sample, listing_counters(example.origin))
        return sample

    def account_for_extra_keys(self, examples: list[Example], usage: FieldUsage) -> None:
        """Enter a record's non-standard message keys and variables in `usage`, as used or unread.

        They are those in `usage.passed_to_template`, and count as used if the chat template reads
        them. Those that it never names are removed from `examples` in place. So hash the examples
        first, since a hash must not depend on the template. Raises RecordError for a message that
        has no text, and no key that the template shows.
        """
        chats = [example for example in examples if isinstance(example, Chat)]
        if chats:
            template = self._finder_for(chats[0]).template
            account_for_extra_keys(chats, usage, template, self._words_in_templates)

    def _make_finders(self, record_variables: dict[str, Any]) -> dict[str, SpanFinder]:
        """Compile each chat template, and return its finder of trained spans by its name.

        `record_variables` are one record's template variables, which override `--template-var`.
        Raises TokenmillError if a template or a variable is invalid.
        """
        variables = self._variables | record_variables
        return {
            name: SpanFinder(ChatTemplate(source, variables), self._marker_tokens)
            for name, source in self._options.template.items()
        }

    def _make_layout_cache(self, finders: dict[str, SpanFinder]) -> LayoutCache | None:
        """Return the fast path for plain chats, or None if it is off or there is no template."""
        if "default" in finders and self._uses_fast_paths:
            return LayoutCache(finders["default"], self._chat_guard)
        return None

    def _make_maker_for(self, variables_json: str) -> "SampleMaker":
        """Return a copy of this maker whose templates also see a record's own variables.

        They come as a JSON object, so that they can be a cache's key. Raises RecordError if one is
        invalid or spells a control token.
        """
        variables = json.loads(variables_json)
        reason = f"malformed {VARIABLES_FIELD}"
        if self._chat_guard.escape(variables) != variables:
            raise RecordError(reason, "a value spells a control token")
        maker = copy(self)
        try:
            maker._finders = self._make_finders(variables)
        except TokenmillError as error:
            raise RecordError(reason, str(error).replace("--template-var", "it")) from None
        maker._layouts = self._make_layout_cache(maker._finders)
        return maker

    def _completion_sample(self, example: Completion) -> Sample:
        """Join a prompt and its completion into a sample, without a chat template.

        Only the completion is trained, unless `--train-on` is `all`. The BOS and the EOS are added
        later, as ids, so any in the text that would double them are removed. Raises RecordError if
        a control token is spelled across the two texts, and TokenmillError if there is no EOS
        token.
        """
        if self.eos_id is None:
            raise TokenmillError(
                f"{self._tokenizer.name} has no EOS token to end a completion. Name one with --eos."
            )
        guard = self._completion_guard
        prompt = example.prompt
        completion = example.completion
        # The BOS and the EOS are always added, so remove any in the text that would double them.
        if self._options.parse_special:
            bos = self._variables[PREFIX_VARIABLE]
            if prompt:
                prompt = prompt.removeprefix(bos)
            else:
                completion = completion.removeprefix(bos)
        if self._eos and not guard.search(self._eos):
            while completion.rstrip().endswith(self._eos):
                completion = completion.rstrip().removesuffix(self._eos)

        text = prompt + completion
        needs_escaping = bool(guard.search(text))
        if needs_escaping:
            prompt = guard.escape(prompt)
            text = guard.escape(text)
            if not text.startswith(prompt):
                raise RecordError("a control token is spelled across prompt and completion")
        start = 0 if self._options.train_on == "all" else len(prompt)
        counters = listing_counters(example) if example.listing else None
        bounds = [start, len(text)]
        return Sample(text, bounds, counters, guard, escaped=needs_escaping, is_completion=True)

    def _finder_for(self, chat: Chat) -> SpanFinder:
        """Return the span finder of the template that renders `chat`.

        That is "tool_use" for a chat with tools, if there is such a template, and else "default".
        Raises TokenmillError if there is none.
        """
        name = "tool_use" if chat.tools and "tool_use" in self._finders else "default"
        if name not in self._finders:
            raise TokenmillError(
                f"{self._tokenizer.name} has no chat template, as is usual for a base model. "
                "Pass --template FILE with a Jinja template, or --template alpaca for a plain "
                "one, or give prompt and completion fields, which need none."
            )
        return self._finders[name]

    def _blame_unknown_role(self, chat: Chat, error: RecordError) -> RecordError:
        """Return an "unknown role" error if a role in `chat` may have caused `error`.

        That is so if `error` says that the template raised or that no mask was found, and a message
        has a non-standard role that the template's source does not have in quotes. Otherwise
        `error` itself is returned.
        """
        if error.reason in (TEMPLATE_RAISED, UNMASKABLE):
            template = self._finder_for(chat).template
            for index, message in enumerate(chat.messages):
                role = message["role"]
                if role not in STANDARD_ROLES and not template.names_role(role):
                    return unknown_role_error(role, index)
        return error

    def _turn_sample(self, chat: Chat, turn: int) -> Sample:
        """Return the sample that ends with message `turn` of `chat`, and trains only that.

        If the template would cut that turn's reasoning at `</think>`, the reasoning is kept all the
        same, unless `</think>` is a control token that must be escaped. Raises RecordError if the
        chat cannot be rendered or masked.
        """
        messages = chat.messages[: turn + 1]
        template = self._finder_for(chat).template
        # A `</think>` that is a control token must stay text, so it cannot be put back.
        if not self._cuts_reasoning(template) or self._chat_guard.search(THINK_END):
            return self._chat_sample(Chat(messages, [turn], chat.tools))
        messages[turn] = with_hidden_think_end(messages[turn])
        sample = self._chat_sample(Chat(messages, [turn], chat.tools))
        sample.text = restore_think_end(sample.text)
        return sample

    def _chat_sample(self, chat: Chat) -> Sample:
        """Render `chat`, and return its text with the character spans of the turns to train.

        Tool arguments are parsed first, and `<tool_response>` tags that the template would double
        are removed. `chat` is not changed. Raises RecordError if it cannot be rendered or masked.
        """
        if self._layouts and not chat.tools:
            sample = self._layouts.sample(chat)
            if sample is not None:
                return sample

        if self._template_tags_results:
            chat = _without_result_tags(chat)
        finder = self._finder_for(chat)
        if not any("tool_calls" in message for message in chat.messages):
            return self._rendered_sample(chat, finder)
        keep_text = finder.template.takes_only_text_arguments
        chat, invalid_count = with_parsed_arguments(chat, keep_text=keep_text)
        sample = self._rendered_sample(chat, finder)
        if invalid_count:
            _add_counters(sample, ChatCounters(calls_with_invalid_arguments=invalid_count))
        return sample

    def _rendered_sample(self, chat: Chat, finder: SpanFinder) -> Sample:
        """Render `chat` with the template of `finder`, and find its spans in that text.

        A control token that the chat's own text spells is replaced by a placeholder in the sample's
        text, so that it is encoded as plain text. Raises RecordError if it cannot be rendered or
        masked.
        """
        text = finder.template.render(chat.messages, chat.tools)
        escaped_chat = self._escape_control_tokens(chat, finder.template)
        if escaped_chat is not None:
            return self._escaped_chat_sample(escaped_chat, finder, text)

        spans = self._turn_cache_for(finder).find(chat, text) if self._uses_fast_paths else None
        if spans is None:
            spans = finder.find(chat, text, train_all=self._options.train_on == "all")
        return Sample(text, spans.bounds, spans.counters, self._chat_guard)

    def _escaped_chat_sample(self, chat: Chat, finder: SpanFinder, unescaped_text: str) -> Sample:
        """Return the sample of a chat in which placeholders have replaced spelled control tokens.

        `chat` is the result of `_escape_control_tokens`, and `unescaped_text` is the rendering of
        the original chat. Raises RecordError if the two renderings differ in anything but the
        placeholders, or if the chat cannot be masked.
        """
        text = finder.template.render(chat.messages, chat.tools)
        if self._chat_guard.restore(text) != unescaped_text:
            raise RecordError(
                TEMPLATE_ACTS_ON_TEXT, "put reasoning in reasoning_content, or pass --parse-special"
            )
        spans = finder.find(chat, text, train_all=self._options.train_on == "all")
        return Sample(text, spans.bounds, spans.counters, self._chat_guard, escaped=True)

    def _escape_control_tokens(self, chat: Chat, template: ChatTemplate) -> Chat | None:
        """Return a copy of `chat` with a placeholder for each control token that its text spells.

        The placeholders are later encoded as plain text, so a message cannot forge a token such as
        `<|im_end|>`. Returns None if neither the messages nor the tools spell one.

        The arguments of tool calls are first converted to the form that `template` takes, and the
        copy has them in that form. Raises RecordError if they must be parsed and are not JSON.
        """
        # Arguments are parsed first, since JSON text can spell a token with \u escapes.
        messages = template.with_arguments_converted(chat.messages)
        original = [messages, chat.tools]
        if not self._chat_guard.may_be_in(original):
            return None
        escaped = self._chat_guard.escape(original)
        if escaped == original:
            return None
        escaped_messages, escaped_tools = escaped
        return Chat(escaped_messages, chat.turns, escaped_tools)


def _add_counters(sample: Sample, added: ChatCounters) -> None:
    """Add to the counters of `sample`, without changing the object that a cache may share."""
    sample.counters = ChatCounters.total(filter(None, (sample.counters, added)))


def _without_result_tags(chat: Chat) -> Chat:
    """Return `chat` without `<tool_response>` tags around its tool results; itself if it has none.

    Hermes' data has those tags, and a template that writes them would add a second pair.
    """
    messages = chat.messages
    for index, message in enumerate(chat.messages):
        if message["role"] != "tool":
            continue
        text = message["content"].strip()
        if text.startswith(_RESULT_START) and text.endswith(_RESULT_END):
            if messages is chat.messages:
                messages = list(messages)
            inside_tags = text[len(_RESULT_START) : -len(_RESULT_END)]
            messages[index] = {**message, "content": inside_tags.strip()}
    if messages is chat.messages:
        return chat
    return Chat(messages, chat.turns, chat.tools)
