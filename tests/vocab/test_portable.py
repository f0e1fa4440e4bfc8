"""`extend --portable`, `--keep-constants` and `--special`."""

import json
import random
import re

import pytest
import tokenizers
from helpers import stock_tokenizer, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tokenmill import vocab
from tokenmill.core.errors import TokenmillError
from tokenmill.listings import x86
from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab import gate
from tokenmill.vocab.extension import portable
from tokenmill.vocab.overlaps import AddedTokenIndex

FORMS = {"gated": ("bpe", False), "pieces": ("spm", False), "portable": ("bpe", True)}
CONSTANTS = re.compile(r"(?m)\$0x(\w+)|^lea +0x(\w+)\(%rdi|^\.LC\d+: \.\w+( .*)")
C = """int cmp    = n%esize + x%rsize;\n#define add    0x10\nreturn secret\n\tcase 0x10:
default:\nprintf("%si,%dl test   %d", a);\nleave\nret\nv.L1 = call   (0);\n"""


def extend(base, inputs, output, **options):
    return vocab.extend(base, inputs, output, check_transformers=False, **options)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def listed(folder):
    return json.loads((folder / "extension.json").read_text())["new_tokens"]


def labelled(rng, largest):
    def line():
        value, label = f"{rng.randrange(largest):#x}", f".L{rng.randint(1, 4)}"
        place = f"-{4 * rng.randint(1, 6):#x}(%rbp)"
        return rng.choice(
            [
                f"add    ${value},%eax",
                f"movl   ${value},{place}",
                f"mov    {place},%eax",
                f"mov    {rng.randint(1, 32):#x}(%rdi),%rax",
                f"lea    {value}(%rdi),%eax",
                f"jle    {label}",
                f"{label}:",
                "xor    %eax,%eax",
                "mulsd  .LC1(%rip),%xmm0",
                "mov    table+0x8(%rip),%rax",
                "call   <puts>",
            ]
        )

    table = ",".join(f".L{rng.randint(1, 4)}" for _ in range(3))
    data = [f".LC1: .double 2.{rng.randrange(largest)}", '.LC2: .string "hi\\n"']
    data += [f".LC3: .long {table}"] * (largest > 9)
    return "\n".join(["<func0>:", *(line() for _ in range(20)), "ret", *data, ""])


