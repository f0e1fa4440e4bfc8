"""Trace each piece of a row to its lines in the input text, using only the stored tokens.

A dataset stores only the line on which each record starts. The rest comes from counting line ends:

1. Decode the *sample* that the piece lies in. That is a document, or with `--join-by`, one file of
   a document. A record has one sample, unless `--fim` divided it.
2. Put a FIM sample back in its original order, and set aside what is not the record's text: the
   EOS, the repository's name, the path, and what separates two files.
3. Count the line ends before the piece, in this sample and in the record's earlier ones.

There is no result for chats and imported ids, with a tokenizer that changes line ends, or if
`repack --compact` may have removed an earlier sample.
"""

from bisect import bisect_left, bisect_right
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.dataset.fim_order import in_original_order
from tokenmill.dataset.manifest import Origin
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import Table, files_of_documents, shard_file
from tokenmill.sources.formats.stored import is_plain_text, is_source_file
from tokenmill.text.code.repositories import repository_style
from tokenmill.tokenizer import Tokenizer
from tokenmill.tools.inspection.result import TextLines

_LINE_END_PROBES = ("\n\na \n\n\n\tb\r\n\r\n c.\n \n", "a\rb\x0cc\u2028d")
# A long document is often in many rows of one step.
_CACHED_TEXTS = 8


class PieceTrace(NamedTuple):
    """A piece's `lines`, and whether its document was `joined` from several records.

    `lines` is None if they are not known, or if the piece has no text, as with a lone EOS.
    """

    lines: TextLines | None
    joined: bool


class _Sample(NamedTuple):
    """A stored sample.

    Attributes:
        shard: The number of its shard.
        number: Its index in that shard's table of files if the shard is joined, or else in its
            table of documents.
    """

    shard: int
    number: int


class _SampleText(NamedTuple):
    """A decoded sample, in which `content[start:end]` is the record's own text.

    `first_token` is where the sample starts in its document. `offsets` has the position of each of
    its tokens in `content`, and then that of their end. It is None if the sample was rearranged.
    """

    content: bytes
    start: int
    end: int
    first_token: int
    offsets: Table | None


