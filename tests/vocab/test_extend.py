import json
import random
import re
import shutil

import pytest
import sentencepiece
import tokenizers
from helpers import run_cli, stock_tokenizer, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import vocab
from tokenmill.core.errors import TokenmillError
from tokenmill.listings import x86
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files.spec import load_spec
from tokenmill.vocab import gate
from tokenmill.vocab.extension.base import BaseTokenizer
from tokenmill.vocab.extension.checks import check_extension

BOTH = pytest.mark.parametrize("kind", ["bpe", "spm"])


def extend(base, inputs, output, **options):
    return vocab.extend(base, inputs, output, **{"check_transformers": False, **options})


def ids(tokenizer, texts):
    return [each.ids for each in tokenizer.encode_batch(texts, add_special_tokens=False)]


def new_tokens(folder):
    return json.loads((folder / "extension.json").read_text())["new_tokens"]


def corpus_of(folder, *texts):
    return write_jsonl(folder / "corpus.jsonl", [{"text": text} for text in texts])


@BOTH
def test_assembly_shrinks_and_prose_keeps_its_ids(files, extended, kind, listings, prose):
    base, new = stock_tokenizer(files / kind), stock_tokenizer(extended[kind])
    assert new.get_vocab_size() == base.get_vocab_size() + 150
    assert base.get_vocab().items() <= new.get_vocab().items()
    assert ids(new, prose) == ids(base, prose)
    assert new.decode_batch(ids(new, listings)) == listings
    # Without a gate, a base this small has few pairs that could only be assembly.
    most = {"bpe": 0.5, "spm": 0.9}[kind]
    assert sum(map(len, ids(new, listings))) < most * sum(map(len, ids(base, listings)))
    assert [Tokenizer.load(extended[kind]).encode(text) for text in listings[:1]] == ids(
        new, listings[:1]
    )


@BOTH
def test_the_record_says_how_each_token_splits_in_the_base(files, extended, kind):
    base, new = stock_tokenizer(files / kind), stock_tokenizer(extended[kind])
    assert any("\n" in new.decode([each["id"]]) for each in new_tokens(extended[kind]))
    for each in new_tokens(extended[kind]):
        assert new.id_to_token(each["id"]) == each["token"]
        assert base.decode(each["base_ids"]) == new.decode([each["id"]])
        text = re.sub("<0x(..)>", lambda found: chr(int(found[1], 16)), each["token"])
        assert [token.id for token in new.model.tokenize(text)] == [each["id"]]


PIECES = ["mov    ", "%rax", ",", "%r", "bp", "\n", " ", "ret", "0x", "1", "(", ")", "é", "<0x0A>"]


@given(st.lists(st.sampled_from([*PIECES, "<func0>:", "\t", "\r"])).map("".join))
def test_both_sentencepiece_files_agree(extended, text):
    model = sentencepiece.SentencePieceProcessor(
        model_file=str(extended["spm"] / "tokenizer.model")
    )
    new = stock_tokenizer(extended["spm"])
    assert [model.encode(text)] == ids(new, [text])
    assert model.decode(model.encode(text)) == new.decode(model.encode(text)) == text
    converted = load_spec(BaseTokenizer(Tokenizer.load(extended["spm"] / "tokenizer.model")).spec)
    assert converted.encode(text).ids == model.encode(text)


@pytest.mark.parametrize("pre_tokenizer", [None, {"type": "Sequence", "pretokenizers": []}])
def test_a_gate_needs_a_pre_tokenizer(pre_tokenizer):
    with pytest.raises(TokenmillError, match="pre-tokenizer is missing"):
        gate.add_gate(pre_tokenizer, gate.line_regex("ret"), indented=False)


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "deepseek", "qwen3"])
def test_the_gate_cuts_other_text_as_before(real_tokenizer, name):
    stages = json.loads((real_tokenizer(name) / "tokenizer.json").read_bytes())["pre_tokenizer"]
    regex = gate.line_regex(x86.LINE_PATTERN)
    model = {"type": "BPE", "vocab": {}, "merges": []}
    before, after = (
        load_spec({"model": model, "pre_tokenizer": each}).pre_tokenizer
        for each in (stages, gate.add_gate(stages, regex, indented=False))
    )
    matches, rng = gate.line_matcher(regex), random.Random(0)
    pieces = [*PIECES, "'s", "²", "中", "  ", "\r\n", "7ret\n", "\u3000", "nop\n"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=8))
        if not any(matches(line + "\n") for line in text.split("\n")[:-1]):
            assert after.pre_tokenize_str(text) == before.pre_tokenize_str(text)
    assert len(after.pre_tokenize_str("mov    %rsp,%rbp\njne    11a0 <f+0x2>\nret\n")) == 3


@pytest.mark.parametrize(
    "line",
    ["else", "return 0x10", "case 0x10:", "call me (later)", "printf %s", "add 5 <b>x", "x"],
)
def test_lines_of_c_and_prose_do_not_open_the_gate(line):
    assert not gate.line_matcher(gate.line_regex(x86.LINE_PATTERN))(line + "\n")


