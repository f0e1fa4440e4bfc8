"""A record of an input file, the lookup of its fields, and the bytes and hash of its text."""

from collections.abc import Iterable
from typing import Any

import msgspec
import xxhash

from tokenmill.core.errors import RecordError
from tokenmill.sources.guesses import FileGuess
from tokenmill.sources.paths import find_key, path_to_a_string, value_at_path, values_at_path

# The fields in which a record's text is looked for, in this order, if the user names none.
TEXT_FIELDS = ("text", "content")
# What joins the texts of several fields, or of a list's items.
BETWEEN_TEXTS = "\n\n"
# The fields that `tokenmill split` gives each piece.
PIECE_FIELDS = ("split_document", "split_piece", "split_start")

_MOST_FIELDS_SHOWN = 20
_LONGEST_FIELD_NAME_SHOWN = 40
# In characters. Caching the UTF-8 of a shorter text saves no time, and that of a longer one holds
# too much memory.
_UTF8_CACHED_ABOVE = 256
_UTF8_CACHED_BELOW = 2**22


class Record(msgspec.Struct, gc=False):
    """One record of an input file: a line of JSON Lines, a row of a table, or a plain text.

    The readers pass its first fields by position, which is faster.

    Attributes:
        fields: The record's values, by field name.
        line: The line on which it starts, or its row in a table. It counts from 1 at the start of
            the part of the file that is being read, which need not be the start of the file.
        size: About how many bytes of uncompressed input it took up.
        raw: The record's own JSON, if it was one line of a file.
        file: The index of its file among the input files.
        context: For a section of a huge text other than the first, the text just before it.
        unfinished: Whether it is a section of a huge text, and another section follows.
        error: Why the record could not be read, or was not selected.
        is_untyped: Whether its format holds every value as text, as CSV does.
        guesses: The guesses that a condition or a template has made about its values.
    """

    fields: dict[str, Any]
    line: int
    size: int = 0
    raw: bytes | None = None
    file: int = 0
    context: str = ""
    unfinished: bool = False
    error: RecordError | None = None
    is_untyped: bool = False
    guesses: tuple[FileGuess, ...] = ()

    def find(self, name: str) -> str | None:
        """Return the key of the field `name`, or None if the record has no such field.

        Without an exact match, a key may differ in letter case and in surrounding white space.
        """
        if name in self.fields:
            return name
        return find_key(self.fields, name)

    def value(self, path: str) -> Any:
        """Return the value of a field, or at a dotted path such as `meta.urls.0`, or else None."""
        return value_at_path(self.fields, path)

    def text_field(self, names: Iterable[str] = TEXT_FIELDS) -> str:
        """Return the key of the record's text: the first of `names` whose value is not null.

        The key is spelt as in the record, which may differ from the name in letter case and in
        surrounding white space. A name is not a dotted path.

        Raises:
            RecordError: The record has none of the fields, or the value is empty or no string.
        """
        found = None
        for name in names:
            key = self.find(name)
            if key is not None:
                found = key
                if self.fields[key] is not None:
                    break
        if found is None:
            raise RecordError("no text field", self.describe_fields())
        text = self.fields[found]
        if text is None or text == "":
            raise RecordError("empty text")
        if not isinstance(text, str):
            raise _not_a_string_error(found, text)
        return found

    def text_at(self, path: str) -> str:
        """Return the text at a dotted path, or "" if the value there is null.

        A path may lead through all items of a list, as `paragraphs.context` and `sentences.*` do.
        Their texts are joined by an empty line, without those that are null or empty.

        Raises:
            RecordError: The record has no such path, the list on it is empty, or a value there is
                no string.
        """
        values = values_at_path(self.fields, path)
        if not values:
            raise RecordError("no text field", f"it has no {path!r}; {self.describe_fields()}")
        for value in values:
            if value is not None and not isinstance(value, str):
                raise _not_a_string_error(path, value)
        return BETWEEN_TEXTS.join(filter(None, values))

    def describe_fields(self) -> str:
        """Return a phrase for an error message, such as `fields found: 'id', 'body'`."""
        names = list(self.fields)[:_MOST_FIELDS_SHOWN]
        shown = [repr(name[:_LONGEST_FIELD_NAME_SHOWN]) for name in names]
        return f"fields found: {', '.join(shown) or 'none'}"


class BulkRecords(Record):
    """Valid records on consecutive lines, of which only the texts are kept, for speed.

    All have the same field names. `fields` and `line` are those of the first record, and `size`
    is the sum for all.

    Attributes:
        texts: Each record's text as valid UTF-8, which is never empty.
    """

    texts: list[bytes] = []


def _not_a_string_error(path: str, value: Any) -> RecordError:
    """Return the error for a text that is another `value`, with a path to a string inside it."""
    detail = f"{path!r} holds {type(value).__name__}"
    if inner_path := path_to_a_string(value):
        detail += f", with text at {f'{path}.{inner_path}'!r}"
    return RecordError("text is not a string", detail)


def content_hash(text: str) -> bytes:
    """Return the 16-byte hash by which deduplication and the validation split know a document."""
    return xxhash.xxh3_128_digest(utf8(text))


def utf8(text: str) -> bytes:
    """Return `text` encoded as UTF-8.

    Raises:
        RecordError: The text has half of a surrogate pair, which JSON can spell.
    """
    try:
        if _UTF8_CACHED_ABOVE < len(text) < _UTF8_CACHED_BELOW and not text.isascii():
            # For speed: this leaves the UTF-8 cached inside the string, where both `encode` and
            # the tokenizer's engine find it.
            msgspec.msgpack.encode(text)
        return text.encode()
    except UnicodeEncodeError as error:
        raise RecordError("broken Unicode", f"lone surrogate at character {error.start}") from None
