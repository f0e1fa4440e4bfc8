"""What `pretrain.py` runs beside tokenmill: pretrain_peers.py PEER CORPUS TOKENIZER.json OUT"""

import sys
from itertools import islice
from pathlib import Path


def bare_loop(corpus, tokenizer, out):
    """Parse, encode on every core, write. No check, EOS, shuffle, index or accounting."""
    import msgspec
    from fastokens._native import Tokenizer

    engine = Tokenizer.from_file(tokenizer)
    engine.no_truncation()
    decode = msgspec.json.Decoder(msgspec.defstruct("Record", [("text", str)])).decode
    with open(corpus, "rb") as lines, Path(out, "ids").open("wb") as file:
        while texts := [decode(line).text for line in islice(lines, 1000)]:
            file.write(engine.encode_batch_flat(texts, split_special_tokens=True)[0])


def datatrove(corpus, tokenizer, out):
    """`corpus` is a folder with a file for each worker, since datatrove divides work by file."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(out, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>")
    pipeline = [JsonlReader(corpus), step]
    LocalPipelineExecutor(pipeline, tasks=2, workers=2, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    {"bare": bare_loop, "datatrove": datatrove}[sys.argv[1]](*sys.argv[2:])
