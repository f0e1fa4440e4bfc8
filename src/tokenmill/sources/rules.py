"""When rejected records are a warning, and when they fail the run."""

from collections.abc import Sequence

import msgspec

from tokenmill.errors import TokenmillError, require_range
from tokenmill.progress import warn
from tokenmill.records import RecordCounts, Rejection

DUPLICATE = "duplicate"
_ALWAYS_TOLERATED = 20
_ADVICE = {
    "no text field": "Name the field that holds the text with --field.",
    "broken Unicode": "If the input is not UTF-8, name its --encoding.",
}


class RejectionRules(msgspec.Struct, frozen=True):
    strict: bool = False
    max_rejected: float = 0.1

    def __post_init__(self) -> None:
        require_range("--max-rejected", self.max_rejected, 0, 1)

    def enforce(
        self,
        counts: RecordCounts,
        examples: Sequence[Rejection],
        listing: str = "",
        advice: str = "",
    ) -> None:
        """`examples` holds the first rejection for each reason, and `listing` names their file."""
        reasons = {reason: n for reason, n in counts.reasons.items() if reason != DUPLICATE}
        rejected = sum(reasons.values())
        if not counts.read:
            raise TokenmillError("The input has no records.")
        if not rejected:
            return
        if self.strict:
            raise strict_error(examples[0])
        commonest = max(reasons, key=reasons.__getitem__)
        example = next(each for each in examples if each.reason == commonest)
        tally = ", ".join(f"{n:,} {reason}" for reason, n in reasons.items())
        what = f"{rejected:,} of {counts.read:,} records ({tally}). For example, {example}."
        if listing:
            what += f" All are listed in {listing}."
        fix = advice or _ADVICE.get(commonest, "Correct the input.")
        if not counts.kept:
            raise TokenmillError(f"Nothing was kept: rejected {what} {fix}")
        if rejected > max(_ALWAYS_TOLERATED, self.max_rejected * counts.read):
            raise TokenmillError(
                f"Rejected {what} {fix} To go on without them, raise --max-rejected "
                f"from {self.max_rejected} to above {rejected / counts.read - 0.0005:.3f}."
            )
        warn(f"Rejected {what}")


def strict_error(rejection: Rejection) -> TokenmillError:
    return TokenmillError(f"{rejection}. Correct the record, or leave out --strict to skip it.")
