"""Time and memory of `sft --per-turn` on long agent transcripts, beside a run without it.

python benchmarks/per_turn.py QWEN3_TOKENIZER PROSE.txt
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure

TRANSCRIPTS = 3
TOOL_CALLS = 300
# The options of each run that is measured.
RUNS = ["--seq-len 131072", "--seq-len 131072 --per-turn", "--seq-len 8192 --per-turn"]


def transcript(words, rng):
    """Return the record of an agent that reasons and calls a tool many times, and then answers.

    Each text is a random passage from the list `words`.
    """

    def passage(length):
        start = rng.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    messages = [{"role": "user", "content": passage(40)}]
    for _ in range(TOOL_CALLS):
        call = {"type": "function", "function": {"name": "look", "arguments": {"at": passage(5)}}}
        reasoning = passage(50)
        messages.append({"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]})
        messages.append({"role": "tool", "content": passage(150)})
    messages.append({"role": "assistant", "content": passage(40)})
    return {"messages": messages}


def write_transcripts(path, prose):
    """Write the transcripts to `path` as JSON Lines, with words from the text file `prose`."""
    words = prose.read_text(encoding="utf-8").split()
    rng = random.Random(0)
    lines = [json.dumps(transcript(words, rng)) + "\n" for _ in range(TRANSCRIPTS)]
    path.write_text("".join(lines))


def main():
    """Write the transcripts, and print the cost and the size of each of the `RUNS`."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer")
    parser.add_argument("prose", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agents.jsonl")
        write_transcripts(path, arguments.prose)
        print(f"{path.stat().st_size / 1e6:.1f} MB")
        command = [*TOKENMILL, "sft", path, "-t", arguments.tokenizer, "--json", "--val", "0"]
        for number, options in enumerate(RUNS):
            output = Path(folder, str(number))
            run = measure([*command, "-o", output, *options.split()])
            train = json.loads(run.output)["splits"]["train"]
            print(f"{options:28}{run}  {train['documents']:,} samples, {train['tokens']:,} tokens")


if __name__ == "__main__":
    main()
