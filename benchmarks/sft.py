"""Chats and tokens per CPU-second: `tokenmill sft` beside transformers' assistant mask.

    python benchmarks/sft.py QWEN3_TOKENIZER PROSE.txt [--chats 100000]
    python benchmarks/sft.py QWEN3_TOKENIZER PROSE.txt --like CHATS.json [--reasoning] --chats N

From prose it draws distinct short chats of one to three exchanges. With --like, it adds words of
the prose to the chats of a ShareGPT or JSON Lines file, so that no two are the same.

tokenmill's time is the whole command's, over all its processes: starting, reading, masking with
the stock template, shuffling and writing. transformers' time is that of its loop alone, on a random
share of the chats, already in memory, with trl's tagged copy of the template.

trl's template keeps the reasoning of earlier turns and Qwen3's own drops it, so transformers may
write more tokens for the same chats. The ratio by tokens gives it credit for those.
"""

import argparse
import importlib.util
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer

from tokenmill.chat.read.records import ShapeOptions, ShapeReader
from tokenmill.sources.records import Record

USER_ROLES = ("user", "human")
ASSISTANT_ROLES = ("assistant", "gpt")
# A first run on this many chats fills tokenmill's cache of tokenizers, and is not timed.
WARM_UP_CHATS = 2000
# Long enough that no chat is rejected for its length.
SEQ_LEN = 32768


class Measurement(NamedTuple):
    """How many chats and tokens one library produced, and the CPU time that it took."""

    chats: int
    tokens: int
    cpu_seconds: float

    @property
    def chats_per_second(self):
        return self.chats / self.cpu_seconds

    @property
    def tokens_per_second(self):
        return self.tokens / self.cpu_seconds


def random_phrase(words, rng, shortest, longest):
    """Return between `shortest` and `longest` consecutive `words`, from a place drawn by `rng`."""
    start = rng.randrange(len(words) - longest)
    length = rng.randint(shortest, longest)
    return " ".join(words[start : start + length])


def short_chats(words):
    """Yield records without end, each with one to three short exchanges drawn from `words`."""
    rng = random.Random(0)
    while True:
        messages = []
        for _ in range(rng.randint(1, 3)):
            messages.append({"role": "user", "content": random_phrase(words, rng, 3, 10)})
            messages.append({"role": "assistant", "content": random_phrase(words, rng, 3, 20)})
        yield {"messages": messages}


def varied_chats(records, words, *, with_reasoning):
    """Yield endless copies of real `records`, with a few `words` after each question and answer.

    The records have OpenAI's `messages` or ShareGPT's `conversations`. With `with_reasoning`, each
    assistant message also gets 20 to 80 words as its `reasoning_content`.
    """
    rng = random.Random(0)
    for record in cycle(records):
        if "messages" in record:
            field, role_key, content_key = "messages", "role", "content"
        else:
            field, role_key, content_key = "conversations", "from", "value"
        messages = [dict(message) for message in record[field]]
        for message in messages:
            role = message[role_key]
            if role in USER_ROLES + ASSISTANT_ROLES and message.get(content_key):
                message[content_key] += " " + random_phrase(words, rng, 2, 6)
            if with_reasoning and role in ASSISTANT_ROLES:
                message["reasoning_content"] = random_phrase(words, rng, 20, 80)
        yield record | {field: messages}


def read_records(path):
    """Return the records of a `.json` file that holds a list, or else of a JSON Lines file."""
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".json":
            return json.load(file)
        return [json.loads(line) for line in file]


def children_cpu_seconds():
    """Return the user and system time of all the child processes that have ended so far."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_tokenmill(records, tokenizer):
    """Write `records` to a JSON Lines file, and measure the whole `sft` command on that file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        command = [sys.executable, "-m", "tokenmill", "sft", path]
        command += ["-t", tokenizer, "-o", Path(folder, "out"), "--json"]
        command += ["--seq-len", str(SEQ_LEN), "--workers", "1", "--val", "0"]

        started = children_cpu_seconds()
        finished = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        cpu_seconds = children_cpu_seconds() - started
    split = json.loads(finished.stdout)["splits"]["train"]
    return Measurement(split["documents"], split["tokens"], cpu_seconds)


