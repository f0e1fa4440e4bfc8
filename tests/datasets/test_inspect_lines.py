"""`inspect` gives the lines of each piece.

Each line of these files repeats one letter, and the 26 letters take turns. So the letters in a
piece's tokens can be compared with the lines of the real file.
"""

import json
import random
import re
import shutil
import string
from collections import Counter
from pathlib import Path

import pytest
from helpers import write_jsonl
from pretrain.code_tokenizers import QWEN_FIM, QWEN_MARKERS, STARCODER_MARKERS, with_markers

import tokenmill
from tokenmill.tools.inspection.rows import RowDecoder

MARKERS = {"qwen": QWEN_MARKERS, "starcoder": STARCODER_MARKERS, "plain": QWEN_FIM}


def lettered_text(lines, seed):
    """Return lines of capital letters, of which some are blank and some end in CRLF."""
    draw = random.Random(seed)
    text = ""
    for number in range(lines):
        letters = string.ascii_uppercase[number % 26] * draw.choice([0, 1, 5, 9, 30])
        text += letters + draw.choice(["\n", "\n", "\r\n"])
    return text + draw.choice(["", "Z"])


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """Write the source tree `repo`, and the same texts as `records.jsonl`, and return them."""
    monkeypatch.chdir(tmp_path)
    Path("repo").mkdir()
    texts = [lettered_text(lines, seed=lines) for lines in (3, 7, 60, 90, 2)]
    for number, text in enumerate(texts):
        Path(f"repo/{number}.py").write_bytes(text.encode())
    records = [{"text": text, "repo": "r", "path": f"{n}.py"} for n, text in enumerate(texts)]
    write_jsonl(Path("records.jsonl"), records)
    return texts


def shown_pieces(folder):
    dataset = tokenmill.open_dataset(folder)
    decoder = RowDecoder(dataset)
    return [piece for row in range(len(dataset)) for piece in decoder.show(row).pieces]


def letters_in(text):
    return Counter(re.findall("[A-Z]", text))


def check_lines(folder, within):
    """Check that each piece has all of its inner lines and nothing outside its range."""
    pieces = shown_pieces(folder)
    for piece in pieces:
        letters = letters_in("".join(token.text for token in piece.tokens if not token.control))
        if piece.lines is None:
            assert not letters
            continue
        assert piece.lines.within == within
        text = Path(piece.file).read_bytes().decode()
        if within == "record":
            text = json.loads(text.splitlines()[piece.line - 1])["text"]
        all_lines = text.removesuffix("\n").split("\n")
        assert piece.lines.last <= len(all_lines)
        lines = all_lines[piece.lines.first - 1 : piece.lines.last]
        assert letters_in("".join(lines[1:-1])) <= letters <= letters_in("".join(lines))
    assert max(piece.lines.first for piece in pieces if piece.lines) > 50


@pytest.mark.parametrize(("source", "within"), [("code:repo", "file"), ("records.jsonl", "record")])
@pytest.mark.parametrize(
    ("style", "fim", "join_by"),
    [("qwen", 0, None), ("qwen", 0.5, None)]
    + [(style, fim, "repo") for style in MARKERS for fim in (0, 0.5)],
)
def test_lines_of_code(style, fim, join_by, source, within, texts, tiny, tmp_path):
    tokenizer = with_markers(tiny, tmp_path / "tokenizer", MARKERS[style])
    options = {"fim": fim, "fim_spm": 0.5} if fim else {}
    seq_len = 150 if fim else 37
    tokenmill.pretrain(source, tokenizer, "out", seq_len=seq_len, val=0, join_by=join_by, **options)
    check_lines("out", within)


