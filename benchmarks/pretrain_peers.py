"""What `pretrain.py` runs beside tokenmill: pretrain_peers.py PEER CORPUS TOKENIZER.json OUT"""

import sys
from pathlib import Path


def gigatoken(corpus, tokenizer, out):
    """File to bare ids on every core. No check, EOS, shuffle, index or accounting."""
    import awkward
    import gigatoken

    kind = gigatoken.ParquetFileSource if corpus.endswith(".parquet") else gigatoken.JsonlFileSource
    ids = gigatoken.Tokenizer(tokenizer).encode_files(kind([corpus]))
    awkward.to_numpy(awkward.flatten(ids)).tofile(Path(out, "ids"))


def datatrove(corpus, tokenizer, out):
    """`corpus` is a folder with a file for each worker, since datatrove divides work by file."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(out, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>")
    pipeline = [JsonlReader(corpus), step]
    LocalPipelineExecutor(pipeline, tasks=2, workers=2, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    {"gigatoken": gigatoken, "datatrove": datatrove}[sys.argv[1]](*sys.argv[2:])
