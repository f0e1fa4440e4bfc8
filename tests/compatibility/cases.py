"""Command lines over small inputs, and what each gives: help, `--json` keys and digests.

`observe` runs them all in one child process, because `main` sets up logging and the garbage
collector for a whole process.
"""

import contextlib
import hashlib
import io
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from itertools import islice
from pathlib import Path

import tokenmill

HERE = Path(__file__).resolve().parent
RELEASE = "7f576cd"
STORED = HERE / f"outputs-{RELEASE}"

GROUPS = {
    "tokenizer": ["train", "merge", "extend", "compare"],
    "asm": ["build", "lines"],
    "model": ["resize", "train", "merge", "eval"],
    "decompile": ["run", "score"],
}
COMMANDS = [
    *["", "pretrain", "sft", "split", "inspect", "verify", "repack", "mix", "export", *GROUPS],
    *[f"{group} {name}" for group, names in GROUPS.items() for name in names],
]

_TOKENS = "-t inputs/tokenizer --workers 1"
_PRETRAIN = f"pretrain {_TOKENS} --seq-len 48 --val 0.25"
_SFT = f"sft {_TOKENS} --seq-len 256 --val 0.25"
# The release rejected the record with a `query`, which is read now. So renamed, both reject it.
_CHATS = f"{_SFT} inputs/chats.jsonl --rename query=history"
_SPLIT = f"split inputs/text.jsonl {_TOKENS} --max-tokens 24"
_TRAIN = "tokenizer train inputs/text.jsonl"
_EXTEND = "tokenizer extend inputs/tokenizer --no-check-transformers --new-tokens 24"

# Each case writes to its own name, and may read the output of one above it.
DATASETS = {
    "defaults": "pretrain inputs/text.jsonl -t inputs/tokenizer",
    "concat": f"{_PRETRAIN} inputs/text.jsonl",
    "best-fit": f"{_PRETRAIN} inputs/text.jsonl --pack best-fit --seed 3 --val-seed 5",
    "dedup": f"{_PRETRAIN} inputs/text.jsonl --dedup",
    "group-by": f"{_PRETRAIN} inputs/text.jsonl --group-by site",
    "special": f"{_PRETRAIN} inputs/text.jsonl --parse-special --eos '<|im_end|>'",
    "field": f"{_PRETRAIN} inputs/text.jsonl --field site --limit 20 --engine reference",
    "formats": rf"{_PRETRAIN} inputs/formats inputs/text.jsonl --separator '\n---\n'",
    "sft-none": _CHATS,
    "sft-best-fit": f"{_CHATS} --pack best-fit --dedup --seed 2",
    "sft-per-turn": f"{_CHATS} --per-turn",
    "sft-last": f"{_CHATS} --train-on last --template-var brief=true",
    "sft-truncate": f"{_CHATS} --seq-len 48 --overlong truncate",
    "sft-alpaca": f"{_SFT} inputs/chats.jsonl --template alpaca --rename query=question",
    "sft-tools": f"{_SFT} inputs/tools.jsonl --seq-len 640",
    "sft-completions": f"{_SFT} inputs/completions.jsonl",
    "sft-asm": f"{_SFT} asm.jsonl --seq-len 1024 --val 0",
    "repack": "repack concat --seq-len 80 --pack best-fit --seed 7",
    "repack-sft": "repack sft-none --pack best-fit",
    "mix": "mix concat=1 formats=3 --tokens 5000 --seed 1",
    "mix-masked": "mix concat=0.7 sft-none=0.3",
}
FILES = {
    "split.jsonl": _SPLIT,
    "split-overlap.jsonl": f"{_SPLIT} --overlap 6 --reserve 2",
    "split-formats.jsonl": f"split inputs/formats {_TOKENS} --max-tokens 40",
    "lines.txt": "asm lines asm.jsonl",
    "nano": "export best-fit --format nano --number 2",
    "nano-sft": "export sft-none --format nano",
    "megatron": "export concat --format megatron",
    "nanogpt": "export concat --format nanogpt",
    "llmc": "export concat --format llmc",
    "datatrove": "export concat --format datatrove --tokenizer-name some/name",
    "parquet": "export best-fit --format parquet",
    "parquet-sft": "export sft-none --format parquet",
}
TOKENIZERS = {
    "chars": f"{_TRAIN} --kind chars",
    "bpe": f"{_TRAIN} --kind bpe --vocab-size 300 --special '<|mine|>' --split-digits",
    "extend": f"{_EXTEND} inputs/text.jsonl",
    "extend-asm": f"{_EXTEND} asm.jsonl --domain asm",
}
# What these write depends on the version of SentencePiece or the compiler, or they write nothing.
KEYS_ONLY = {
    "pieces": f"{_TRAIN} --kind sentencepiece --vocab-size 330 -o pieces",
    "asm-pieces": "tokenizer train lines.txt --kind sentencepiece --vocab-size 320 -o asm-pieces",
    "merge": "tokenizer merge pieces asm-pieces --no-check-transformers -o merge",
    "compare": "tokenizer compare inputs/tokenizer extend --on inputs/text.jsonl --word mill "
    "--general inputs/formats --html compare.html",
    "inspect": "inspect sft-none --row 0 --html inspect.html",
    "verify": "verify concat --retokenize --workers 1",
    "build": "asm build inputs/c --opt O0 --workers 1 -o build.jsonl",
}

