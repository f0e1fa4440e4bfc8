import json
import random
import unicodedata
from itertools import accumulate, pairwise
from statistics import mean
from unittest.mock import Mock

import pytest
import regex
from helpers import slow
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tokenmill.core.errors import TokenmillError
from tokenmill.text.chunk import LimitTooSmallError, Splitter

TINY = ["byte-level", "sentencepiece-bytes", "sentencepiece-lossy", "word-piece", "tiny-nano"]
REAL = ["llama", "asm4000", "nano"]
SLOW = slow("qwen3", "gpt2", "smollm2", "deepseek")

FRAGMENTS = [
    *("the mill", "flour ", " water", "Wheel. ", "水车", "面粉。", "ねこ、", "」", "龘", "ภาษาไทย"),
    *(" ", "\t", "\n", "\n\n", "\r\n", "\xa0", "\x00", "\ufffd", "\ufeff", "▁", "Ġ", "=", "7"),
    *("e\u0301", "\u0301", "\u1112\u1161\u11ab", "ﬁ", "㍿", "क्षि", "🦉", "👩‍👩‍👧", "🇫🇷", "\u200d"),
    *("</s>", "<s>", "[SEP]", "<|eos|>", "<|endoftext|>", "<think>"),
]
runs = st.builds(str.__mul__, st.sampled_from(FRAGMENTS), st.sampled_from([1, 1, 1, 2, 5, 40]))
texts = st.lists(runs | st.text(st.characters(codec="utf-8", max_codepoint=0x2FFF)), max_size=25)


def spans_of(tokenizer, text, max_tokens, **options):
    return Splitter(tokenizer, max_tokens, **options).split([text])[0]


def pieces_of(tokenizer, text, max_tokens, **options):
    return [text[start:end] for start, end, _ in spans_of(tokenizer, text, max_tokens, **options)]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(["the", "mill", "turns", "grain"], k=words))


@pytest.mark.parametrize("name", TINY + REAL + SLOW)
@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(
    parts=texts,
    limit=st.integers(8, 20) | st.integers(8, 300),
    reserve=st.sampled_from([0, 0, 3]),
    overlap_share=st.sampled_from([0, 0, 0.2, 0.5, 1]),
)
@example(parts=["㍿" * 5], limit=8, reserve=0, overlap_share=0)  # twelve bytes under NFKC
def test_pieces_fit_and_rejoin(subject, name, parts, limit, reserve, overlap_share):
    tokenizer, count = subject(name)
    text = "".join(parts) or "x"
    added = count("")
    overlap = int(overlap_share * (limit - added - 1))
    try:
        spans = spans_of(tokenizer, text, limit + reserve, overlap=overlap, reserve=reserve)
    except LimitTooSmallError:
        assert max(map(count, set(text))) > limit
        return

    for start, end, tokens in spans:
        assert count(text[start:end]) <= tokens <= limit
        assert len(tokenizer.encode(text[start:end])) + added <= tokens
    assert (spans[0].start, spans[-1].end) == (0, len(text))
    for before, after in pairwise(spans):
        assert before.start < after.start <= before.end < after.end
        assert count(text[after.start : before.end]) - added <= overlap
    if not overlap:
        assert "".join(text[start:end] for start, end, _ in spans) == text
    if all(len(tokenizer.encode(text, parse_special=p)) + added <= limit for p in (False, True)):
        assert len(spans) == 1


@pytest.mark.parametrize("name", ["byte-level", *slow("qwen3", "gpt2", "smollm2")])
def test_a_piece_that_is_not_encoded_again_has_its_exact_count(subject, name, monkeypatch):
    tokenizer, count = subject(name)
    assert tokenizer.file_kind.splits_at_word_ends
    rng = random.Random(0)
    # NFC shortens the first of these and lengthens the second, so the length may stay the same.
    unnormalized = ["e\u0301", "\u0958"]
    normalized = [each for each in FRAGMENTS if unicodedata.is_normalized("NFC", f"a{each}")]
    # SmolLM2 has no token for the byte 4, and drops it.
    normalized += ["it's", "'", "1234", ", ", ".", "(", "Жук", "\x04"]
    batch = []
    for fragments in [normalized, FRAGMENTS, [*unnormalized, "mill ", "a, "]] * 15:
        batch.append("".join(rng.choices(fragments, k=rng.randrange(20, 200))))

    for limit in (16, 61):
        splitter = Splitter(tokenizer, limit, parse_special=True)
        spans_of_texts = splitter.split(batch)
        for text, spans in zip(batch, spans_of_texts, strict=True):
            for start, end, tokens in spans:
                assert tokens == count(text[start:end]) <= limit
        with monkeypatch.context() as patch:
            patch.setattr(tokenizer.file_kind, "splits_at_word_ends", False)
            assert splitter.split(batch) == spans_of_texts


