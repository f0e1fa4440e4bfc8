"""When rejected records are a warning, and when they fail the run."""

import math
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.progress import warn
from tokenmill.sources.records import RecordCounts, Rejection

_ALWAYS_TOLERATED = 20
_ADVICE = {
    "no text field": "Name the text's field with --field. For chats, use `tokenmill sft`.",
    "broken Unicode": "If the input is not UTF-8, name its --encoding.",
    "empty text": "If the text is in another field, name that with --field.",
    "text is not a string": "Name a field that holds a string, by a dotted path if it is nested.",
    "malformed JSON": "Each record must be one JSON object. If the file is not JSON, end its name "
    "in .txt or .csv.",
    "not a JSON object": 'Write each record as an object, such as {"text": "..."}.',
    "malformed CSV": "Save the table again with as many cells in each row as in the header, and "
    "with quotes around those that hold the separator.",
    "missing field": "For a name with a hyphen or a space, write record['its-name']. For a field "
    "that some lack, write {{ name | default('') }}, or pass --where 'name is defined'.",
    "no group field": "Give --group-by a field that every record has.",
    "no tokens": "Use a tokenizer that can spell this text.",
    "empty answer": "Give each of the assistant's turns a text, or remove those records.",
    "unknown role": "Map the role with --rename YOURS=user, or YOURS=assistant.",
    "no assistant turn to train on": "Give conversations that have their answers.",
}


class RejectionRules(msgspec.Struct, frozen=True):
    """`--strict` and `--max-rejected`."""

    strict: bool = False
    max_rejected: float = 0.1

    def __post_init__(self) -> None:
        require_range("--max-rejected", self.max_rejected, 0, 1)

    def stop(self, counts: RecordCounts) -> bool:
        """Whether the rejected records fail the run."""
        faulty = counts.rejected
        too_many = faulty > max(_ALWAYS_TOLERATED, self.max_rejected * counts.read)
        return bool(faulty) and (self.strict or too_many or not counts.kept)

    def enforce(
        self,
        counts: RecordCounts,
        rejections: Iterable[Rejection],
        listing: Path | None = None,
        advice: str = "",
    ) -> None:
        """Warn of the rejected records, or raise.

        `rejections` has at least the first for each reason, in order, and `listing` is their file.
        """
        reasons, rejected = counts.by_reason(), counts.rejected
        if not counts.read:
            raise TokenmillError("The input has no records. Check that the right files are named.")
        if not rejected:
            if not counts.kept:
                raise TokenmillError(
                    f"Nothing was kept: every record was left out ({counts.tally(left_out=True)}). "
                    "Check the option or the field that leaves them out."
                )
            return
        if self.strict:
            raise strict_error(next(each for each in rejections if not each.left_out))
        commonest = max(reasons, key=reasons.__getitem__)
        example = next(each for each in rejections if each.reason == commonest)
        what = f"{rejected:,} of {counts.read:,} records ({counts.tally()})."
        what += f"\nFor example, {str(example).rstrip('.')}."
        if listing:
            what += f"\nAll are listed in {listing}."
        fix = advice or _ADVICE.get(
            commonest, "Look at that line, and mend or remove the records like it."
        )
        if not counts.kept:
            raise TokenmillError(f"Nothing was kept: rejected {what}\n{fix}")
        if self.stop(counts):
            raise TokenmillError(
                f"Rejected {what}\n{fix} To go on without them, raise --max-rejected "
                f"to {min(math.floor(1000 * rejected / counts.read) + 1, 1000) / 1000}."
            )
        warn(f"Rejected {what}")


def strict_error(rejection: Rejection) -> TokenmillError:
    return TokenmillError(f"{rejection}. Correct the record, or leave out --strict to skip it.")
