"""How much of each source a mix is to have: a weight, or a number of epochs."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Protocol

from tokenmill.build.summary import format_epochs
from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.dataset.location import public_name
from tokenmill.dataset.manifest import SourceShare, StageInfo

# A source that misses its share, or its epochs, by more than this gets a warning.
_TOLERATED_MISS = 0.02
_TOLERATED_MISS_OF_TOTAL = 0.01
_MOST_EPOCHS = 4
# A later stage of the default size gets a warning if it takes less than this share of the tokens
# that its weighted sources had left.
_SMALLEST_EXPECTED_USE = 0.25
_EXPECTED_FORM = "DIR=WEIGHT, such as web=0.7, or DIR=EPOCHSx, such as books=2x"
_HOW_TO_DIVIDE = (
    "To divide long documents, build their dataset again: give pretrain a --separator for plain "
    "text, or first cut them by length with `tokenmill split`."
)


class Amounts(Protocol):
    """A mapping from each dataset's folder to its weight, or to its epochs as in "2x"."""

    def items(self) -> Iterable[tuple[str | Path, float | str]]: ...


class Share(NamedTuple):
    """What was asked of the source in the folder `name`. Either `weight` or `epochs` is 0."""

    name: str
    weight: float = 0.0
    epochs: float = 0.0


def read_shares(datasets: Amounts | Sequence[str]) -> list[Share]:
    """Parse the sources of a mix: a mapping, or one or more texts such as "web=0.7" or "books=2x".

    Raises `TokenmillError` if there are none, if one is malformed, or if a folder is given twice.
    """
    if isinstance(datasets, str):
        datasets = [datasets]
    if isinstance(datasets, Sequence):
        shares = [_parse_share(*_name_and_amount(typed)) for typed in datasets]
    else:
        shares = [_parse_share(str(name), amount) for name, amount in datasets.items()]
    if not shares:
        raise TokenmillError(f"No dataset was given. Give each as {_EXPECTED_FORM}.")
    for name, count in Counter(share.name for share in shares).items():
        if count > 1:
            raise TokenmillError(
                f"{public_name(name)} is given twice. Give it once, with the two added up."
            )
    return shares


def _name_and_amount(typed: str) -> tuple[str, str]:
    """Divide a text such as "web=0.7" at its last equals sign, or raise if it has none."""
    name, _, amount = str(typed).rpartition("=")
    if not name:
        raise TokenmillError(f"{public_name(typed)} is not {_EXPECTED_FORM}.")
    return name, amount


def _parse_share(name: str, amount: float | str) -> Share:
    """Return the share of the dataset `name`, for a weight such as 0.7 or epochs such as "2x".

    Raises `TokenmillError` if `amount` is malformed, or is not a finite number above 0.
    """
    epochs = re.fullmatch("(?i)(.*)x", amount.strip()) if isinstance(amount, str) else None
    try:
        number = float(epochs[1] if epochs else amount)
    except (TypeError, ValueError):
        typed = public_name(f"{name}={amount}")
        raise TokenmillError(f"{typed} is not {_EXPECTED_FORM}.") from None
    if not 0 < number < math.inf:
        what = "epochs" if epochs else "weight"
        raise TokenmillError(
            f"The {what} of {public_name(name)} must be a number above 0, not {number}."
        )
    return Share(name, epochs=number) if epochs else Share(name, weight=number)


def _tokens_by_epochs(shares: list[Share], epoch_tokens: list[int]) -> list[int]:
    """Return the tokens of each source that is given in epochs, and 0 for each with a weight."""
    return [
        round(share.epochs * tokens) for share, tokens in zip(shares, epoch_tokens, strict=True)
    ]


def most_tokens_without_repeats(
    shares: list[Share], epoch_tokens: list[int], unused_tokens: list[int]
) -> int | None:
    """Return the largest `--tokens` for which every weighted source has enough unused tokens.

    Both lists have a number for each of `shares`. Returns None if no source has a weight, or if one
    that has a weight has no unused tokens.
    """
    # With floats, a single source could lose its last token to rounding.
    total_weight = sum(Fraction(share.weight) for share in shares)
    limits = [
        unused * total_weight // Fraction(share.weight)
        for share, unused in zip(shares, unused_tokens, strict=True)
        if share.weight
    ]
    if not limits or min(limits) == 0:
        return None
    return sum(_tokens_by_epochs(shares, epoch_tokens)) + min(limits)


