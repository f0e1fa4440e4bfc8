"""Options that several commands share, so that each has one name and one meaning."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT",
        help="Files, folders, globs or URLs: text, JSON Lines, JSON, Parquet, CSV; gzip or zstd.",
    ),
]
DatasetFolder = Annotated[Path, Argument(metavar="DIR", help="A tokenmill dataset.")]
TokenizerName = Annotated[
    str,
    Option(
        "--tokenizer",
        "-t",
        metavar="TOKENIZER",
        help="A hub name, a folder, a tokenizer.json, a SentencePiece .model or a Nano file.",
    ),
]
OutputFolder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")]
OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier, different output.")]
AsJson = Annotated[bool, Option("--json", help="Print the summary as one JSON object.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained page.")]

Field = Annotated[
    str | None, Option(metavar="NAME", help="The field with the text. Default: text or content.")
]
FieldOrAsm = Annotated[
    str | None,
    Option(metavar="NAME", help="The field with the text. Default: text, content or the assembly."),
]
Separator = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help=r"Divide plain text files here; \n is a line end.",
        callback=lambda text: text and text.replace(r"\n", "\n"),
    ),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The input's encoding, if not UTF-8 or UTF-16.")
]
Strict = Annotated[bool, Option("--strict", help="Stop at the first bad record.")]
MaxRejected = Annotated[
    float, Option(help="Fail when more than 20 records and more than this share are rejected.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Read only the first N records.")]

SeqLen = Annotated[
    int,
    Option(metavar="N", help="Tokens in a row, exactly. For a block size of 512 (Nano), give 513."),
]
Seed = Annotated[int, Option(help="The seed of every random choice.")]
Val = Annotated[float, Option(help="The share of documents held out for validation.")]
ValSeed = Annotated[int, Option(help="The seed of the validation split.")]
GroupBy = Annotated[
    str | None, Option(metavar="FIELD", help="Keep records that agree on FIELD in one split.")
]
Dedup = Annotated[bool, Option("--dedup", help="Drop exact duplicates, keeping the first.")]

Eos = Annotated[
    str | None,
    Option(metavar="TOKEN", help="The token that ends a document. Default: the tokenizer's."),
]
ParseSpecial = Annotated[
    bool, Option("--parse-special", help="Let text that spells a special token become it.")
]

Workers = Annotated[int | None, Option(metavar="N", help="Processes. Default: one per core.")]
Executor = Annotated[Literal["local", "ray"], Option(help="Where the work runs.")]
Engine = Annotated[
    Literal["auto", "reference"],
    Option(help="auto: the fastest engine that passes its checks; reference: the library's own."),
]

Model = Annotated[str, Argument(metavar="MODEL", help="A causal model's hub name or folder.")]
ModelOrAdapter = Annotated[
    str, Argument(metavar="MODEL", help="A causal model's hub name or folder, or an adapter.")
]
Precision = Annotated[
    Literal["auto", "bf16", "fp32"], Option(help="auto: bf16 on a GPU that has it, else fp32.")
]
