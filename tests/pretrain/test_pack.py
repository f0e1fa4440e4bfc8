import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.dataset.packing import pack
from tokenmill.dataset.tables import SPAN

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=60)


def packed_rows(lengths, how, seq_len, chunks=1, threads=1):
    """Each row as a list of (document, start, length)."""
    documents = np.zeros(len(lengths), SPAN)
    documents["length"], documents["document"] = lengths, range(len(lengths))
    spans, ends = [], [0]
    for packed in pack(np.array_split(documents, chunks), how, seq_len, 0, threads):
        ends += (packed.row_ends + len(spans)).tolist()
        spans += packed.spans[["document", "start", "length"]].tolist()
    assert ends[-1] == len(spans)
    return [spans[start:end] for start, end in zip(ends, ends[1:], strict=False)]  # noqa: RUF007


def fill(row):
    return sum(length for *_, length in row)


@pytest.mark.parametrize("how", ["concat", "best-fit", "none"])
@given(LENGTHS, st.integers(2, 24), st.integers(1, 5), st.sampled_from([7, 1000]))
def test_every_token_is_in_one_row(how, lengths, seq_len, chunks, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.dataset.packing.WINDOW", window)
        rows = packed_rows(lengths, how, seq_len, chunks, threads=3)
        assert rows == packed_rows(lengths, how, seq_len)
    tokens = [(d, start + n) for row in rows for d, start, length in row for n in range(length)]
    expected = [(d, n) for d, length in enumerate(lengths) for n in range(length)]
    assert all(0 < fill(row) <= seq_len for row in rows)
    if how == "concat":
        assert tokens == expected
        assert all(fill(row) == seq_len for row in rows[:-1])
    else:
        assert sorted(tokens) == expected
        assert all(n == lengths[d] or lengths[d] > seq_len for row in rows for d, _, n in row)


@given(LENGTHS)
def test_best_fit_fills_rows_as_the_textbook_loop_does(lengths):
    fills = []
    for length in sorted(lengths, reverse=True):
        fitting = [n for n, used in enumerate(fills) if used + length <= 40]
        if fitting:
            fills[max(fitting, key=fills.__getitem__)] += length
        else:
            fills.append(length)
    assert sorted(map(fill, packed_rows(lengths, "best-fit", 40))) == sorted(fills)


def test_overlong_documents_fill_the_gaps_that_short_ones_cannot():
    rows = packed_rows([60] * 50 + [100] * 5 + [3000], "best-fit", 100)
    assert [fill(row) for row in rows] == [100] * 65


def test_best_fit_rows_are_not_in_order_of_length():
    lengths = np.random.default_rng(0).integers(1, 500, 5000)
    longest = [max(n for *_, n in row) for row in packed_rows(lengths, "best-fit", 512)]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.1
