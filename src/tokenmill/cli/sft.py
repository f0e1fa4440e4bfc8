import json
from typing import Annotated, Any, Literal

from typer import Option

import tokenmill
from tokenmill.cli import options
from tokenmill.cli.calls import call
from tokenmill.errors import TokenmillError

_CONSTANTS = {"true": True, "false": False, "none": None}


def sft(
    inputs: options.Inputs,
    tokenizer: options.TokenizerName,
    output: options.OutputFolder,
    seq_len: options.SeqLen = 2048,
    pack: Annotated[
        Literal["none", "best-fit"],
        Option(help="none pads one conversation a row; best-fit packs whole ones."),
    ] = "none",
    overlong: Annotated[
        Literal["reject", "truncate"], Option(help="What happens to one longer than a row.")
    ] = "reject",
    template: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A Jinja file, another tokenizer's folder, alpaca or nano. Default: -t's own.",
        ),
    ] = None,
    template_var: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Such as enable_thinking=false or date=2026-03-01."),
    ] = None,
    train_on: Annotated[
        Literal["assistant", "last", "all"],
        Option(help="Every assistant turn, only the last one, or all tokens."),
    ] = "assistant",
    per_turn: Annotated[
        bool, Option("--per-turn", help="Make a sample of each assistant turn, keeping reasoning.")
    ] = False,
    rename: Annotated[
        list[str] | None,
        Option(metavar="YOURS=OURS", help="Map a field, a message key or a role: query=question."),
    ] = None,
    val: options.Val = 0.01,
    val_seed: options.ValSeed = 0,
    group_by: options.GroupBy = None,
    seed: options.Seed = 0,
    dedup: options.Dedup = False,
    eos: options.Eos = None,
    parse_special: options.ParseSpecial = False,
    encoding: options.Encoding = None,
    limit: options.Limit = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    engine: options.Engine = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Turn conversations or completions into fine-tuning rows with loss masks."""
    from tokenmill.report.summary import dataset_summary

    variables = _pairs("--template-var", template_var)
    parsed = {
        "template_var": {key: _value(text) for key, text in variables.items()},
        "rename": _pairs("--rename", rename),
    }
    call(tokenmill.sft, locals() | parsed, dataset_summary)


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    pairs = {}
    for pair in given or []:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise TokenmillError(f"{option} takes two parts joined by '=', not {pair!r}.")
        pairs[key] = value
    return pairs


def _value(text: str) -> Any:
    """JSON if it is that, else text. `False` must not become a text, which would count as true."""
    try:
        return _CONSTANTS[text.lower()] if text.lower() in _CONSTANTS else json.loads(text)
    except ValueError:
        return text
