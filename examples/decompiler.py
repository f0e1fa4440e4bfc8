"""From a folder of C to a decompiler and its score.

    python examples/decompiler.py MODEL C_FOLDER BENCHMARK -o WORK

It makes labelled listings, extends MODEL's vocabulary with portable tokens that keep constants
apart, distills their rows, and fine-tunes with LoRA. `--pretrain` and `--instructions FILE` each
add an adapter before that one. It uses a GPU if there is one. The same command again keeps the
corpus, the datasets and all training done so far.
"""

import argparse
import logging
import sys
from pathlib import Path

import tokenmill
from tokenmill import asm, model, vocab
from tokenmill.core.errors import TokenmillError


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="such as deepseek-ai/deepseek-coder-1.3b-base")
    parser.add_argument("c_folder", type=Path)
    parser.add_argument("benchmark", type=Path, help="in the format of LLM4Decompile's")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--pretrain", action="store_true", help="first on assembly alone")
    parser.add_argument("--instructions", type=Path, help="then on these, as `sft` reads them")
    parser.add_argument("--cflags", default="")
    parser.add_argument("--new-tokens", type=int, default=1892)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument(
        "--steps", type=int, help="for each stage; default: one epoch, and 1,000 to distill"
    )
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--accumulate", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--workers", type=int)
    return parser.parse_args()


def rate_for_read_only_rows(folder):
    """Rows of similar lines start almost alike, and need large steps for the size of an entry."""
    from transformers import AutoModelForCausalLM

    rows = AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight.detach()
    return round(0.15 * float(rows.float().std()), 4)


def main(options):
    work = options.output
    corpus, tokenizer, answers = work / "corpus.jsonl", work / "tokenizer", work / "answers.jsonl"
    building = {"cflags": options.cflags, "func0": True, "workers": options.workers}
    asm.build(options.c_folder, corpus, listing="labelled", **building)
    extension = {"domain": "asm", "portable": True, "keep_constants": True, "overwrite": True}
    vocab.extend(options.model, corpus, tokenizer, new_tokens=options.new_tokens, **extension)

    # All the data comes first, so that a bad file shows before hours of training.
    rows = {"seq_len": options.seq_len, "pack": "best-fit", "workers": options.workers}
    stages = ["assembly"] * options.pretrain + ["instructions"] * bool(options.instructions)
    if options.pretrain:
        listings = {"field": "asm", "group_by": "source_file"}
        tokenmill.pretrain(corpus, tokenizer, work / "assembly-data", **listings, **rows)
    if options.instructions:
        tokenmill.sft(options.instructions, tokenizer, work / "instructions-data", **rows)
    # Real C has many functions that are too long for a row.
    pairs = {"max_rejected": 0.5, "exclude": options.benchmark}
    tokenmill.sft(corpus, tokenizer, work / "decompile-data", **pairs, **rows)

    resized, current = work / "resized", work / "distilled"
    print(model.resize(options.model, tokenizer, resized, start="last", overwrite=True).describe())
    distilling = {"steps": options.steps or 1000, "read_only": not options.pretrain}
    print(model.distill(resized, corpus, current, **distilling).describe())
    reading_rate = rate_for_read_only_rows(resized)
    for stage in [*stages, "decompile"]:
        adapter = work / f"{stage}-adapter"
        trained = model.train(
            current,
            work / f"{stage}-data",
            adapter,
            steps=options.steps,
            batch_size=options.batch_size,
            accumulate=options.accumulate,
            rows_learning_rate=reading_rate if stage == "decompile" else 3e-3,
        )
        print(trained.describe())
        current = model.merge(adapter, work / f"{stage}-model", overwrite=True).output

    limits = {"max_new_tokens": options.max_new_tokens, "overwrite": True}
    print(asm.decompile(current, options.benchmark, answers, **limits).describe())
    print(asm.score(options.benchmark, answers, workers=options.workers).describe())


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    try:
        main(parse_arguments())
    except TokenmillError as error:
        sys.exit(f"error: {error}")
