"""tokenmill tokenizer: train, merge, extend, compare."""

from functools import wraps
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from tokenmill.cli import options
from tokenmill.cli.calls import call

app = typer.Typer(help="Train, merge, extend and compare tokenizers.", no_args_is_help=True)

Base = Annotated[
    str, Argument(metavar="BASE", help="The tokenizer to add to: a hub name, a folder or a file.")
]
SampleMb = Annotated[
    float, Option(metavar="MB", help="Learn from a random sample of at most this much text.")
]
CheckTransformers = Annotated[
    bool, Option(help="Also read the result back with AutoTokenizer, where it is installed.")
]


@app.command()
def train(
    inputs: options.Inputs,
    output: options.OutputFolder,
    kind: Annotated[
        Literal["bpe", "sentencepiece", "chars"],
        Option(help="bpe is byte-level; chars is Nano's one token a character."),
    ],
    vocab_size: Annotated[
        int | None, Option(metavar="N", help="Default: 32000, or for chars every character.")
    ] = None,
    special: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="One more special token. Repeatable.")
    ] = None,
    split_digits: Annotated[bool, Option("--split-digits", help="One token a digit.")] = False,
    model_type: Annotated[
        Literal["bpe", "unigram"] | None, Option(help="SentencePiece: the model. Default: bpe.")
    ] = None,
    character_coverage: Annotated[
        float | None,
        Option(help="SentencePiece: the share of characters with pieces. Default: 0.9995."),
    ] = None,
    dummy_prefix: Annotated[
        bool | None, Option(help="SentencePiece: put a space before each text. Default: no.")
    ] = None,
    byte_fallback: Annotated[
        bool | None, Option(help="SentencePiece: spell rare characters in bytes. Default: yes.")
    ] = None,
    normalization: Annotated[
        Literal["identity", "nfkc", "nmt_nfkc"] | None,
        Option(help="SentencePiece: all but identity, the default, lose text."),
    ] = None,
    collapse_spaces: Annotated[
        bool | None, Option(help="SentencePiece: read a run of spaces as one. Default: no.")
    ] = None,
    max_lines: Annotated[
        int | None, Option(metavar="N", help="SentencePiece: lines to sample. Default: 10 million.")
    ] = None,
    sample_mb: SampleMb = 256,
    seed: options.Seed = 0,
    field: options.FieldOrAsm = None,
    separator: options.Separator = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a new tokenizer."""
    from tokenmill.report.vocab import show_trained
    from tokenmill.vocab import train

    call(train, locals(), show_trained)


@app.command()
def merge(
    base: Base,
    other: Annotated[str, Argument(metavar="OTHER", help="The model to take pieces from.")],
    output: options.OutputFolder,
    check_transformers: CheckTransformers = True,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Append one SentencePiece model's unseen pieces to another. `extend` does better."""
    from tokenmill.report.vocab import show_merged
    from tokenmill.vocab import merge

    call(merge, locals(), show_merged)


@app.command()
def extend(
    base: Base,
    inputs: options.Inputs,
    output: options.OutputFolder,
    new_tokens: Annotated[int, Option(metavar="N", help="How many tokens to add.")],
    domain: Annotated[
        Literal["asm"] | None,
        Option(help="asm: tokens of up to a whole line of x86; general text is protected."),
    ] = None,
    line_pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="Tokens of up to a whole line, for lines that match in full."),
    ] = None,
    guard: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="General text in which no new token may occur. Repeatable."),
    ] = None,
    keep_digits: Annotated[bool, Option("--keep-digits", help="No new token has a digit.")] = False,
    val: Annotated[float, Option(help="The share of text held out to measure the saving.")] = 0.05,
    sample_mb: SampleMb = 32,
    seed: options.Seed = 0,
    check_transformers: CheckTransformers = True,
    field: options.FieldOrAsm = None,
    separator: options.Separator = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Add tokens by continuing the base's own BPE on a corpus. Old ids never change."""
    from tokenmill.report.vocab import show_extended
    from tokenmill.vocab import extend

    call(extend, locals(), show_extended)


@app.command()
def compare(
    tokenizers: Annotated[
        list[str], Argument(metavar="TOKENIZER", help="The first is the one to compare against.")
    ],
    on: Annotated[list[str], Option(metavar="INPUT", help="The corpus to encode. Repeatable.")],
    general: Annotated[
        list[str] | None,
        Option(
            metavar="INPUT",
            help="Text that should not change. Repeatable. Default: Python's language reference.",
        ),
    ] = None,
    words: Annotated[
        list[str] | None,
        Option("--word", metavar="TEXT", help=r"Show how TEXT is cut; \n ends a line. Repeatable."),
    ] = None,
    html: options.Html = None,
    field: options.FieldOrAsm = None,
    separator: options.Separator = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    as_json: options.AsJson = False,
) -> None:
    """Put tokenizers side by side on a corpus."""
    from tokenmill.report.comparison import show_comparison, write_comparison
    from tokenmill.vocab import compare

    words = [word.replace("\\n", "\n") for word in words or []]

    @wraps(compare)
    def compare_and_draw(**arguments: Any) -> Any:
        comparison = compare(**arguments, curve=html is not None)
        if html is not None:
            write_comparison(comparison, html)
        return comparison

    call(compare_and_draw, locals(), show_comparison)
