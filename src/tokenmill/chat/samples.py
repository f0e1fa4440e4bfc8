"""From a record to the texts to train on, each with its trained spans."""

from typing import Any, Literal, get_args

import msgspec

from tokenmill.chat.layouts import LayoutCache
from tokenmill.chat.masks import Sample
from tokenmill.chat.notes import TEMPLATE_ACTS_ON_TEXT
from tokenmill.chat.shapes import Chat, Completion
from tokenmill.chat.spans import SpanFinder
from tokenmill.chat.template import ChatTemplate
from tokenmill.core.errors import RecordError, TokenmillError, require_choice
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.guarded import Guard, marker_tokens

TrainOn = Literal["assistant", "last", "all"]


class SampleOptions(msgspec.Struct, frozen=True):
    """How an example becomes text.

    `template` has sources by name: "default", and perhaps "tool_use" for chats with tools.
    """

    template: dict[str, str] = {}
    template_var: dict[str, Any] = {}
    train_on: TrainOn = "assistant"
    per_turn: bool = False
    parse_special: bool = False
    eos: str | None = None

    def __post_init__(self) -> None:
        require_choice("--train-on", self.train_on, get_args(TrainOn))
        if self.per_turn and self.train_on != "assistant":
            raise TokenmillError(
                f"--per-turn trains each assistant turn once; leave out --train-on {self.train_on}."
            )


class SampleMaker:
    def __init__(self, tokenizer: Tokenizer, options: SampleOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        ending = {} if options.eos is None else {"eos_token": options.eos}
        variables = token_variables(tokenizer) | ending | options.template_var
        markers = marker_tokens(tokenizer)
        self._finders = {
            name: SpanFinder(ChatTemplate(source, variables), markers)
            for name, source in options.template.items()
        }
        eos = options.eos or tokenizer.role_token("eos")
        self.eos_id = None if eos is None else tokenizer.token_to_id(eos)
        special = set() if options.parse_special else set(tokenizer.special_tokens)
        framing = {token for finder in self._finders.values() for token in finder.turn_markers()}
        self._text_guard = Guard(tokenizer, special)
        self._chat_guard = Guard(tokenizer, special | framing)
        self._layouts = None
        if "default" in self._finders and options.train_on != "all" and tokenizer.engine == "auto":
            self._layouts = LayoutCache(self._finders["default"], self._chat_guard)

    def samples(self, example: Chat | Completion) -> list[Sample]:
        if isinstance(example, Completion):
            return [self._completion(example)]
        if self._options.per_turn:
            return [
                self._chat(Chat(example.messages[: turn + 1], [turn], example.tools))
                for turn in example.turns
            ]
        if self._options.train_on == "last":
            example = Chat(example.messages, example.turns[-1:], example.tools)
        return [self._chat(example)]

    def _completion(self, example: Completion) -> Sample:
        if self.eos_id is None:
            raise TokenmillError(
                f"{self._tokenizer.name} has no EOS token to end a completion. Name one with --eos."
            )
        guard, prompt = self._text_guard, example.prompt
        text = whole = prompt + example.completion
        if guard.search(whole):
            prompt, text = guard.escape(prompt), guard.escape(whole)
            if not text.startswith(prompt):
                raise RecordError("a control token is spelled across prompt and completion")
        start, escaped = 0 if self._options.train_on == "all" else len(prompt), text != whole
        return Sample(text, [start, len(text)], None, guard, escaped, True)

    def _chat(self, chat: Chat) -> Sample:
        if self._layouts and not chat.tools and (sample := self._layouts.sample(chat)):
            return sample
        name = "tool_use" if chat.tools and "tool_use" in self._finders else "default"
        if name not in self._finders:
            raise TokenmillError(
                f"{self._tokenizer.name} has no chat template, as is usual for a base model. "
                "Pass --template FILE with a Jinja template, or --template alpaca for a plain "
                "one, or give prompt and completion fields, which need none."
            )
        finder = self._finders[name]
        text = finder.template.render(chat.messages, chat.tools)
        escaped = self._escaped(chat, finder.template)
        if escaped:
            chat, shown = escaped, text
            text = finder.template.render(chat.messages, chat.tools)
            if self._chat_guard.restore(text) != shown:
                raise RecordError(
                    TEMPLATE_ACTS_ON_TEXT,
                    "put reasoning in reasoning_content, or pass --parse-special",
                )
        bounds, notes = finder.find(chat, text, everything=self._options.train_on == "all")
        return Sample(text, bounds, notes, self._chat_guard, bool(escaped))

    def _escaped(self, chat: Chat, template: ChatTemplate) -> Chat | None:
        """The chat with stand-ins for the control tokens that it spells, if it spells any."""
        # Arguments are parsed first, since JSON text can spell a token with \u escapes.
        messages = [template.with_calls_restyled(message) for message in chat.messages]
        given = [messages, chat.tools]
        hidden = self._chat_guard.escape(given)
        return None if hidden == given else Chat(hidden[0], chat.turns, hidden[1])


def token_variables(tokenizer: Tokenizer) -> dict[str, Any]:
    """The special tokens by name, as transformers passes them, and the tokenizer's own BOS."""
    named = tokenizer.config.get("extra_special_tokens")
    named = {**tokenizer.config, **named} if isinstance(named, dict) else tokenizer.config
    roles = {"bos", "eos", "pad", "unk"}
    roles.update(key.removesuffix("_token") for key in named if key.endswith("_token"))
    tokens = {
        f"{role}_token": tokenizer.role_token(role) or named.get(f"{role}_token") for role in roles
    }
    variables = {name: token for name, token in tokens.items() if isinstance(token, str)}
    return {**variables, "tokenizer_prefix": tokenizer.decode(tokenizer.prefix_ids)}