@pytest.fixture(scope="module", autouse=True)
def little_general_text():
    """Measuring all of it with a tiny base would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenmill.vocab.measures.general_text", lambda: ["Some prose.\n"])
        yield


@pytest.fixture(scope="module")
def added(files, tmp_path_factory, little_general_text):
    folder = tmp_path_factory.mktemp("portable")
    options = {"domain": "asm", "portable": True, "special": ["<|asm|>"]}
    extend(files / "bpe", files / "asm.jsonl", folder, new_tokens=150, **options)
    return folder


def test_portable_tokens_leave_the_base_as_it_is(files, added, listings, prose):
    old, new = (json.loads((f / "tokenizer.json").read_text()) for f in (files / "bpe", added))
    assert (new["model"], new["pre_tokenizer"]) == (old["model"], old["pre_tokenizer"])
    base, new = stock_tokenizer(files / "bpe"), stock_tokenizer(added)
    assert new.get_vocab_size() == base.get_vocab_size() + 151
    for text in (*prose, C):
        assert encode(new, text).ids == encode(base, text).ids
    text = "".join(listings)
    assert new.decode(encode(new, text).ids) == text
    assert len(encode(new, text)) < 0.3 * len(encode(base, text))
    *learnt, special = listed(added)
    assert {each["id"] for each in learnt} <= set(encode(new, text).ids)
    for each in learnt:
        assert new.token_to_id(each["token"]) == each["id"]
        assert base.decode(each["base_ids"]) == each["token"]
    assert (special["token"], special["special"]) == ("<|asm|>", True)


def longest_first(text, tokens):
    """Where llama.cpp finds `tokens`: it cuts out each in turn, in the order given."""
    found = set()
    for token in tokens:
        found |= {each.span() for each in re.finditer(re.escape(token), text)}
        text = text.replace(token, "\0" * len(token))
    return found


def assert_cut_alike(tokenizer, tokens, text):
    encoding = encode(tokenizer, text)
    matched = {
        span
        for span, token in zip(encoding.offsets, encoding.tokens, strict=True)
        if token in tokens
    }
    by_length = sorted(tokens, key=len)
    assert longest_first(text, by_length[::-1]) == matched
    assert longest_first(text, sorted(by_length, key=len, reverse=True)) == matched


def test_every_matcher_cuts_any_two_tokens_that_overlap_alike(added):
    new, own = stock_tokenizer(added), Tokenizer.load(added)
    tokens = {token.content for token in new.get_added_tokens_decoder().values()}
    texts = sorted(
        {a + b[n:] for a in tokens for b in tokens for n in range(1, len(b)) if a.endswith(b[:n])}
    )
    assert len(texts) > 20
    text = "\t".join(texts)
    assert_cut_alike(new, tokens, text)
    assert own.encode(text, parse_special=True) == own.encode(text) == encode(new, text).ids
    assert own.take_report().name == "fastokens"


@given(st.lists(st.text("abc", min_size=2, max_size=5), unique=True), st.text("abc", min_size=20))
def test_tokens_without_conflicts_are_cut_alike_in_any_text(offered, text):
    index = AddedTokenIndex()
    tokens = []
    for token in offered:
        if not any(index.conflicts(token.encode())):
            index.add(token.encode())
            tokens.append(token)
    matcher = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    matcher.add_tokens(tokens)
    assert_cut_alike(matcher, set(tokens), text + "".join(offered))


@pytest.mark.parametrize("parse_special", [False, True])
def test_in_a_chat_they_are_text_and_swallow_no_marker(added, listings, tmp_path, parse_special):
    template = "{% for m in messages %}<|bos|>{{ m.content }}<|endoftext|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template + "{{ '<|bos|>' if add_generation_prompt }}")
    question, answer = listings[0] + "call   1030 ", listings[1]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    tokenmill.sft(
        write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}]),
        added,
        tmp_path / "out",
        template=tmp_path / "t.jinja",
        seq_len=512,
        val=0,
        workers=1,
        parse_special=parse_special,
    )
    row, new = tokenmill.open_dataset(tmp_path / "out")[0], stock_tokenizer(added)
    whole = encode(new, f"<|bos|>{question}<|endoftext|><|bos|>{answer}<|endoftext|>").ids
    assert row.ids[: len(whole)].tolist() == whole
    assert row.ids[row.loss_mask > 0].tolist() == encode(new, answer + "<|endoftext|>").ids


def test_a_dataset_in_the_bases_ids_is_not_taken_for_the_extensions(files, added):
    assert not Tokenizer.load(added).has_ids_of(Tokenizer.load(files / "bpe"))


@pytest.mark.parametrize("form", FORMS)
def test_unseen_constants_of_a_labelled_listing_stay_in_base_tokens(files, prose, tmp_path, form):
    rng, (kind, is_portable) = random.Random(0), FORMS[form]
    corpus = write_jsonl(tmp_path / "in.jsonl", [{"asm": labelled(rng, 9)} for _ in range(100)])
    options = {"domain": "asm", "portable": is_portable, "keep_constants": True}
    summary = extend(files / kind, corpus, tmp_path / "out", new_tokens=120, **options)
    assert summary.line_coverage == 1
    base, new = stock_tokenizer(files / kind), stock_tokenizer(tmp_path / "out")
    assert encode(new, "".join(prose)).ids == encode(base, "".join(prose)).ids
    text = "".join(labelled(rng, 0x120) for _ in range(60))
    kept = {at for found in CONSTANTS.finditer(text) for at in range(*found.span(found.lastindex))}
    encoding = encode(new, text)
    spans = [
        s
        for s, i in zip(encoding.offsets, encoding.ids, strict=True)
        if i >= summary.base_vocab_size
    ]
    assert not [text[a:b] for a, b in spans if kept.intersection(range(a, b))]
    assert len(encoding) < (0.9 if form == "pieces" else 0.5) * len(encode(base, text))
    if is_portable:
        assert encode(new, "add    $0x1f,%eax\n").tokens == ["add    $0x", "1", "f", ",%eax\n"]
        assert len(encode(new, "mov    -0x14(%rbp),%eax\n")) == 1


@pytest.mark.parametrize(
    "line",
    [
        "call   *handler(%rip)",
        "jmp    <free>",
        "mov    $.LC1+0x4,%edi",
        "push   $.LC2",
        "mov    table-0x8(,%rax,4),%eax",
        "mov    stdout@GOTPCREL(%rip),%rax",
        "add    %edi,Counter(%rip)",
        ".LC5: .quad 0x8000000000000000,0x0",
    ],
)
def test_the_domain_takes_labelled_lines(line):
    assert gate.line_matcher(gate.line_regex(x86.LINE_PATTERN))(line + "\n")


def log(rng, users):
    return "".join(
        f"INFO [db.pool] the request of user={rng.choice(users)} was done in {rng.randrange(3)}ms\n"
        for _ in range(10)
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_pattern_names_what_stays_in_another_domain(files, prose, tmp_path, form):
    rng, (kind, is_portable) = random.Random(0), FORMS[form]
    texts = [log(rng, ["qzx", "xqj", "zzq"]) for _ in range(20)]
    corpus = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    options = {"line_pattern": "INFO .*", "portable": is_portable, "new_tokens": 60}
    extend(files / kind, corpus, tmp_path / "all", **options)
    extend(files / kind, corpus, tmp_path / "kept", keep_pattern=r"(?<=user=)\w+", **options)
    base, merged, kept = map(stock_tokenizer, (files / kind, tmp_path / "all", tmp_path / "kept"))

    def name_ids(tokenizer):
        encoding = encode(tokenizer, texts[0])
        places = [at for f in re.finditer("user=", texts[0]) for at in range(f.end(), f.end() + 3)]
        return [encoding.ids[encoding.char_to_token(at)] for at in places]

    assert name_ids(kept) == name_ids(base) != name_ids(merged)
    assert len(encode(kept, texts[0])) < 0.3 * len(encode(base, texts[0]))
    if is_portable:
        general = "".join(prose) + "the request of a user was done in time\n"
        assert encode(merged, general).ids == encode(base, general).ids


def test_a_token_that_fits_a_held_out_constant_is_warned_of(files, tmp_path, caplog):
    texts = [f"zq{n} zq id={'7' if n else 'zq'}\n" * 9 for n in range(4)]
    corpus = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    warned = set()
    for seed in range(6):
        caplog.clear()
        options = {"keep_pattern": r"(?<=id=)\w+", "val": 0.5, "seed": seed, "new_tokens": 1}
        extend(files / "bpe", corpus, tmp_path / str(seed), **options)
        covered = any(each["token"] == "zq" for each in listed(tmp_path / str(seed)))
        assert ("--keep-constants should keep unchanged" in caplog.text) == covered
        warned.add(covered)
    assert warned == {True, False}


def test_a_guard_and_a_thinned_corpus(files, listings, tmp_path, monkeypatch):
    monkeypatch.setattr(portable, "_MAX_SAMPLED_CHARACTERS", 4000)
    guarded = "The frame is saved by push   %rbp\n"
    (tmp_path / "guard.txt").write_text(guarded)
    options = {"domain": "asm", "portable": True, "guard": tmp_path / "guard.txt"}
    summary = extend(files / "bpe", files / "asm.jsonl", tmp_path / "o", new_tokens=40, **options)
    assert summary.held_out.saving > 0.5
    assert (
        encode(stock_tokenizer(tmp_path / "o"), guarded).ids
        == encode(stock_tokenizer(files / "bpe"), guarded).ids
    )


def test_a_portable_extension_can_be_extended(files, added, listings, tmp_path):
    extend(added, files / "asm.jsonl", tmp_path, new_tokens=30, domain="asm", portable=True)
    new, text = stock_tokenizer(tmp_path), "".join(listings[:40])
    assert len(encode(new, text)) < len(encode(stock_tokenizer(added), text))
    assert_cut_alike(new, {t.content for t in new.get_added_tokens_decoder().values()}, text)


@pytest.mark.parametrize("kind", ["bpe", "spm"])
def test_special_tokens_follow_the_learnt_ones(files, tmp_path, kind):
    options = {"new_tokens": 5, "domain": "asm", "special": ["<|asm|>", "<|c|>", "<|asm|>"]}
    summary = extend(files / kind, files / "asm.jsonl", tmp_path, **options)
    last = summary.base_vocab_size + 6
    assert (summary.special_tokens, summary.vocab_size) == (["<|asm|>", "<|c|>"], last + 1)
    assert [each.get("special") for each in listed(tmp_path)] == [None] * 5 + [True] * 2
    assert encode(stock_tokenizer(tmp_path), "<|asm|><|c|>").ids == [last - 1, last]
    assert last not in Tokenizer.load(tmp_path).encode("<|c|>")
    if kind == "spm":
        assert Tokenizer.load(tmp_path / "tokenizer.model").token_to_id("<|c|>") == last


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"portable": True}, "Give --domain asm, or --line-pattern"),
        ({"keep_constants": True}, "name them with --keep-pattern"),
        ({"keep_pattern": "("}, "--keep-pattern is not a regular expression"),
        ({"special": "<|bos|>"}, "has '<|bos|>' already"),
        ({"special": ["x"]}, "two characters or more"),
        ({"special": ["<é>"]}, "decode --special"),
    ],
)
def test_mistakes_are_named_and_write_nothing(files, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=re.escape(message)):
        extend(files / "bpe", files / "asm.jsonl", tmp_path / "out", new_tokens=9, **options)
    assert not list(tmp_path.iterdir())