def measure_transformers(records, tokenizer):
    """Measure a loop of `apply_chat_template` that makes the ids and the mask of each record.

    Loading the tokenizer, and converting the records to transformers' form, are not timed.
    """
    trl_folder = Path(importlib.util.find_spec("trl").origin).parent
    template_path = trl_folder / "chat_templates" / "qwen3_training.jinja"
    template = template_path.read_text(encoding="utf-8")
    auto_tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    reader = ShapeReader(ShapeOptions())
    chats = []
    for record in records:
        chat, _ = reader.read(Record(record, 1), {})
        chats.append(chat)

    def count_tokens(chat):
        encoded = auto_tokenizer.apply_chat_template(
            chat.messages, chat.tools, chat_template=template, return_assistant_tokens_mask=True
        )
        return len(encoded["assistant_masks"])

    count_tokens(chats[0])  # compiles the template
    started = time.process_time()
    tokens = sum(count_tokens(chat) for chat in chats)
    cpu_seconds = time.process_time() - started
    return Measurement(len(chats), tokens, cpu_seconds)


def print_comparison(ours, peer):
    """Print a table of tokenmill's measurement `ours` and transformers' `peer`, with the ratios."""
    row = "{:13}{:>9}{:>13}{:>13}{:>10}{:>12}"
    print(row.format("", "Chats", "Tokens each", "CPU-seconds", "Chats/s", "Tokens/s"))
    for name, measurement in (("tokenmill", ours), ("transformers", peer)):
        cells = [
            f"{measurement.chats:,}",
            f"{measurement.tokens / measurement.chats:,.0f}",
            f"{measurement.cpu_seconds:.1f}",
            f"{measurement.chats_per_second:,.0f}",
            f"{measurement.tokens_per_second:,.0f}",
        ]
        print(row.format(name, *cells))
    by_chats = ours.chats_per_second / peer.chats_per_second
    by_tokens = ours.tokens_per_second / peer.tokens_per_second
    print(row.format("ratio", "", "", "", f"{by_chats:.1f}", f"{by_tokens:.1f}"))


def parse_arguments():
    """Return the options on the command line, or exit with a message if one is invalid."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer", help="the folder of Qwen3's tokenizer")
    parser.add_argument("prose", type=Path, help="a text file from which words are drawn")
    parser.add_argument("--like", type=Path, help="a file of real chats to vary")
    parser.add_argument("--reasoning", action="store_true", help="add some to --like's answers")
    parser.add_argument("--chats", type=int, default=100_000, help="how many tokenmill gets")
    parser.add_argument(
        "--peer-share", type=float, default=0.1, help="the share of them that transformers gets"
    )
    options = parser.parse_args()
    if not 0 < options.peer_share <= 1:
        parser.error("--peer-share must be above 0 and at most 1")
    return options


def main():
    """Make the chats, measure both libraries on them, and print the comparison."""
    options = parse_arguments()
    words = options.prose.read_text(encoding="utf-8").split()
    if options.like is None:
        source = short_chats(words)
    else:
        source = varied_chats(read_records(options.like), words, with_reasoning=options.reasoning)
    records = list(islice(source, options.chats))
    peer_count = max(round(len(records) * options.peer_share), 1)
    peer_records = random.Random(0).sample(records, peer_count)

    measure_tokenmill(records[:WARM_UP_CHATS], options.tokenizer)
    ours = measure_tokenmill(records, options.tokenizer)
    peer = measure_transformers(peer_records, options.tokenizer)
    print_comparison(ours, peer)


if __name__ == "__main__":
    main()