# What made the outputs in STORED, run in that folder.
STORED_COMMANDS = {
    "split.jsonl": _SPLIT,
    "dataset": f"{_PRETRAIN} inputs/text.jsonl",
    "megatron": "export dataset --format megatron",
    "asm.jsonl": "asm build inputs/c --opt O0,O2 --func0 --workers 1",
    "extended": f"{_EXTEND} asm.jsonl --domain asm",
    "model-dataset": "pretrain inputs/text.jsonl -t inputs/base --seq-len 32 --val 0.25",
    "adapter": "model train inputs/base model-dataset --steps 4 --lora-rank 2 --learning-rate 0.02",
}
SAMPLE = "The mill turns, 水车 too.\n<func0>:\npush   %rbp\nmov    %rsp,%rbp\npop    %rbp\nret\n"


def recorded(name):
    return json.loads((HERE / f"{name}-{RELEASE}.json").read_text(encoding="utf-8"))


def run(line):
    """What the command prints."""
    from tokenmill.cli import main

    logging.getLogger("tokenmill").handlers.clear()  # each call of `main` adds one
    sys.argv = ["tokenmill", *shlex.split(line)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"tokenmill {line}: {stop.code}") from None
    return printed.getvalue()


def flags(help_text):
    """Each option's spellings. A flag that another's description only mentions does not count."""
    heads = re.findall(r"^ {1,4}(-\S+(?: \S+)*)", help_text, re.MULTILINE)
    return [sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", head))) for head in heads]


def usage_words(help_text):
    """The capitalised words of the usage line, which name the positional arguments."""
    usage = re.search(r"usage:.*(\n +\S.*)*", help_text, re.IGNORECASE)[0]
    return re.findall(r"\b[A-Z][A-Z=]+\b", usage)


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for each in value for found in key_paths(each, f"{path}[]")}
    if isinstance(value, dict):
        inner = {f"{path}.{key}": each for key, each in value.items()}
        return set(inner).union(*(key_paths(each, key) for key, each in inner.items()))
    return set()


def digest(value):
    """Of bytes, or of lists and arrays by their values."""
    if not isinstance(value, bytes):
        value = json.dumps(value, default=lambda array: array.tolist()).encode()
    return hashlib.sha256(value).hexdigest()[:16]


def digest_batches(batches):
    names = ("input_ids", "labels", "position_ids", "cu_seq_lens", "max_length")
    return digest([[getattr(batch, name) for name in names] for batch in batches])


def digest_dataset(folder):
    found = {}
    for split in ("train", "val"):
        rows = tokenmill.open_dataset(folder, split)
        found[f"{split} rows"] = len(rows)
        for name in ("ids", "loss_mask", "lengths"):
            found[f"{split} {name}"] = digest([getattr(row, name) for row in rows])
        found[f"{split} documents"] = digest([[d.ids, d.loss_mask] for d in rows.documents()])
        found[f"{split} pieces"] = digest(
            [[p[:5] for p in rows.pieces(i)] for i in range(len(rows))]
        )
    rows = tokenmill.open_dataset(folder)
    loader = tokenmill.Loader(rows, batch_size=6, seed=4, rank=1, world_size=2)
    found["batches"] = digest_batches(islice(loader, 6))
    return found


def digest_files(output):
    """A file, or a folder's files but for its tokenizer and hidden records."""
    if output.is_file():
        return {output.name: digest(output.read_bytes())}
    found = {}
    for path in sorted(output.rglob("*")):
        name = path.relative_to(output).as_posix()
        if path.is_dir() or name.startswith((".", "tokenizer/")):
            continue
        if path.suffix == ".parquet":
            from pyarrow import parquet

            columns = parquet.ParquetFile(path).read().to_pydict()
            found |= {f"{name} {column}": digest(values) for column, values in columns.items()}
        else:
            found[name] = digest(path.read_bytes())
    return found


def digest_tokenizer(folder):
    tokenizer = tokenmill.Tokenizer.load(folder)
    return {
        "size": tokenizer.vocab_size,
        "tokens": digest([tokenizer.id_to_token(n) for n in range(tokenizer.vocab_size)]),
        "ids": digest(tokenizer.encode(SAMPLE)),
    }


def merged_logits(folder):
    """A few of a model's logits, with stock transformers."""
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    with torch.no_grad():
        return network(input_ids=torch.arange(60, 80)[None]).logits[0, -1, :16].tolist()


def observe(folder):
    """Run every case in `folder`. One that fails has its traceback under "error"."""
    shutil.copytree(STORED / "inputs", folder / "inputs")
    shutil.copy(STORED / "asm.jsonl", folder)
    subprocess.run([sys.executable, __file__, folder], check=True, timeout=600)
    return json.loads((folder / "observed.json").read_text())


def _attempt(line, describe):
    try:
        return describe(run(line))
    except Exception:
        return {"error": traceback.format_exc()}


def _case(name, line, digests=None):
    def describe(printed):
        keys = sorted(key_paths(json.loads(printed)))
        return {"keys": keys} | ({"digests": digests(Path(name))} if digests else {})

    return _attempt(f"{line} -o {name} --json" if digests else f"{line} --json", describe)


def _observe_here():
    kinds = [
        (DATASETS, digest_dataset),
        (FILES, digest_files),
        (TOKENIZERS, digest_tokenizer),
        (KEYS_ONLY, None),
    ]
    return {
        "help": {
            name: _attempt(f"{name} --help", lambda text: {"text": text}) for name in COMMANDS
        },
        "cases": {name: _case(name, lines[name], how) for lines, how in kinds for name in lines},
    }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    Path("observed.json").write_text(json.dumps(_observe_here()))