def test_new_merges_rank_below_the_old(tmp_path):
    old = {"a": 0, "b": 1, "c": 2, "ab": 3}
    base = tokenizers.Tokenizer(tokenizers.models.BPE(old, [("a", "b")]))
    base.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    base.decoder = tokenizers.decoders.ByteLevel()
    base.save(str(tmp_path / "base.json"))
    corpus = corpus_of(tmp_path, *["bc"] * 9, *["abc"] * 5)
    extend(tmp_path / "base.json", corpus, tmp_path / "out", new_tokens=2, val=0)
    merges = json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["merges"]
    assert merges == [["a", "b"], ["b", "c"], ["ab", "c"]]
    assert ids(stock_tokenizer(tmp_path / "out"), ["ab", "bc", "abc"]) == [[3], [4], [5]]


def test_a_byte_level_base_is_extended_in_its_own_alphabet(files, tmp_path, caplog):
    summary = extend(
        files / "bpe", corpus_of(tmp_path, "vpxor " * 500), tmp_path / "out", new_tokens=50
    )
    assert stock_tokenizer(tmp_path / "out").encode(" vpxor").tokens == ["Ġvpxor"]
    assert f"only {summary.new_tokens} of the 50" in caplog.text
    assert summary.held_out is None


def test_a_file_labelled_llama_is_used_as_written(files, tmp_path):
    transformers = pytest.importorskip("transformers")
    base = shutil.copytree(files / "bpe", tmp_path / "base")
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "eos_token": "<|endoftext|>",
        "bos_token": "<|bos|>",
        "add_bos_token": True,
        "chat_template": "{{ messages[0].content }}{{ eos_token }}",
    }
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    summary = vocab.extend(base, files / "asm.jsonl", tmp_path / "out", new_tokens=60, domain="asm")
    assert summary.checked_with == ["tokenizers", "transformers"]
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    text = "push the frame\npush   %rbp\n"
    own = Tokenizer.load(tmp_path / "out")
    start = transformers.AutoTokenizer.from_pretrained(base).encode("")
    assert auto.encode(text) == [*start, *own.encode(text)]
    assert auto.decode(auto.encode(text)[len(start) :]) == text
    chat = auto.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == "a<|endoftext|>"


@BOTH
def test_added_tokens_above_the_model_keep_their_ids(files, tmp_path, kind):
    folder = shutil.copytree(files / kind, tmp_path / "base")
    base = stock_tokenizer(folder)
    base.add_special_tokens(["<|turn|>"])
    base.enable_truncation(16)
    base.save(str(folder / "tokenizer.json"))
    config = {
        "added_tokens_decoder": {base.get_vocab_size(): {"content": "<|x|>", "special": True}}
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    summary = extend(folder, files / "asm.jsonl", tmp_path / "out", new_tokens=20, domain="asm")
    new = stock_tokenizer(tmp_path / "out")
    assert new.token_to_id("<|turn|>") == base.token_to_id("<|turn|>")
    assert new.token_to_id("<|x|>") == base.get_vocab_size() == summary.base_vocab_size - 1
    assert new.truncation is None


@BOTH
def test_chinese(files, tmp_path, kind):
    rng = random.Random(0)
    words = ["深度", "学习", "模型", "神经网络", "，", "。"]
    texts = ["".join(rng.choices(words, k=50)) for _ in range(100)]
    summary = extend(files / kind, corpus_of(tmp_path, *texts), tmp_path / "out", new_tokens=40)
    new = stock_tokenizer(tmp_path / "out")
    assert summary.held_out.saving > 0.7
    assert new.decode_batch(ids(new, texts)) == texts
    assert not any("。" in (text := new.decode([i])) and "度" in text for i in range(1000))


@BOTH
def test_a_guard_keeps_its_text_unchanged(files, tmp_path, kind):
    corpus = corpus_of(tmp_path, "zebra quagga 中文 " * 99)
    (tmp_path / "guard.txt").write_text("a zebra 中")
    extend(files / kind, corpus, tmp_path / "open", new_tokens=30)
    extend(files / kind, corpus, tmp_path / "guarded", new_tokens=30, guard=tmp_path / "guard.txt")
    base, unguarded, guarded = map(
        stock_tokenizer, (files / kind, tmp_path / "open", tmp_path / "guarded")
    )
    assert (
        ids(guarded, ["a zebra 中"]) == ids(base, ["a zebra 中"]) != ids(unguarded, ["a zebra 中"])
    )
    assert ids(guarded, ["a quagga"]) != ids(base, ["a quagga"])


@BOTH
def test_keep_digits(files, extended, tmp_path, kind):
    def digits_in(folder):
        texts = stock_tokenizer(folder).decode_batch([[each["id"]] for each in new_tokens(folder)])
        return any(map(str.isdigit, "".join(texts)))

    extend(
        files / kind, files / "asm.jsonl", tmp_path, new_tokens=50, domain="asm", keep_digits=True
    )
    assert digits_in(extended[kind])
    assert not digits_in(tmp_path)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_line_pattern_with_indented_lines(files, tmp_path, prose, end):
    log = f"INFO [db] request done{end}    at pool.get(Pool.java){end}"
    pattern = r"^(?P<level>INFO|WARN) .*$|^ +at [^ ]+\)$"
    summary = extend(
        files / "bpe",
        corpus_of(tmp_path, log * 50),
        tmp_path / "o",
        new_tokens=99,
        line_pattern=pattern,
    )
    base, new = stock_tokenizer(files / "bpe"), stock_tokenizer(tmp_path / "o")
    assert summary.line_coverage == 1
    assert len(new.encode(f"note{end}{log}").ids) <= len(base.encode(f"note{end}").ids) + 4
    assert ids(new, [*prose, "the request done\n"]) == ids(base, [*prose, "the request done\n"])


@BOTH
def test_an_extension_can_be_extended(files, extended, tmp_path, kind, prose):
    summary = extend(extended[kind], files / "asm.jsonl", tmp_path, new_tokens=30, domain="asm")
    assert summary.new_tokens == 30
    assert ids(stock_tokenizer(tmp_path), prose) == ids(stock_tokenizer(files / kind), prose)


def test_the_saving_is_measured_on_text_that_was_not_learnt_from(files, tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("bcdfghjklmnpqvwxz", k=12)) for _ in range(60)]
    corpus = corpus_of(tmp_path, *(f" {word}" * 20 for word in words))
    summary = extend(files / "bpe", corpus, tmp_path / "out", new_tokens=1000, val=0.3)
    unlearnt = [
        word for word in words if len(stock_tokenizer(tmp_path / "out").encode(f" {word}").ids) > 1
    ]
    assert summary.held_out.bytes == len(unlearnt) * 13 * 20 > 0


