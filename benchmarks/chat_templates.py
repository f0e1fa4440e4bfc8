"""Check tokenmill's masks on every stock chat template that the trl package ships.

    python benchmarks/chat_templates.py [--verbose] [NAME...]

Each template gets a tokenizer with one token a byte and one for each of its tags, so a mask is
exact to the character. Three judges, none of which uses tokenmill's way of finding a span:

- transformers' `apply_chat_template` must give the same ids;
- the assistant's words must be trained and nobody else's, and where transformers' generation
  prompt is a prefix of the conversation, the span must start at its end;
- where one of trl's `_training` twins renders the same text, its generation tags must give the
  same spans, but for the differences of rule that `twin_differences` names.
"""

import argparse
import importlib.util
import json
import os
import re
import sys
from collections import Counter
from datetime import date
from itertools import groupby
from pathlib import Path

os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from tokenmill.chat.mask.template import ChatTemplate
from tokenmill.chat.mask.tokens import Masker
from tokenmill.chat.read.records import ShapeOptions, ShapeReader
from tokenmill.chat.samples import SampleMaker, SampleOptions
from tokenmill.core.errors import RecordError
from tokenmill.sources.records import Record
from tokenmill.tokenizer import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ROLE_TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
TAG = re.compile(r"<[^<>\s'\"{}\\+~]{1,40}>|\[/?[A-Z_]{2,20}\]")
THINK = r"(?:\s|</?think>)*"
VERDICTS_FROM_WORST = ["wrong", "refused", "right", "not rendered"]


def user(text):
    """Return a user's message."""
    return {"role": "user", "content": text}


def assistant(text, **fields):
    """Return an assistant's message, with any other `fields`, such as `reasoning_content`."""
    return {"role": "assistant", "content": text, **fields}


def calls(*cities, **fields):
    """Return an assistant message that calls the weather tool for each city."""
    tool_calls = [
        {
            "id": f"call{city}"[:9],
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": f"Say{city}"}},
        }
        for city in cities
    ]
    return assistant("", tool_calls=tool_calls, **fields)


def result(city):
    """Return the weather tool's answer to the call for `city`."""
    return {"role": "tool", "tool_call_id": f"call{city}"[:9], "content": f"Hear{city} is dry"}