def target_tokens(shares: list[Share], epoch_tokens: list[int], total: int | None) -> list[int]:
    """Return how many tokens each source is to give.

    Sources given in epochs take theirs first, and the others divide the rest by weight. Raises
    `TokenmillError` if nothing is left for them.

    Args:
        shares: What was asked of each source.
        epoch_tokens: How many tokens each has in one epoch.
        total: The tokens of all together. With None, the weighted sources divide as many tokens as
            they have in an epoch.
    """
    by_epochs = _tokens_by_epochs(shares, epoch_tokens)
    total_weight = sum(share.weight for share in shares)
    if not total_weight:
        return by_epochs
    if total is None:
        is_weighted = [share.weight > 0 for share in shares]
        rest = sum(compress(epoch_tokens, is_weighted))
    else:
        rest = total - sum(by_epochs)
        if rest <= 0:
            raise TokenmillError(
                f"The sources given in epochs have {sum(by_epochs):,} tokens, which leaves nothing "
                f"of --tokens {total} for the others. Raise it, or lower the epochs."
            )
    return [
        round(rest * share.weight / total_weight) if share.weight else tokens
        for share, tokens in zip(shares, by_epochs, strict=True)
    ]


def warn_of_shares(sources: list[SourceShare]) -> None:
    """Warn of each source that missed its share or its epochs, or is repeated over four times."""
    for source in sources:
        if source.asked_epochs:
            _warn_if_epochs_are_missed(source, source.asked_epochs)
        else:
            _warn_if_share_is_missed(source, sources)
        epochs = source.total_epochs or source.epochs
        if round(epochs, 2) > _MOST_EPOCHS:
            warn(
                f"{source.name} is repeated for {epochs:.2f} epochs. Past {_MOST_EPOCHS}, "
                "repeats teach little and are memorised. Lower its share, or add data."
            )


def warn_of_repeats(sources: list[SourceShare], stage: StageInfo) -> None:
    """Warn of each source that a later stage takes into a further epoch, and say how to stop it."""
    for source in sources:
        if not source.repeated_tokens:
            continue
        unused_before = source.tokens - source.repeated_tokens
        if not unused_before:
            advice = "To repeat none of it, leave it out."
        elif source.asked_epochs:
            advice = "To repeat none of it, give it fewer epochs, or a weight instead."
        elif most_tokens := stage.most_tokens_without_repeats:
            advice = f"At these weights, the most that avoids this is --tokens {most_tokens}."
        else:
            advice = "To repeat none of it, lower its weight or --tokens."
        warn(
            f"{source.name} repeats {source.repeated_tokens:,} tokens, because the earlier stages "
            f"left it only {unused_before:,} unused. {advice}"
        )


def warn_if_one_source_limits_stage(sources: list[SourceShare]) -> None:
    """Warn if a later stage of the default size is small, because one source was nearly used up."""
    weighted = [source for source in sources if source.weight]

    def available_tokens(source: SourceShare) -> int:
        return source.tokens + (source.unused_tokens or 0)

    taken_tokens = sum(source.tokens for source in weighted)
    if taken_tokens >= _SMALLEST_EXPECTED_USE * sum(map(available_tokens, weighted)):
        return
    limiting = min(weighted, key=lambda source: available_tokens(source) / source.weight)
    warn(
        f"The weighted sources give only {taken_tokens:,} tokens, because {limiting.name} had only "
        f"{available_tokens(limiting):,} unused. For a larger stage, lower its weight, leave it "
        "out, or pass --tokens to repeat it."
    )


def warn_if_total_is_missed(tokens: int, asked_tokens: int | None) -> None:
    """Warn if a mix's training `tokens` are over 1% away from `--tokens`, if that was given."""
    if asked_tokens and abs(tokens - asked_tokens) > _TOLERATED_MISS_OF_TOTAL * asked_tokens:
        warn(
            f"The mix has {tokens:,} training tokens instead of --tokens {asked_tokens:,}, because "
            f"documents are taken whole. {_HOW_TO_DIVIDE}"
        )


def _warn_if_epochs_are_missed(source: SourceShare, asked_epochs: float) -> None:
    if abs(source.epochs - asked_epochs) > _TOLERATED_MISS:
        warn(
            f"{source.name} has {format_epochs(source.epochs)} epochs instead of {asked_epochs:g}, "
            f"because documents are taken whole. {_HOW_TO_DIVIDE}"
        )


def _warn_if_share_is_missed(source: SourceShare, sources: list[SourceShare]) -> None:
    """Warn if `source` is over two percentage points away from the share that its weight asks for.

    `source` must have been given a weight, and not epochs. `sources` are all of the mix's,
    including it. Weights divide only the tokens that the weighted sources gave. If those gave no
    tokens at all, it warns too.
    """
    total_weight = sum(each.weight for each in sources)
    weighted_share = sum(each.share for each in sources if each.weight)
    asked_share = weighted_share * source.weight / total_weight
    if weighted_share and abs(source.share - asked_share) <= _TOLERATED_MISS:
        return
    instead = f" instead of {asked_share:.1%}" if asked_share else ""
    warn(
        f"{source.name} has {source.share:.1%} of the tokens{instead}, because documents are "
        f"taken whole. Raise --tokens, or use shorter documents. {_HOW_TO_DIVIDE}"
    )
