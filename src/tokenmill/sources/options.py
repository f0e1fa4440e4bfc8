"""How input is read, and the limits on a record."""

import re
from typing import TYPE_CHECKING

import msgspec

from tokenmill.core.errors import RecordError, TokenmillError

if TYPE_CHECKING:
    from tokenmill.sources.expressions import Condition

LARGEST_RECORD = 512 * 2**20
DEEPEST_NESTING = 200
HUGE_DOCUMENT = 4 * 2**20
# In a record's fields, the value of a column that `ReadOptions.columns` left undecoded.
UNREAD = msgspec.UNSET
# Fields by which a record, or the header of a table, can be told from what surrounds it.
_USUAL_FIELDS = frozenset(
    ("text", "content", "messages", "conversations", "instruction", "prompt", "question", "asm")
)


class ReadOptions(msgspec.Struct, frozen=True):
    """How input files become records.

    Plain text goes under `text_field`, and a document of more than `huge_document` bytes is read in
    sections. `columns` has the names or dotted paths of the fields that are needed, which spares
    decoding a table's other columns. With `bulk_field`, a format may yield a `Run` of its texts.
    """

    text_field: str = "text"
    separator: str | None = None
    encoding: str | None = None
    columns: tuple[str, ...] | None = None
    limit: int | None = None
    huge_document: int = HUGE_DOCUMENT
    where: str | None = None
    bulk_field: str | None = None

    def __post_init__(self) -> None:
        if (condition := self.condition()) and self.columns is not None:
            names = condition.names
            columns = None if names is None else tuple(dict.fromkeys([*self.columns, *names]))
            msgspec.structs.force_setattr(self, "columns", columns)
        if self.separator == "":
            raise TokenmillError("--separator is empty. Give the text that divides documents.")
        if self.separator and re.search("[\ud800-\udfff]", self.separator):
            raise TokenmillError("--separator is not valid Unicode. Type it as UTF-8.")
        if self.limit is not None and self.limit < 1:
            raise TokenmillError(f"--limit must be at least 1, not {self.limit}.")
        try:
            b"abcd".decode(self.encoding or "utf-8", "replace")
        except (LookupError, UnicodeError):
            raise TokenmillError(
                f"--encoding {self.encoding} is unknown. Try a name such as gb18030 or latin-1."
            ) from None

    def condition(self) -> "Condition | None":
        """What a record must meet to be kept, if anything."""
        if self.where is None:
            return None
        from tokenmill.sources.expressions import Condition

        return Condition(self.where)

    def is_known_field(self, name: str) -> bool:
        """Whether it is a usual field of a record, or one that was asked for."""
        name = name.strip().casefold()
        asked = (self.text_field, *(self.columns or ()))
        return name in _USUAL_FIELDS or any(
            f"{path.casefold()}.".startswith(f"{name}.") for path in asked
        )


class UnreadableRest(RecordError):
    """A record after which the file cannot be read on. It ends the run."""


def too_large() -> UnreadableRest:
    return UnreadableRest(
        "record too large",
        f"the limit is {LARGEST_RECORD // 2**20} MiB. Divide it, or save it as a plain text file.",
    )


def wrong_encoding() -> RecordError:
    return RecordError(
        "broken Unicode", "if the file is not UTF-8, build it apart and name its --encoding"
    )