def test_prose_is_encoded_little_more_than_once(subject):
    tokenizer, _ = subject("byte-level")
    text = prose(20_000)
    tokenizer.take_report()
    assert len(spans_of(tokenizer, text, 1024)) > 10
    assert tokenizer.take_report().text_bytes < 1.5 * len(text)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("overlap", [0, 10])
def test_texts_in_one_batch_get_the_pieces_that_they_get_alone(subject, name, overlap):
    tokenizer, _ = subject(name)
    rng = random.Random(0)
    batch = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 150))) for _ in range(20)]
    alone = [spans_of(tokenizer, text, 40, overlap=overlap) for text in batch]
    assert Splitter(tokenizer, 40, overlap=overlap).split(batch) == alone


def test_texts_in_one_batch_share_their_calls_to_the_tokenizer(subject, monkeypatch):
    tokenizer, _ = subject("byte-level")
    encode_batch = Mock(wraps=tokenizer.encode_batch)
    monkeypatch.setattr(tokenizer, "encode_batch", encode_batch)
    spans_of_texts = Splitter(tokenizer, 50).split([prose(500, seed) for seed in range(30)])
    assert encode_batch.call_count < sum(map(len, spans_of_texts)) / 5


def test_a_limit_too_small_is_blamed_on_the_first_text_that_it_fails(subject):
    tokenizer, _ = subject("byte-level")
    # The last text's search fails many rounds before that of the middle one.
    batch = ["the mill", prose(30) + "🦉", "🐈"]
    with pytest.raises(LimitTooSmallError, match="🦉") as raised:
        Splitter(tokenizer, 3).split(batch)
    assert raised.value.text_index == 1


def test_rare_characters_rejoin_at_a_limit_of_five(subject):
    tokenizer, count = subject("gpt2")
    pieces = pieces_of(tokenizer, "龘🦉" * 20, 5)
    assert "".join(pieces) == "龘🦉" * 20
    assert max(map(count, pieces)) <= 5


@pytest.mark.parametrize("name", [*TINY, "gpt2"])
def test_text_without_lines_or_sentences_is_cut_at_words(subject, name):
    tokenizer, count = subject(name)
    pieces = pieces_of(tokenizer, "nop " * 300, 16)
    assert "".join(pieces) == "nop " * 300
    assert max(map(count, pieces)) <= 16
    assert {word for piece in pieces for word in piece.split()} == {"nop"}


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ("\n\n", "\n"),
        ("\r\n\r\n", "\r\n"),
        ("\n", ". "),
        ("\r\n", ". "),
        ('?" ', " "),
        ("。", "，"),
        ("！」", " "),
        ("। ", " "),
        (" ", "/"),
        (" ", "\xa0"),
        ("、", ""),
        ("/", ""),
    ],
)
def test_a_better_boundary_wins_over_a_later_one(subject, better, worse):
    tokenizer, _ = subject("tiny-nano")
    first = "X" * 225 + better
    assert pieces_of(tokenizer, first + "X" * 5 + worse + "X" * 100, 240)[0] == first


def test_an_abbreviation_is_no_sentence_end(subject):
    first = "X" * 222 + ". "
    assert pieces_of(subject("tiny-nano")[0], first + "X e.g. x" + "X" * 100, 240)[0] == first


def test_a_boundary_far_from_the_limit_is_passed_over(subject):
    pieces = pieces_of(subject("tiny-nano")[0], "X" * 100 + "\n\n" + "X" * 300, 240)
    assert len(pieces[0]) == 240


@pytest.mark.parametrize(
    "cluster", ["e\u0301\u0323", "👩‍👩‍👧", "🇫🇷", "\r\n", " \u0301", "।\u0301", "क्षि"]
)
@pytest.mark.parametrize(("limit", "overlap"), [(21, 0), (21, 8), (203, 0), (203, 151)])
def test_grapheme_clusters_stay_whole(subject, cluster, limit, overlap):
    text = cluster * 200
    gaps = {0, *accumulate(map(len, regex.findall(r"\X", text)))}
    spans = spans_of(subject("tiny-nano")[0], text, limit, overlap=overlap)
    assert len(spans) > 1
    assert {edge for start, end, _ in spans for edge in (start, end)} <= gaps