@pytest.mark.parametrize("separator", [None, "\n--\n"])
def test_lines_of_plain_text_in_a_later_stage(separator, texts, tiny, small_shards):
    Path("book.txt").write_bytes("\n--\n".join(texts * 2).encode())
    tokenmill.pretrain(
        ["book.txt", "repo/*.py"], tiny, "out", seq_len=37, val=0, separator=separator, workers=1
    )
    state = tokenmill.Loader(tokenmill.open_dataset("out"), batch_size=1, seed=0).state_dict()
    tokenmill.mix({"out": 1}, "rest", after="out", state=state | {"position": 20}, seq_len=50)
    check_lines("rest", "file")


@pytest.mark.slow
@pytest.mark.parametrize("join_by", [None, "repo"])
def test_lines_of_a_huge_file(join_by, texts, tiny):
    text = "".join(f"{number}{' the' * 200}\n" for number in range(1, 5400))
    Path("repo/huge.py").write_text(text)
    tokenmill.pretrain("code:repo", tiny, "out", seq_len=4096, val=0, join_by=join_by, workers=1)
    dataset = tokenmill.open_dataset("out")
    decoder = RowDecoder(dataset)
    pieces = [piece for row in range(1, len(dataset), 9) for piece in decoder.show(row).pieces]
    checked = 0
    for piece in pieces:
        numbers = re.findall(r"\n(\d+) ", "".join(token.text for token in piece.tokens))
        if piece.file.endswith("huge.py") and numbers and numbers[0] != "1":
            assert piece.lines.first == int(numbers[0]) - 1
            checked += 1
    assert checked > 20


def test_both_views_show_the_lines(texts, tiny):
    tokenmill.pretrain(["repo/3.py", "records.jsonl"], tiny, "out", pack="best-fit", val=0)
    rows = len(tokenmill.open_dataset("out"))
    last = len(texts[3].splitlines())
    step = tokenmill.inspect("out", step=0, batch_size=rows, seed=0).describe()
    each_row = "".join(tokenmill.inspect("out", row=row).describe() for row in range(rows))
    for shown in (step, each_row):
        assert f"repo/3.py, lines 1-{last}: " in shown
        assert f"records.jsonl, line 4 (lines 1-{last} of its text): " in shown


@pytest.mark.parametrize("join_by", [None, "repo"])
def test_no_lines_are_given_after_an_earlier_sample_is_removed(join_by, texts, tiny, tmp_path):
    tokenizer = with_markers(tiny, tmp_path / "tokenizer", QWEN_MARKERS)
    tokenmill.pretrain("code:repo", tokenizer, "out", seq_len=100, val=0, fim=0.5, join_by=join_by)
    tokenmill.mix({"out": "0.6x"}, "sample")
    tokenmill.repack("sample", "compact", compact=True)
    pieces = shown_pieces("compact")
    for before, after in zip(shown_pieces("sample"), pieces, strict=True):
        assert after.tokens == before.tokens
        assert after.lines in (None, before.lines)
    assert any(each.lines is None for each in pieces)


def test_no_lines_are_given_if_the_tokens_do_not_show_them(texts, tiny):
    shutil.copytree(tiny, "stripping")
    spec = json.loads(Path("stripping/tokenizer.json").read_text("utf-8"))
    spec["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": True}
    Path("stripping/tokenizer.json").write_text(json.dumps(spec))
    tokenmill.pretrain("code:repo", "stripping", "stripped", val=0)
    ids = tokenmill.Tokenizer.load(tiny).encode(texts[3])
    tokenmill.import_tokens([{"input_ids": ids}], tiny, "imported", val=0)
    for folder in ("stripped", "imported"):
        assert {piece.lines for piece in shown_pieces(folder)} == {None}


def test_damage_elsewhere_in_a_document_is_a_clear_error(texts, tiny):
    tokenmill.pretrain("repo/3.py", tiny, "out", seq_len=37, val=0)
    ids = Path("out/shards/00000.ids")
    ids.write_bytes(ids.read_bytes()[:-8] + b"\xff" * 8)
    with pytest.raises(tokenmill.TokenmillError, match=r"00000\.ids has ids .* tokenmill verify"):
        tokenmill.inspect("out", row=0)
