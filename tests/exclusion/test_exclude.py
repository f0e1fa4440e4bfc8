import json
import random

import pytest
from corpora import all_rows, sentences, write_texts
from helpers import read_jsonl, run_cli, write_jsonl

import tokenmill
from tokenmill import TokenmillError
from tokenmill.build.shard_writer import ShardWriter

EXCLUDED = "in a test set"
QUESTIONS = [
    "A baker sells twelve loaves on Monday and twice as many on Tuesday. How many is that in all?",
    "Two trains leave Hull at noon, one going north and one going south. When do they meet?",
    "What is the capital of Peru?",
    "小明有十五个苹果，他给了小红三个，又买了七个，现在他有多少个苹果？",
]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture
def exam(tmp_path):
    return write_jsonl(tmp_path / "exam.jsonl", [{"q": q, "a": "yes"} for q in QUESTIONS])


@pytest.fixture
def corpus(tmp_path):
    texts = sentences(200)
    texts[4], texts[150] = f"Quiz: {QUESTIONS[1].upper()}", f"{QUESTIONS[3]} {QUESTIONS[1]}"
    return write_texts(tmp_path / "corpus.jsonl", texts)


def left_out(folder):
    listed = read_jsonl(folder / "rejected.jsonl")
    return {each["line"]: each["detail"] for each in listed if each["reason"] == EXCLUDED}


def stored(folder):
    splits = (tokenmill.open_dataset(folder, split) for split in ("train", "val"))
    return sorted(each.ids.tolist() for split in splits for each in split.documents())


def test_the_dataset_is_that_of_the_other_records(tiny, corpus, exam, tmp_path):
    other, out = tmp_path / "<b>.txt", tmp_path / "o"
    other.write_text("Which river runs through the middle of Prague?\n")
    arguments = ["--exclude", exam, "--exclude", other, "--strict", "--max-rejected", 0, "--json"]
    summary = json.loads(run_cli("pretrain", corpus, "-t", tiny, "-o", out, *arguments).stdout)
    assert (summary["records"]["left_out"], summary["records"]["rejected"]) == (2, 0)
    found = [(s["items"], s["found"], s["share"], s["records"]) for s in summary["test_sets"]]
    assert found == [(4, 2, 0.5, 2), (1, 0, 0, 0)]
    shared = f'{exam}, line 2: "{" ".join(QUESTIONS[1].split()[:13])}"'
    assert left_out(out) == {5: shared, 151: f'{shared}; {exam}, line 4: "{QUESTIONS[3][:14]}"'}

    rest = [record for n, record in enumerate(read_jsonl(corpus)) if n not in (4, 150)]
    tokenmill.pretrain(write_jsonl(tmp_path / "rest.jsonl", rest), tiny, tmp_path / "rest")
    assert all_rows(out) == all_rows(tmp_path / "rest")
    assert tokenmill.repack(out, tmp_path / "r", seq_len=9).test_sets[0].found == 2
    assert "50.00%" in tokenmill.inspect(out, html=tmp_path / "p.html").describe()
    page = (tmp_path / "p.html").read_text()
    assert "50.00%" in page
    assert "&lt;b&gt;.txt" in page


def test_a_changed_test_set_is_another_run(tiny, corpus, exam, tmp_path):
    def run(**options):
        return tokenmill.pretrain(corpus, tiny, tmp_path / "o", **options)

    run(exclude=exam)
    assert run(exclude=exam).reused
    assert run(exclude=exam, seed=1, overwrite=True).test_sets[0].found == 2
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 198
    for options in (
        {},
        {"exclude": exam, "exclude_ngram": 8},
        {"exclude": exam, "exclude_field": "q"},
    ):
        with pytest.raises(TokenmillError, match="different run: --exclude"):
            run(seed=1, **options)
    write_jsonl(exam, [{"q": QUESTIONS[3]}])
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 198
    with pytest.raises(TokenmillError, match="--exclude has changed"):
        run(exclude=exam, seed=1)
    assert run(exclude=exam, overwrite=True).resumed_shards == 0
    assert list(left_out(tmp_path / "o")) == [151]
    assert run(overwrite=True).records.left_out == 0