def test_a_cluster_longer_than_the_limit_is_cut_between_its_characters(subject):
    text = "a" + "\u0301" * 500
    pieces = pieces_of(subject("tiny-nano")[0], text, 200)
    assert list(map(len, pieces)) == [200, 200, 101]


@pytest.mark.parametrize("name", TINY)
def test_a_cut_moves_to_avoid_a_tiny_last_piece(subject, name):
    tokenizer, count = subject(name)
    text = prose(400)
    limit = count(text) - 2
    _, last = pieces_of(tokenizer, text, limit)
    assert limit // 12 <= count(last) <= limit // 4


@pytest.mark.parametrize("name", TINY)
def test_overlap_is_near_what_was_asked_and_starts_at_a_word(subject, name):
    tokenizer, count = subject(name)
    text = prose(1500)
    spans = spans_of(tokenizer, text, 200, overlap=40)
    assert len(spans) > 5
    for before, after in pairwise(spans):
        assert 33 <= count(text[after.start : before.end]) - count("") <= 40
        assert text[after.start - 1] == " "


@pytest.mark.parametrize("name", ["sentencepiece-lossy", "word-piece"])
def test_pieces_stay_full_where_a_tokenizer_swallows_long_runs(subject, name):
    tokenizer, count = subject(name)
    text = "".join(prose(70, seed) + (" " if seed % 2 else "Ж") * 3000 for seed in range(30))
    pieces = pieces_of(tokenizer, text, 300)
    assert "".join(pieces) == text
    assert len(pieces) > 5
    assert all(260 <= count(piece) <= 300 for piece in pieces[:-2])


def test_parse_special_counts_a_special_token_as_one(subject):
    tokenizer, _ = subject("byte-level")
    assert len(spans_of(tokenizer, "</s>" * 8, 8, parse_special=True)) == 1
    assert len(spans_of(tokenizer, "</s>" * 8, 8)) > 1


@pytest.mark.parametrize(
    ("name", "limit", "options", "message"),
    [
        ("byte-level", 3, {}, r"too small for the one character '🦉' \(U\+1F989\).*Raise it to 4 "),
        ("byte-level", 5, {"reserve": 2, "overlap": 1}, "Raise it to 6 "),
        ("byte-level", 8, {"overlap": 8}, "--overlap 8 must be below the limit"),
        ("word-piece", 8, {"overlap": 6}, "2 that the tokenizer adds, leaves 6 tokens"),
        ("word-piece", 8, {"reserve": 6}, "leaves no room"),
        ("byte-level", 0, {}, "--max-tokens must be at least 1"),
        ("byte-level", 8, {"overlap": -1}, "--overlap must be at least 0"),
        ("byte-level", 8, {"reserve": -1}, "--reserve must be at least 0"),
    ],
)
def test_impossible_limits_are_explained(subject, name, limit, options, message):
    with pytest.raises(TokenmillError, match=message):
        spans_of(subject(name)[0], "the mill 🦉 turns", limit, **options)


@pytest.mark.parametrize("unit", ["mov eax 1 ", "moveax1", "。", " ", "🇫🇷"])
def test_a_long_text_is_encoded_only_a_few_times_over(subject, unit):
    tokenizer, _ = subject("byte-level")
    text = unit * (100_000 // len(unit.encode()))
    tokenizer.take_report()
    assert len(spans_of(tokenizer, text, 1024)) > 10
    assert tokenizer.take_report().text_bytes < 5 * len(text.encode())


def test_real_documents_give_full_pieces(subject, data):
    tokenizer, count = subject("qwen3")
    documents = [(data / "text/en_war_and_peace.txt").read_bytes().decode()[:300_000]]
    for file in ("zh_d2l_book.jsonl", "multilingual_udhr.jsonl"):
        lines = (data / "text" / file).read_bytes().splitlines()
        documents += [r.get("text") or r["content"] for r in map(json.loads, lines[::4])]
    full = []
    for text in documents:
        pieces = pieces_of(tokenizer, text, 4096)
        assert "".join(pieces) == text
        full += map(count, pieces[:-1])
    assert len(full) > 50
    assert max(full) <= 4096
    assert mean(full) >= 0.95 * 4096
