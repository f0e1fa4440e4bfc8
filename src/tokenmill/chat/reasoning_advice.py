"""Find the options with which a template would keep or ask for reasoning, by trying them.

Each trial makes the sample of a short probe chat, so the advice is known to work for the template.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from tokenmill.chat.encoder import ChatOptions
from tokenmill.chat.examples import Chat, Message
from tokenmill.chat.mask.template import ChatTemplate
from tokenmill.chat.mask.tokens import Sample
from tokenmill.chat.samples import SampleMaker
from tokenmill.core.errors import RecordError
from tokenmill.tokenizer import Tokenizer

_REASONING = "Two and two make four."
_QUESTION = {"role": "user", "content": "What is two and two?"}
_PLAIN_ANSWER = {"role": "assistant", "content": "Four."}
# The two places in which a message can have its reasoning, each with an answer that has it there.
_ANSWERS: dict[str, Message] = {
    "in reasoning_content": {**_PLAIN_ANSWER, "reasoning_content": _REASONING},
    "in the content, between <think> and </think>": {
        **_PLAIN_ANSWER,
        "content": f"<think>\n{_REASONING}\n</think>\n\nFour.",
    },
}


def dropped_reasoning_advice(tokenizer: Tokenizer, options: ChatOptions) -> str:
    """Return one or more sentences on how to keep the reasoning that the template dropped.

    The advice is found by rendering made-up chats with other options, such as `--per-turn`.
    """
    sentences = []
    if not _places_read(tokenizer, options):
        for switch, switched in _with_each_switch(options):
            if _places_read(tokenizer, switched):
                sentences.append(f"Pass --template-var {switch}.")
                options = switched
                break
        else:
            return (
                "The template drops reasoning even from the last turn. Pass a --template that "
                "keeps it, such as a copy of this one without any code that cuts an answer at "
                "</think>."
            )

    places = _places_read(tokenizer, options)
    if len(places) == 1:
        sentences.append(f"It reads reasoning only {places[0]}, so write it there.")
    could_use_per_turn = not (options.per_turn or options.paired)
    drops_earlier = any(_drops_from_earlier_turn(tokenizer, options, place) for place in places)
    if could_use_per_turn and drops_earlier:
        sentences.append("--per-turn makes a sample of each turn, with its reasoning.")
        if options.train_on != "assistant":
            sentences.append("Pass it instead of --train-on.")
    return " ".join(sentences) or "Pass a --template that keeps the reasoning of those turns."


def unprompted_reasoning_advice(tokenizer: Tokenizer, options: ChatOptions) -> str:
    """Return a sentence on how to make the generation prompt ask for reasoning."""
    for switch, switched in _with_each_switch(options):
        if _prompts_reasoning(tokenizer, switched):
            return f"Pass --template-var {switch}, and set no other value in the records."
    return "Pass a --template whose generation prompt leaves room for it."


def _with_each_switch(options: ChatOptions) -> Iterator[tuple[str, ChatOptions]]:
    """Yield (`NAME=VALUE`, options with that template variable) for each way to switch thinking.

    The names are the template's variables that contain "think" or "reason". Each comes with true,
    and then each with false.
    """
    template = ChatTemplate(options.template.get("default", ""), {})
    names = [name for name in template.variable_names() if "think" in name or "reason" in name]
    for value in (True, False):
        for name in names:
            variables: dict[str, Any] = {**options.template_var, name: value}
            yield f"{name}={str(value).lower()}", replace(options, template_var=variables)


def _probe(tokenizer: Tokenizer, options: ChatOptions, messages: list[Message]) -> Sample | None:
    """Render `messages` with the chat template in `options`, and return their sample.

    The last message must be the assistant's, and is the only one trained. The result is None if the
    chat cannot be rendered or masked.
    """
    last = len(messages) - 1
    maker = SampleMaker(tokenizer, options, use_fast_paths=False)
    try:
        return maker.sample(Chat(messages, [last], None), None if options.paired else last)
    except RecordError:
        return None


def _shows_reasoning(sample: Sample | None) -> bool:
    return sample is not None and _REASONING in sample.text


def _places_read(tokenizer: Tokenizer, options: ChatOptions) -> list[str]:
    """Return the places in a last answer from which the template shows its reasoning.

    Each is a phrase for a message, such as "in reasoning_content". The other place is the content,
    between think tags. The list is empty if the template shows neither.
    """
    return [
        place
        for place, answer in _ANSWERS.items()
        if _shows_reasoning(_probe(tokenizer, options, [_QUESTION, answer]))
    ]


def _drops_from_earlier_turn(tokenizer: Tokenizer, options: ChatOptions, place: str) -> bool:
    """Return True if reasoning in `place`, a key of `_ANSWERS`, is dropped before a later turn."""
    messages = [_QUESTION, _ANSWERS[place], _QUESTION, _PLAIN_ANSWER]
    return not _shows_reasoning(_probe(tokenizer, options, messages))


def _prompts_reasoning(tokenizer: Tokenizer, options: ChatOptions) -> bool:
    """Return True if some reasoning is shown, and all that is follows the generation prompt."""
    samples = [_probe(tokenizer, options, [_QUESTION, answer]) for answer in _ANSWERS.values()]
    counters = [sample.counters for sample in samples if sample and _shows_reasoning(sample)]
    is_unprompted = any(each and each.unprompted_reasoning_turns for each in counters)
    return bool(counters) and not is_unprompted