class LineFinder:
    """Finds the lines of text in the pieces of a dataset's rows."""

    def __init__(self, dataset: Dataset, tokenizer: Tokenizer) -> None:
        """Prepare to read `dataset`, whose own tokenizer is `tokenizer`."""
        self._dataset = dataset
        self._manifest = dataset.manifest
        self._tokenizer = tokenizer
        self._style = repository_style(tokenizer)
        self._text = lru_cache(_CACHED_TEXTS)(self._decode)
        self._line_ends = cache(self._count_line_ends)
        self._keeps_line_ends = cache(self._probe_line_ends)

    def trace_row(self, index: int) -> list[PieceTrace]:
        """Return the lines of text that each of `dataset.pieces(index)` has, in the same order.

        This decodes the pieces' whole documents. Raises `TokenmillError` if one of those has an id
        outside the vocabulary.
        """
        found = []
        for start, length, shard, document, _ in self._dataset.spans_of(index).tolist():
            first = start - int(self._dataset.shard_table(shard, "docs")[document]["start"])
            for sample in self._samples_in(shard, document, first, first + length):
                lines = self._lines(sample, first, first + length)
                found.append(PieceTrace(lines, joined=self._manifest.shards[shard].joined))
        return found

    def _samples_in(self, shard: int, document: int, first: int, end: int) -> list[_Sample]:
        """Return the samples that have some of the tokens `first:end` of a document, in order.

        They are files if `--join-by` made the document. Otherwise the only one is the document.
        """
        if not self._manifest.shards[shard].joined:
            return [_Sample(shard, document)]
        files = self._dataset.shard_table(shard, "files")
        files_before = bisect_left(files["document"], document)
        starts = files_of_documents(files, document, document + 1)["start"]
        numbers = range(bisect_right(starts, first) - 1, bisect_left(starts, end))
        return [_Sample(shard, files_before + number) for number in numbers]

    def _table(self, shard: int) -> Table:
        """Return the table in which each entry has a sample's `file`, `line` and `sample`."""
        suffix = "files" if self._manifest.shards[shard].joined else "docs"
        return self._dataset.shard_table(shard, suffix)

    def _origin(self, shard: int) -> Origin:
        return self._manifest.origins[self._manifest.shards[shard].origin]

    def _lines(self, sample: _Sample, first: int, end: int) -> TextLines | None:
        """Return the lines of `sample` that lie within the tokens `first:end` of its document.

        Returns None if they cannot be worked out, or if those tokens have none of the record's
        text. A FIM sample gives all its lines, whichever tokens are asked for.
        """
        origin = self._origin(sample.shard)
        if origin.job.command != "pretrain":
            return None
        if not self._keeps_line_ends(bool(origin.job.options.get("parse_special"))):
            return None
        earlier_samples = self._earlier_samples(sample)
        if earlier_samples is None:
            return None

        text = self._text(sample)
        start_byte = text.start
        end_byte = text.end
        if text.offsets is not None:
            tokens = np.array([first, end]) - text.first_token
            piece_start, piece_end = text.offsets.take(tokens, mode="clip").tolist()
            start_byte = max(start_byte, piece_start)
            end_byte = min(end_byte, piece_end)
        if start_byte >= end_byte:
            return None

        first_line_in_file = self._first_line_in_file(sample)
        first_line = first_line_in_file or 1
        first_line += sum(map(self._line_ends, earlier_samples))
        first_line += text.content.count(b"\n", text.start, start_byte)
        # A line end belongs to the line that it ends.
        last_line = first_line + text.content.count(b"\n", start_byte, end_byte - 1)
        return TextLines(first_line, last_line, within="file" if first_line_in_file else "record")

    def _first_line_in_file(self, sample: _Sample) -> int | None:
        """Return the line of the input file on which the record's text starts, counted from 1.

        Returns None if the text's lines are not the file's. That is so for a field of a record, and
        for a text that `--text` or `--field` put together.
        """
        origin = self._origin(sample.shard)
        options = origin.job.options
        if options.get("text") or isinstance(options.get("field"), list):
            return None
        entry = self._table(sample.shard)[sample.number]
        line = self._manifest.shards[sample.shard].lines_before + int(entry["line"])
        stored = origin.job.inputs[entry["file"]]
        if is_source_file(stored):
            return None if options.get("field") in ("path", "repo") else line
        # A later record that is neither separated nor a section must be a row of a table.
        may_be_divided = origin.reading.separator or stored.size > origin.reading.huge_document
        if line > 1 and not may_be_divided:
            return None
        return line if is_plain_text(stored, self._manifest.guesses) else None

    def _earlier_samples(self, sample: _Sample) -> list[_Sample] | None:
        """Return the earlier parts of the record that `--fim` divided to make `sample`, in order.

        Returns None if one may be missing from the dataset, as after `repack --compact`.
        """
        shard = self._manifest.shards[sample.shard]
        if shard.compacted and shard.fim_markers and not shard.joined:
            return None  # compacting numbers the remaining documents from 0 again
        table = self._table(sample.shard)
        entry = table[sample.number]
        count = int(entry["sample"])
        if not count:
            return []
        if shard.joined:
            # They may be in any earlier document of the repository, and those are consecutive.
            document = int(entry["document"])
            documents = self._dataset.shard_table(sample.shard, "docs")
            documents_before = int(documents[document]["sample"])
            first = bisect_left(table["document"], max(document - documents_before, 0))
            record_fields = ["file", "line", "hash"]
        else:
            first = max(sample.number - count, 0)
            record_fields = ["file", "line", "content"]
        candidates = table[first : sample.number]
        is_earlier = candidates[record_fields] == entry[record_fields]
        is_earlier &= candidates["sample"] < count
        _, positions = np.unique(candidates["sample"][is_earlier], return_index=True)
        if len(positions) < count:
            return None
        indices = first + np.flatnonzero(is_earlier)[positions]
        return [_Sample(sample.shard, index) for index in indices.tolist()]

    def _count_line_ends(self, sample: _Sample) -> int:
        """Return the number of line ends in the part of a record's text that `sample` has."""
        text = self._decode(sample)
        return text.content.count(b"\n", text.start, text.end)

    def _decode(self, sample: _Sample) -> _SampleText:
        """Decode one document, or one file of a joined document, to UTF-8.

        A FIM sample is put back in its original order. In the result, `content[start:end]` is the
        record's own text, without the EOS, the repository's name, the path or a file separator.
        """
        shard = self._manifest.shards[sample.shard]
        table = self._table(sample.shard)
        document = sample.number
        first_token = 0
        end_token = None
        if shard.joined:
            document = int(table[sample.number]["document"])
            first_token = int(table[sample.number]["start"])
            if sample.number + 1 < len(table) and table[sample.number + 1]["document"] == document:
                end_token = int(table[sample.number + 1]["start"])
        is_last = end_token is None

        entry = self._dataset.shard_table(sample.shard, "docs")[document]
        stored_ids = self._dataset.shard_table(sample.shard, "ids")
        document_ids = stored_ids[entry["start"] : entry["start"] + entry["length"]]
        ids = document_ids[first_token:end_token]
        eos = self._origin(sample.shard).job.options.get("eos")
        eos_id = self._tokenizer.token_to_id(eos) if eos else self._manifest.eos_id
        is_rearranged = bool(shard.fim_markers) and shard.fim_markers[0] in ids
        separator = b""
        if is_rearranged:
            ids = in_original_order(ids, shard.fim_markers, eos_id)
        elif is_last and ids[-1] == eos_id:
            ids = ids[:-1]
        elif end_token and not self._continues_a_file(_Sample(sample.shard, sample.number + 1)):
            # A plain `#` may have merged with the text before it, so the next marker is included.
            ids = document_ids[first_token : end_token + 1]
            separator = self._style.file_separator.encode()

        ids = ids.astype(np.uint32)
        if ids.max(initial=0) >= self._tokenizer.vocab_size:
            path = self._dataset.folder / shard_file(sample.shard, "ids")
            raise TokenmillError(f"{path} has ids that are no tokens. Run tokenmill verify.")
        content = self._tokenizer.byte_table.joined_bytes(ids)
        offsets = self._tokenizer.byte_table.byte_offsets(ids)
        start = 0
        if shard.joined and not self._continues_a_file(sample):
            if first_token:
                start = offsets.item(1)  # after the file's marker
            elif self._style.name_token and self._style.separator:
                start = content.find(b"\n") + 1  # after the repository's name
            start = content.find(b"\n", start) + 1  # after the path
        end = len(content) - len(separator)
        return _SampleText(content, start, end, first_token, None if is_rearranged else offsets)

    def _continues_a_file(self, sample: _Sample) -> bool:
        """Return True if a sample of a joined document goes on with the file of the one before.

        A huge file is read in sections, and only the first is preceded by the file's path.
        """
        table = self._table(sample.shard)
        entry = table[sample.number]
        if self._manifest.shards[sample.shard].fim_markers or not entry["start"]:
            return False
        has_same_input = table[sample.number - 1]["file"] == entry["file"]
        stored = self._origin(sample.shard).job.inputs[entry["file"]]
        return bool(has_same_input) and is_source_file(stored)

    def _probe_line_ends(self, parse_special: bool) -> bool:
        """Return True if the tokens of a text have as many line ends as the text.

        A normalizer may remove line ends, and an added token may absorb those beside it.
        """
        texts = [*_LINE_END_PROBES, *(f"a\n{token}\na" for token in self._tokenizer.added_tokens)]
        encoded = self._tokenizer.file_kind.encode(texts, parse_special=parse_special)
        return all(
            self._tokenizer.byte_table.joined_bytes(encoded.of(number)).count(b"\n")
            == text.count("\n")
            for number, text in enumerate(texts)
        )