def test_the_check_catches_files_that_disagree(files, extended, listings, tmp_path):
    folder = shutil.copytree(extended["spm"], tmp_path / "broken")
    shutil.copy(files / "spm/tokenizer.model", folder)
    with pytest.raises(TokenmillError, match="sentencepiece and tokenizers give different ids"):
        check_extension(
            folder, BaseTokenizer(Tokenizer.load(files / "spm")), listings, transformers=False
        )


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ("unigram", {}, "no merges to continue"),
        ("bpe", {"domain": "asm"}, "0% of the lines match"),
        ("bpe", {"line_pattern": "("}, "not a regular expression"),
        ("bpe", {"line_pattern": "the"}, "has to match a whole line"),
        ("bpe", {"line_pattern": ".*", "domain": "asm"}, "only one"),
        ("bpe", {"new_tokens": 0}, "--new-tokens"),
    ],
)
def test_mistakes_are_named_and_write_nothing(files, tmp_path, base, options, message):
    with pytest.raises(TokenmillError, match=message):
        extend(
            files / base, files / "prose.jsonl", tmp_path / "out", **{"new_tokens": 9, **options}
        )
    assert not list(tmp_path.iterdir())


def test_the_command_repeats_the_function(files, extended, tmp_path):
    options = ["--new-tokens", 150, "--domain", "asm", "--no-check-transformers", "--json"]
    done = run_cli(
        "tokenizer", "extend", files / "bpe", files / "asm.jsonl", "-o", tmp_path, *options
    )
    assert json.loads(done.stdout)["held_out"]["saving"] > 0.5
    assert Tokenizer.load(tmp_path).files == Tokenizer.load(extended["bpe"]).files


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "smollm2", "deepseek", "qwen3", "llama"])
def test_real_bases(real_tokenizer, data, files, tmp_path, listings, name):
    transformers = pytest.importorskip("transformers")
    vocab.extend(real_tokenizer(name), files / "asm.jsonl", tmp_path, new_tokens=200, domain="asm")
    base, new = Tokenizer.load(real_tokenizer(name)), Tokenizer.load(tmp_path)
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (new.prefix_ids, new.eos_id) == (base.prefix_ids, base.eos_id)
    assert auto.chat_template == base.chat_template
    assert auto(listings).input_ids == [base.prefix_ids + new.encode(text) for text in listings]
    assert len(new.encode_batch(listings).ids) < 0.4 * len(base.encode_batch(listings).ids)
    novel = (data / "text/en_war_and_peace.txt").read_text()[:300_000]
    assert new.encode(novel) == base.encode(novel)


def test_added_tokens_that_cut_the_lines_are_named(files, tmp_path, caplog):
    base = stock_tokenizer(files / "bpe")
    base.add_tokens(["   "])
    base.save(str(tmp_path / "base.json"))
    extend(tmp_path / "base.json", files / "asm.jsonl", tmp_path / "o", new_tokens=2, domain="asm")
    assert "added tokens, such as '   '" in caplog.text
