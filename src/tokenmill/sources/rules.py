"""Decide whether rejected records give a warning or fail the run, and word the message."""

import math
from collections.abc import Iterable
from pathlib import Path

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.options import OptionGroup
from tokenmill.core.progress import warn
from tokenmill.sources.accounting import RecordCounts, Rejection

# This many rejected records pass whatever their share, so that a few do not fail a small input.
_ALWAYS_TOLERATED = 20
_ADVICE_BY_REASON = {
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
_GENERAL_ADVICE = "Look at that line, and mend or remove the records like it."


class RejectionRules(OptionGroup, frozen=True):
    """How many rejected records a run tolerates. Records that are left out never count.

    Attributes:
        strict: Whether a single rejected record fails the run.
        max_rejected: The share of rejected records above which the run fails, if there are also
            more than 20 of them.
    """

    strict: bool = False
    max_rejected: float = 0.1

    def __post_init__(self) -> None:
        """Raise a TokenmillError unless `max_rejected` is from 0 to 1."""
        super().__post_init__()
        require_range("--max-rejected", self.max_rejected, 0, 1)

    def are_broken_by(self, counts: RecordCounts) -> bool:
        """Return True if rejected records fail the run: under `strict`, too many, or none kept."""
        if not counts.rejected:
            return False
        tolerated = max(_ALWAYS_TOLERATED, self.max_rejected * counts.read)
        return self.strict or counts.rejected > tolerated or not counts.kept

    def enforce(
        self,
        counts: RecordCounts,
        rejections: Iterable[Rejection],
        rejected_file: Path | None = None,
        advice: str = "",
    ) -> None:
        """Warn of rejected records, or raise a TokenmillError if they break the rules.

        Under `strict`, any rejection breaks them. Otherwise the rejected records must number more
        than 20, and also exceed the share `max_rejected` of those read. Records that were left out
        on purpose, as by `--where`, do not count. It also raises if no record was read, or none was
        kept.

        Args:
            counts: The account of the whole run.
            rejections: At least the first rejection for each reason, in input order. One of them is
                quoted as an example.
            rejected_file: The file that lists all rejections, for the message to name.
            advice: What the error tells the user to do. By default, that depends on the commonest
                reason.
        """
        if not counts.read:
            raise TokenmillError("The input has no records. Check that the right files are named.")
        if not counts.rejected:
            if not counts.kept:
                raise TokenmillError(
                    f"Nothing was kept: every record was left out ({counts.tally(left_out=True)}). "
                    "Check the option or the field that leaves them out."
                )
            return
        if self.strict:
            raise strict_error(next(each for each in rejections if not each.left_out))

        commonest = counts.commonest_reason()
        example = next(each for each in rejections if each.reason == commonest)
        report = f"{counts.rejected:,} of {counts.read:,} records ({counts.tally()})."
        report += f"\nFor example, {str(example).rstrip('.')}."
        if rejected_file:
            report += f"\nAll are listed in {rejected_file}."
        advice = advice or _ADVICE_BY_REASON.get(commonest, _GENERAL_ADVICE)
        if not counts.kept:
            raise TokenmillError(f"Nothing was kept: rejected {report}\n{advice}")
        if self.are_broken_by(counts):
            raise TokenmillError(
                f"Rejected {report}\n{advice} To go on without them, raise --max-rejected "
                f"to {_sufficient_max_rejected(counts)}."
            )
        warn(f"Rejected {report}")


def _sufficient_max_rejected(counts: RecordCounts) -> float:
    """Return the next thousandth above the share of rejected records, and at most 1."""
    thousandths = math.floor(1000 * counts.rejected / counts.read) + 1
    return min(thousandths, 1000) / 1000


def strict_error(rejection: Rejection) -> TokenmillError:
    """Return the error with which `--strict` ends a run at `rejection`."""
    return TokenmillError(f"{rejection}. Correct the record, or leave out --strict to skip it.")