CITY = {"city": {"type": "string", "description": "HearProperty"}}
WEATHER = {
    "name": "weather",
    "description": "HearDescription",
    "parameters": {"type": "object", "properties": CITY, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": WEATHER}]
SYSTEM = {"role": "system", "content": "HearSystem, be brief."}

# Words that start with Say are the model's, and those that start with Hear are not.
TEXT_CHATS = {
    "single turn": [user("HearOne?"), assistant("SayOne.")],
    "multi-turn": [
        user("HearOne?"),
        assistant("SayOne."),
        user("yes"),
        assistant("yes"),
        user(" HearTwo 你好\n"),
        assistant("SayTwo {0} 好\n\nSayMore.\n"),
    ],
    "system": [
        SYSTEM,
        user("HearOne?"),
        assistant("SayOne."),
        user("HearTwo"),
        assistant("SayTwo"),
    ],
    "user last": [user("HearOne?"), assistant("SayOne."), user("HearTwo")],
    "reasoning": [
        user("HearOne?"),
        assistant("SayOne.", reasoning_content="SayThought"),
        user("HearTwo?"),
        assistant("SayTwo.", reasoning_content="SayIdea"),
    ],
    "inline reasoning": [
        user("HearOne?"),
        assistant("<think>\nSayThought\n</think>\n\nSayOne."),
        user("HearTwo?"),
        assistant("<think>\nSayIdea\n</think>\n\nSayTwo."),
    ],
}
TOOL_CHATS = {
    "tool call": [user("HearOne?"), calls("Paris"), result("Paris"), assistant("SayOne.")],
    "call last": [user("HearOne?"), calls("Paris")],
    "parallel calls": [
        user("HearOne?"),
        calls("Paris", "Quito"),
        result("Paris"),
        result("Quito"),
        assistant("SayOne."),
    ],
    "text beside a call": [
        user("HearOne?"),
        {**calls("Paris"), "content": "SayFirst."},
        result("Paris"),
        assistant("SayOne."),
    ],
    "agent": [
        SYSTEM,
        user("HearOne?"),
        calls("Paris", reasoning_content="SayThought"),
        result("Paris"),
        calls("Quito"),
        result("Quito"),
        assistant("SayOne."),
        user("HearTwo?"),
        calls("Dakar", reasoning_content="SayIdea"),
        result("Dakar"),
        assistant("SayTwo.", reasoning_content="SayEnd"),
    ],
}


def byte_tokenizer(source):
    """Return a tokenizer with a token for each byte, and for each tag in the template `source`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {character: index for index, character in enumerate(alphabet)}
    library_tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges=[]))
    library_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    library_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tags = sorted({*TAG.findall(source), *ROLE_TOKENS.values()})
    library_tokenizer.add_special_tokens([tag for tag in tags if "think>" not in tag])
    library_tokenizer.add_tokens([tag for tag in tags if "think>" in tag])
    return library_tokenizer


def trained_spans(library_tokenizer, ids, mask):
    """Return the start and end, in characters, of each stretch of `ids` that `mask` trains."""
    spans = []
    position = 0
    for trained, pairs in groupby(zip(ids.tolist(), mask, strict=True), lambda pair: pair[1]):
        length = len(
            library_tokenizer.decode([token for token, _ in pairs], skip_special_tokens=False)
        )
        if trained:
            spans.append((position, position + length))
        position += length
    return spans


def render_with_transformers(source, messages, tools, **options):
    """Return transformers' rendering, and its generation tags' spans if they are asked for."""
    texts, spans = render_jinja_template(
        [messages], tools, chat_template=source, **ROLE_TOKENS, **options
    )
    return texts[0], spans and spans[0]


def positions_in(spans):
    """Return the set of all character positions within these (start, end) spans."""
    return {position for start, end in spans for position in range(start, end)}


def consecutive_ranges(positions):
    """Return the (start, end) of each run of consecutive numbers in the set `positions`."""
    starts = sorted(position for position in positions if position - 1 not in positions)
    ends = sorted(position + 1 for position in positions if position + 1 not in positions)
    return list(zip(starts, ends, strict=True))


def twin_differences(text, ours, theirs, prompt):
    """Yield a name for each stretch that only our spans or only the twin's spans train.

    `prompt` is the generation prompt. A name that starts with "unexplained" means a wrong mask.
    """
    we_train = positions_in(ours)
    twin_trains = positions_in(theirs)
    our_starts = {start for start, _ in ours}
    our_ends = {end for _, end in ours}

    for start, end in consecutive_ranges(twin_trains - we_train):
        stretch = text[start:end]
        if stretch.isspace() and start in our_ends:
            yield "the twin trains white space after the end-of-turn token"
        elif stretch.strip() == "<EOS>" and end == len(text) and start == ours[-1][1]:
            yield "the twin trains an EOS that follows the last end-of-turn token"
        elif stretch in prompt and end in our_starts:
            yield "the twin trains the end of the generation prompt"
        else:
            yield f"unexplained: only the twin trains {stretch!r}"

    for start, end in consecutive_ranges(we_train - twin_trains):
        stretch = text[start:end]
        opens_turn = start in our_starts
        if opens_turn and re.fullmatch(THINK, stretch):
            yield "the twin skips a space or a think tag that follows the generation prompt"
        elif opens_turn and prompt.endswith("</think>") and stretch.endswith("</think>"):
            yield "the twin skips reasoning when the generation prompt turns thinking off"
        else:
            yield f"unexplained: only we train {stretch!r}"


def generation_prompt(source, messages):
    """Return what the generation prompt adds to the first question."""
    question = next(message for message in messages if message["role"] == "user")
    without, _ = render_with_transformers(source, [question], None, add_generation_prompt=False)
    prompted, _ = render_with_transformers(source, [question], None, add_generation_prompt=True)
    shared = os.path.commonprefix([without, prompted])  # noqa: RUF071 (these are texts, not paths)
    return prompted.removeprefix(shared)


def own_faults(source, messages, tools, text, spans):
    """Yield each fault of `spans` that shows without a twin: a wrong word, start or end."""
    trained = positions_in(spans)
    for word in re.finditer(r"(Say|Hear)[A-Z]\w+", text):
        positions = set(range(word.start(), word.end()))
        expected = positions if word[1] == "Say" else set()
        if positions & trained != expected:
            yield f"{word[0]} is on the wrong side"

    # Some templates put the text beside a call after the call's result, in a span of its own.
    beside_call = text.find("SayFirst")
    follows_result = beside_call > text.find("HearParis") > 0
    if follows_result and "SayFirst.SayOne" not in text:
        spans = [span for span in spans if span[0] != beside_call]

    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(turns) != len(spans):
        yield f"{len(spans)} spans for {len(turns)} turns"
    for turn, (start, end) in zip(turns, spans, strict=False):
        history = messages[:turn]
        prompt, _ = render_with_transformers(source, history, tools, add_generation_prompt=True)
        skipped = text[len(prompt) : start] if start >= len(prompt) else None
        if text.startswith(prompt) and skipped not in ("", generation_prompt(source, messages)):
            yield f"turn {turn} does not start at the end of the generation prompt"
        # Most templates close a turn with a tag; the others end on the answer's own last word.
        trained_text = text[start:end]
        if not trained_text.endswith((">", "]")) and text[end:].strip():
            yield f"turn {turn} stops short of a marker, at {trained_text[-20:]!r}"


def whole_rendering(source, messages, tools):
    """Return transformers' text for a chat, or None if the template fails or loses part of it."""
    try:
        text, _ = render_with_transformers(source, messages, tools)
    except Exception:  # A template may raise anything.
        return None
    if "HearOne" not in text or (tools and "SayParis" not in text):
        return None
    return text


def twin_remarks(twins, source, messages, tools, *, text, spans):
    """Compare our `spans` with those of the first of `twins` that also renders `text`.

    `twins` and `source` are the Jinja sources of templates. The result says that a comparison was
    made, and names each kind of difference. It is empty if no twin renders that text.
    """
    for twin in twins:
        try:
            twin_text, twin_spans = render_with_transformers(
                twin, messages, tools, return_assistant_tokens_mask=True
            )
        except Exception:  # A template may raise anything.
            continue
        if twin_text == text:
            prompt = generation_prompt(source, messages)
            differences = set(twin_differences(text, spans, twin_spans, prompt))
            return ["compared with a twin", *differences]
    return []


def survey(name, twins):
    """Mask every chat with the stock template `name`, and yield (label, verdict, remarks) for each.

    The verdict is `right`, `wrong`, `refused` by tokenmill, or `not rendered` by the template
    itself. `twins` is a function from a template's name to the sources of its twins.
    """
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    library_tokenizer = byte_tokenizer(source)
    peer = PreTrainedTokenizerFast(tokenizer_object=library_tokenizer, **ROLE_TOKENS)
    files = {
        "tokenizer.json": library_tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(ROLE_TOKENS).encode(),
    }
    tokenizer = Tokenizer(files, name, "reference")
    variables = {"date": date.today().isoformat()}
    options = SampleOptions(template={"default": source}, template_var=variables)
    maker = SampleMaker(tokenizer, options)
    masker = Masker(tokenizer, maker.eos_id)
    template = ChatTemplate(source, ROLE_TOKENS)

    for label, given_messages in {**TEXT_CHATS, **TOOL_CHATS}.items():
        tools = TOOLS if label in TOOL_CHATS else None
        record = Record({"messages": given_messages, "tools": tools}, 1)
        chat, _ = ShapeReader(ShapeOptions()).read(record, {})
        messages = template.adapt(chat.messages)
        text = whole_rendering(source, messages, tools)
        try:
            ids, _, mask, errors = masker.mask([maker.sample(chat)])
            if errors:
                raise errors[0]
        except RecordError as error:
            yield label, "refused" if text else "not rendered", [str(error)]
            continue
        if text is None:
            yield label, "wrong", ["kept, though the template loses part of it"]
            continue

        spans = trained_spans(library_tokenizer, ids, mask)
        faults = list(own_faults(source, messages, tools, text, spans))
        expected = peer.apply_chat_template(messages, tools, chat_template=source)
        if ids.tolist() != expected["input_ids"]:
            faults.append("other ids than apply_chat_template")
        remarks = twin_remarks(twins(name), source, messages, tools, text=text, spans=spans)
        faults += [remark for remark in remarks if remark.startswith("unexplained")]
        if faults:
            yield label, "wrong", faults
        else:
            yield label, "right", remarks


def stock_names():
    """Return the names of trl's templates, without their `_training` twins."""
    return [path.stem for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem]


def twins_of(name):
    """Return the source of the template's own twin, then those of its other versions."""
    family = re.sub(r"_v\d+$", "", name)
    paths = [FOLDER / f"{name}_training.jinja", FOLDER / f"{family}_training.jinja"]
    paths += sorted(FOLDER.glob(f"{family}_v*_training.jinja"))
    return [path.read_text(encoding="utf-8") for path in dict.fromkeys(paths) if path.exists()]


def worst_verdict(results, labels):
    """Return the worst verdict on the chats with these `labels`, among the results of `survey`."""
    verdicts = {verdict for label, verdict, _ in results if label in labels}
    return min(verdicts, key=VERDICTS_FROM_WORST.index)


def print_counts(title, counts):
    """Print an empty line, the `title`, and a line for each entry of the counter `counts`."""
    print(f"\n{title}")
    for what, count in sorted(counts.items()):
        print(f"{count:6}  {what}")


def main():
    """Survey the templates, print the totals, and exit with 1 if any mask is wrong."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--verbose", action="store_true", help="also list what is not rendered")
    options = parser.parse_args()
    templates = Counter()
    chats = Counter()
    remarks = Counter()
    for name in options.names or stock_names():
        results = list(survey(name, twins_of))
        for label, verdict, details in results:
            chats[verdict] += 1
            if verdict == "right":
                remarks.update(details)
            elif verdict != "not rendered" or options.verbose:
                print(f"{name}, {label}: {verdict}: {'; '.join(details)}")
        templates[f"text chats: {worst_verdict(results, TEXT_CHATS)}"] += 1
        templates[f"tool chats: {worst_verdict(results, TOOL_CHATS)}"] += 1
        has_twin = any("compared with a twin" in details for _, _, details in results)
        templates["with a twin"] += int(has_twin)
    print_counts("Templates", templates)
    print_counts("Chats", chats)
    print_counts("Right chats", remarks)
    sys.exit(1 if chats["wrong"] else 0)


if __name__ == "__main__":
    main()
