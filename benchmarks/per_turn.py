"""Time and memory of `sft --per-turn` on long agent transcripts, beside a run without it.

python benchmarks/per_turn.py QWEN3_TOKENIZER PROSE.txt
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure


def transcript(words, draw, turns=300):
    def say(count):
        start = draw.randrange(len(words) - count)
        return " ".join(words[start : start + count])

    messages = [{"role": "user", "content": say(40)}]
    for _ in range(turns):
        call = {"type": "function", "function": {"name": "look", "arguments": {"at": say(5)}}}
        messages.append({"role": "assistant", "reasoning_content": say(50), "tool_calls": [call]})
        messages.append({"role": "tool", "content": say(150)})
    return {"messages": [*messages, {"role": "assistant", "content": say(40)}]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer")
    parser.add_argument("prose", type=Path)
    options = parser.parse_args()
    words, draw = options.prose.read_text(encoding="utf-8").split(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agents.jsonl")
        path.write_text("".join(json.dumps(transcript(words, draw)) + "\n" for _ in range(3)))
        print(f"{path.stat().st_size / 1e6:.1f} MB")
        command = [*TOKENMILL, "sft", path, "-t", options.tokenizer, "--json", "--val", "0"]
        for number, more in enumerate(["131072", "131072 --per-turn", "8192 --per-turn"]):
            run = measure([*command, "-o", Path(folder, str(number)), "--seq-len", *more.split()])
            made = json.loads(run.output)["splits"]["train"]
            print(
                f"--seq-len {more:18}{run}  {made['documents']:,} samples, {made['tokens']:,} "
                "tokens"
            )


if __name__ == "__main__":
    main()