@pytest.mark.slow
@pytest.mark.usefixtures("small_shards")
def test_workers_change_nothing(tiny, corpus, exam, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.build.sizing.workers_worth_starting", lambda cost: 2)
    monkeypatch.setattr("tokenmill.tools.mixing.exclusion._TOKENS_FOR_A_PROCESS", 1)
    monkeypatch.setattr("tokenmill.runner.local.can_fork", lambda: False)  # so that it is pickled
    tokenmill.pretrain(corpus, tiny, tmp_path / "all", workers=1)
    results = []
    for workers in (1, 2):
        built, mixed = tmp_path / f"built{workers}", tmp_path / f"mixed{workers}"
        tokenmill.pretrain(corpus, tiny, built, exclude=exam, workers=workers)
        tokenmill.mix({tmp_path / "all": 1}, mixed, exclude=exam, workers=workers)
        assert list(left_out(built)) == [5, 151]
        assert (left_out(mixed), stored(mixed)) == (left_out(built), stored(built))
        results.append([(out / "manifest.json").read_bytes() for out in (built, mixed)])
    assert results[0] == results[1]


@pytest.mark.slow
def test_ray_changes_nothing(tiny, corpus, exam, tmp_path, ray_environment):
    arguments = [corpus, "-t", tiny, "--exclude", exam, "--executor", "ray", "-o", tmp_path / "o"]
    assert run_cli("pretrain", *arguments, env=ray_environment).returncode == 0
    assert list(left_out(tmp_path / "o")) == [5, 151]


def test_an_item_across_two_sections_of_a_huge_text_is_found(tiny, exam, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.formats.text.SECTION", 2048)
    reading = tokenmill.sources.options.ReadOptions
    monkeypatch.setattr(
        "tokenmill.text.resolve.ReadOptions", lambda *a, **k: reading(*a, **k, huge_document=4096)
    )
    question = QUESTIONS[0].replace("many on", "many\non")
    source = tmp_path / "book.txt"
    source.write_text(f"{'fox ' * 510}{question}\n" + "the red fox\n" * 900)
    assert tokenmill.pretrain(source, tiny, tmp_path / "all").records.read > 3
    tokenmill.pretrain(source, tiny, tmp_path / "o", exclude=exam)
    tokenmill.mix({tmp_path / "all": 1}, tmp_path / "m", exclude=exam)
    assert list(left_out(tmp_path / "o")) == list(left_out(tmp_path / "m")) == [2]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def test_chats_are_matched_by_their_messages(tiny, exam, tmp_path):
    preamble = "Below is a talk between a curious person and a helpful machine that never lies."
    (tmp_path / "t.jinja").write_text(preamble + TEMPLATE)
    other = write_jsonl(tmp_path / "other.jsonl", [chat(preamble, "no")])
    records = [chat(text, "yes") for text in sentences(20)]
    records[2] = chat("Hello", "yes", QUESTIONS[2].lower(), "Lima")
    records[5]["messages"][1]["reasoning_content"] = QUESTIONS[0]
    records[7] = {"prompt": QUESTIONS[1][:41], "completion": QUESTIONS[1][41:]}
    records[9] = {"faulty": QUESTIONS[0]}
    source = write_jsonl(tmp_path / "chats.jsonl", records)
    options = {"template": tmp_path / "t.jinja", "per_turn": True}
    summary = tokenmill.sft(source, tiny, tmp_path / "o", exclude=[exam, other], **options)
    assert (list(left_out(tmp_path / "o")), summary.records.rejected) == ([3, 6, 8], 1)
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 16

    # A mix sees what was rendered, and takes every sample of a record, even one before the item.
    # The template has put a role's header inside the item of line 8, so that one is not found.
    tokenmill.sft(source, tiny, tmp_path / "all", **options)
    mixed = tokenmill.mix({tmp_path / "all": "1x"}, tmp_path / "m", exclude=exam)
    assert (list(left_out(tmp_path / "m")), mixed.sources[0].left_out) == ([3], 2)


def test_pairs_are_excluded_and_mixed(tiny, corpus, exam, tmp_path):
    records = [{"prompt": text, "chosen": " red", "rejected": " blue"} for text in sentences(20)]
    records[1]["prompt"], records[3]["rejected"] = QUESTIONS[2], QUESTIONS[0]
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    options = {"template": tmp_path / "t.jinja", "val": 0, "seq_len": 300}
    a, b, mixed = tmp_path / "a", tmp_path / "b", tmp_path / "m"
    source = write_jsonl(tmp_path / "pairs.jsonl", records)
    tokenmill.preference(source, tiny, a, exclude=exam, **options)
    assert list(left_out(a)) == [2, 4]
    tokenmill.preference(iter(records[:5] + records[:1]), tiny, b, **options)

    def pairs(folder):
        return sorted(
            (p.chosen.ids.tolist(), p.rejected.ids.tolist()) for p in tokenmill.open_dataset(folder)
        )

    tokenmill.mix({b: "1x", a: "1x"}, mixed, exclude=exam, dedup=True)
    assert pairs(mixed) == pairs(a)
    tokenmill.verify(mixed)
    tokenmill.pretrain(corpus, tiny, tmp_path / "text")
    with pytest.raises(TokenmillError, match="cannot mix"):
        tokenmill.mix({tmp_path / "text": 1, a: 1}, tmp_path / "no")


def test_a_mix_finds_words_whose_tokens_have_no_spaces(corpus, exam, tmp_path):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    trainer = tokenizers.trainers.WordPieceTrainer(
        special_tokens=["[UNK]", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([record["text"] for record in read_jsonl(corpus)], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokenmill.pretrain(corpus, tmp_path / "tokenizer.json", tmp_path / "all", eos="</s>")
    tokenmill.mix({tmp_path / "all": 1}, tmp_path / "m", exclude=exam)
    assert list(left_out(tmp_path / "m")) == [5, 151]


def test_items_that_cannot_be_found_or_take_too_much_are_told_of(tiny, tmp_path, caplog):
    texts = [f"{text} thank you all so much" for text in sentences(100)]
    source = write_texts(tmp_path / "in.jsonl", [*texts, "yes"])
    items = iter(["yes", "Thank you all so much!"])
    summary = tokenmill.pretrain(source, tiny, tmp_path / "o", exclude=items)
    assert (summary.records.kept, summary.test_sets[0].unusable) == (1, 1)
    assert "1 of the 2 items" in caplog.text
    assert "100 records were left out because they match the same test item" in caplog.text
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 1


def test_retokenizing_tells_apart_the_records_of_one_line(tiny, exam, tmp_path, monkeypatch):
    texts = [*sentences(5), QUESTIONS[0], *sentences(5), QUESTIONS[1]]
    source = tmp_path / "array.json"
    source.write_text(json.dumps([{"text": text} for text in texts]))
    assert tokenmill.pretrain(source, tiny, tmp_path / "o", exclude=exam).records.left_out == 2
    assert tokenmill.verify(tmp_path / "o", retokenize=True).retokenized == 10

    # Wrong ids on such a line must not pass for an excluded record.
    with monkeypatch.context() as patch:
        add = ShardWriter.add

        def add_with_a_wrong_id(writer, batch):
            batch.ids[3] ^= 1
            add(writer, batch)

        patch.setattr(ShardWriter, "add", add_with_a_wrong_id)
        tokenmill.pretrain(source, tiny, tmp_path / "wrong", exclude=exam)
    with pytest.raises(TokenmillError, match="does not have the reference's ids"):
        tokenmill.verify(tmp_path / "wrong", retokenize=True)


@pytest.mark.usefixtures("small_shards")
def test_retokenizing_keeps_what_only_a_mix_left_out(tiny, corpus, exam, tmp_path):
    tokenmill.pretrain(corpus, tiny, tmp_path / "o", exclude=iter([QUESTIONS[3]]))
    tokenmill.mix({tmp_path / "o": 1}, tmp_path / "m", exclude=exam)
    assert list(left_out(tmp_path / "m")) == [151, 5]
    assert tokenmill.verify(tmp_path / "m", retokenize=True).retokenized == 199


@pytest.mark.parametrize("shape", ["fields", "chat"])
def test_questions_with_ten_solutions_are_left_out(tiny, corpus, tmp_path, shape):
    pairs = [(q, f"Solution {n} is {n * len(q)}.") for q in QUESTIONS for n in range(10)]
    items = [chat(q, a) if shape == "chat" else {"q": q, "a": a} for q, a in pairs]
    exam = write_jsonl(tmp_path / "solutions.jsonl", items)
    tokenmill.pretrain(corpus, tiny, tmp_path / "o", exclude=exam)
    tokenmill.pretrain(corpus, tiny, tmp_path / "all")
    mixed = tokenmill.mix({tmp_path / "all": 1}, tmp_path / "m", exclude=exam)
    assert list(left_out(tmp_path / "o")) == list(left_out(tmp_path / "m")) == [5, 151]
    assert mixed.test_sets[0].found == 20


def test_text_that_is_not_searched_for_is_reported(tiny, corpus, exam, tmp_path, caplog):
    caplog.set_level("INFO", "tokenmill")
    tokenmill.pretrain(corpus, tiny, tmp_path / "plain", exclude=exam)
    assert "boilerplate" not in caplog.text
    assert "4 of the 4 items" in caplog.text
    assert 'too short to search for. The longest is "yes"' in caplog.text

    items = [{"q": QUESTIONS[1], "a": text} for text in sentences(10, seed=1)]
    one_question = write_jsonl(tmp_path / "one.jsonl", items)
    tokenmill.pretrain(corpus, tiny, tmp_path / "o", exclude=one_question)
    assert f'not searched for, such as "{QUESTIONS[1]}"' in caplog.text
    assert "name that with --exclude-field" in caplog.text
    tokenmill.pretrain(corpus, tiny, tmp_path / "q", exclude=one_question, exclude_field="q")
    assert list(left_out(tmp_path / "q")) == [5, 151]


def test_mistakes_are_named(tiny, corpus, exam, tmp_path):
    for options, cause in [
        ({"exclude": tmp_path / "nowhere"}, "--exclude: .*nowhere does not exist"),
        ({"exclude": []}, "--exclude: No input"),
        ({"exclude_field": "q"}, "--exclude-field needs a test set"),
        ({"exclude": exam, "exclude_ngram": 0}, "--exclude-ngram"),
        ({"exclude": exam, "exclude_field": "a"}, "4 of the 4 items .* too short"),
    ]:
        with pytest.raises(TokenmillError, match=cause):
            tokenmill.pretrain(corpus, tiny, tmp_path / "o", **options)


@pytest.mark.slow
def test_gsm8k_is_found_in_real_text_and_nothing_else(tiny, data, real_tokenizer, tmp_path):
    gsm8k, chance = data / "eval/gsm8k_test.jsonl", random.Random(0)
    book = (data / "text/en_war_and_peace.txt").read_text("utf-8")
    texts = [paragraph for paragraph in book.split("\n\n") if paragraph.strip()]
    items = chance.sample(list(enumerate(read_jsonl(gsm8k), 1)), 20)
    planted = dict(zip(chance.sample(range(1, len(texts)), 20), items, strict=True))
    for line, (_, item) in planted.items():
        words = chance.choice([str.upper, str.lower, str.title])(item["question"]).split()
        spaced = "".join(word + chance.choice(["  ", "\n", "\t "]) for word in words)
        texts[line - 1] = f"Q: {spaced}A: {chance.randrange(999)}"
    source = write_texts(tmp_path / "in.jsonl", texts)
    tokenmill.pretrain(source, tiny, tmp_path / "o", exclude=gsm8k)
    found = left_out(tmp_path / "o")
    assert found.keys() == planted.keys()
    assert all(f"{gsm8k}, line {planted[line][0]}: " in found[line] for line in found)
    tokenmill.pretrain(source, real_tokenizer("llama"), tmp_path / "all")
    tokenmill.mix({tmp_path / "all": 1}, tmp_path / "m", exclude=gsm8k)
    assert left_out(tmp_path / "m") == found

    chats = data / "sft/sharegpt_fastchat_dummy.json"
    summary = tokenmill.sft(chats, real_tokenizer("qwen3"), tmp_path / "c", exclude=gsm8k)
    assert summary.records.kept == summary.records.read == 500
