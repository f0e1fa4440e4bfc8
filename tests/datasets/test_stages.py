"""`mix --after`: each source continues exactly where the earlier stages stopped.

What was trained on is counted here token by token, from the rows that a real `Loader` gives out.
"""

import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from chats import assistant, chat, small_tokenizer, user
from corpora import sentences, write_texts
from helpers import run_cli, write_jsonl

import tokenmill
from tokenmill import Loader, TokenmillError, open_dataset
from tokenmill.core.quantities import parse_count
from tokenmill.dataset.loader import as_rows

RELEASED = Path(__file__).parents[1] / "compatibility"


def tokens_of(dataset, rows):
    """Count the tokens of `rows`, each as (input file, line, position in its document)."""
    return Counter(
        (Path(piece.file).stem, piece.line, position)
        for row in rows
        for piece in dataset.pieces(row)
        for position in range(piece.start, piece.start + piece.length)
    )


def all_tokens(folder, split="train"):
    dataset = open_dataset(folder, split)
    return tokens_of(dataset, range(len(dataset)))


def train_until(folder, steps, seed=0, batch_size=2):
    """Take `steps` batches from a loader, and return its state and the tokens that it gave out."""
    dataset = open_dataset(folder)
    loader = Loader(dataset, batch_size=batch_size, seed=seed)
    rows = loader.row_indices(0, steps * batch_size)
    for step in range(steps):
        given = next(loader).input_ids
        assert np.array_equal(given[0], dataset[rows[step * batch_size]].ids)
    return loader.state_dict(), tokens_of(dataset, rows)


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory):
    """A folder with the datasets `web`, `code` and `books`, of which the last is one long text."""
    folder = tmp_path_factory.mktemp("sources")
    texts = {
        "web": sentences(60, seed=1),
        "code": sentences(40, seed=2, longest=90),
        "books": [" ".join(sentences(30, seed=3))],
    }
    for name, documents in texts.items():
        path = write_texts(folder / f"{name}.jsonl", documents)
        val = 0.01 if name == "books" else 0.1
        tokenmill.pretrain(path, tiny, folder / name, seq_len=32, val=val)
    return folder


@pytest.fixture
def here(built, tmp_path, monkeypatch):
    """Work in a folder of its own, which has copies of the three datasets."""
    for name in ("web", "code", "books"):
        shutil.copytree(built / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def check_stage(folder, summary, available, used):
    """Check that a stage took each source's least used tokens, and that its summary is true.

    `available` has each source's training tokens, and `used` counts what earlier stages trained on.
    """
    taken = all_tokens(folder)
    assert taken.keys() <= set().union(*(available[source.name] for source in summary.sources))
    for source in summary.sources:
        tokens = available[source.name]
        after = {token: used[token] + taken[token] for token in tokens}
        # No token gets another use while some other token has had fewer.
        most = max((after[token] for token in tokens if taken[token]), default=0)
        assert most <= min(after.values()) + 1
        assert source.tokens == sum(taken[token] for token in tokens)
        assert source.epochs == pytest.approx(source.tokens / len(tokens))
        if summary.stage:
            assert source.total_epochs == pytest.approx(sum(after.values()) / len(tokens))
            newly_used = sum(bool(taken[token]) and not used[token] for token in tokens)
            assert source.repeated_tokens == source.tokens - newly_used
            assert source.unused_tokens == sum(not uses for uses in after.values())


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_of_stages_repeat_nothing_early_and_lose_nothing(seed, here, monkeypatch):
    chance = random.Random(seed)
    if seed % 2:  # the paths of a large corpus, with its tables on disk
        monkeypatch.setattr("tokenmill.build.buckets.BUCKET_ENTRIES", 16)
        monkeypatch.setattr("tokenmill.core.scratch.LARGEST_IN_MEMORY", 1)
    available = {name: all_tokens(name) for name in ("web", "code", "books")}
    used = Counter()
    after = state = tokens_left = None
    for number in range(chance.randint(2, 5)):
        folder = f"stage{number}"
        if number == 0 and seed % 4 == 0:
            folder = chance.choice(["web", "code"])  # the first stage is a plain dataset
        else:
            names = chance.sample(sorted(available), chance.randint(1, 3))
            summary = tokenmill.mix(
                {name: chance.uniform(0.5, 1) for name in names},
                folder,
                tokens=chance.choice([2000, 3000, 12_000]),
                seq_len=chance.choice([16, 33, 128]),
                pack=chance.choice(["concat", "best-fit", "none"]),
                seed=chance.randrange(9),
                after=after,
                state=state,
            )
            check_stage(folder, summary, available, used)
            if after:
                assert summary.stage.tokens_left == tokens_left
        if after is None:
            validation = all_tokens(folder, "val")
        elif after.startswith("stage"):
            shutil.rmtree(after)  # a stage needs none of those before it
        assert all_tokens(folder, "val") == validation

        after = folder
        if chance.random() < 0.3:
            state, trained = None, all_tokens(folder)
        else:  # stop anywhere, even in a second pass over the stage
            steps = chance.randrange(len(open_dataset(folder)) * 3 // 4 + 1)
            state, trained = train_until(folder, steps, seed=chance.randrange(9))
        tokens_left = (all_tokens(folder) - trained).total() if state else None
        used += trained
        assert not used.keys() & validation.keys()

    # Each token that was never trained on is still there, exactly once.
    for name, tokens in available.items():
        if unused := tokens.keys() - used.keys():
            tokenmill.mix({name: 1}, f"rest-of-{name}", after=after, state=state)
            assert all_tokens(f"rest-of-{name}") == Counter(unused)


def test_the_command_line_drops_a_source_midway(here):
    assert run_cli("mix", "web=1", "code=1", "-o", "main", "--tokens", "4k").returncode == 0
    state, trained = train_until("main", 20)
    Path("state.json").write_text(json.dumps(state))
    done = run_cli("mix", "web=1", "-o", "next", "--after", "main", "--state", "state.json")
    left = (all_tokens("main") - trained).total()
    assert f"2, after 40 rows of main, with {left:,} of its tokens left untrained" in done.stdout
    assert "total epochs" in done.stdout
    assert all_tokens("next") == all_tokens("web") - trained
    assert open_dataset("next").sources == ["web", "code"]
    verified = tokenmill.verify("next", retokenize=True)
    assert verified.retokenized == 60 < verified.documents
    assert "The 60 documents from this stage's sources" in verified.describe()


def test_a_source_may_be_moved_or_repacked_and_a_stage_may_be_repacked(here):
    tokenmill.mix({"web": 1}, "first", tokens=1000)
    tokenmill.mix({"code": 1}, "second", tokens=1000, after="first")
    tokenmill.repack("second", "second-long", seq_len=100)
    tokenmill.repack("web", "web-long", seq_len=64, seed=5)
    tokenmill.mix({"web-long": 1}, "third", after="second-long")
    assert all_tokens("third") == all_tokens("web") - all_tokens("first")


def test_two_selections_of_one_source_share_what_was_used(here):
    tokenmill.repack("code", "short", max_tokens=49)
    tokenmill.repack("code", "long", min_tokens=50)
    tokenmill.mix({"code": 1}, "first", tokens=500)
    tokenmill.mix({"short": 1, "long": 3}, "second", tokens=400, after="first")
    tokenmill.mix({"code": 1}, "third", after="second")
    assert all_tokens("first") + all_tokens("second") + all_tokens("third") == all_tokens("code")


def test_a_mix_with_repeats_continues_as_its_own_source(here):
    tokenmill.mix({"web": "3x", "code": "1x"}, "blend")
    state, trained = train_until("blend", 90)
    tokenmill.mix({"blend": 1}, "rest", seq_len=64, after="blend", state=state)
    assert all_tokens("rest") + trained == all_tokens("blend")


def test_a_new_source_cannot_train_on_earlier_validation(tiny, here):
    held_out = {line for _, line, _ in all_tokens("web", "val")}
    tokenmill.pretrain(write_texts(here / "copy.jsonl", sentences(60, seed=1)), tiny, "copy", val=0)
    tokenmill.mix({"code": 1}, "second", after="web")
    summary = tokenmill.mix({"copy": "1x"}, "third", after="second")
    assert summary.sources[0].withheld == len(held_out) > 0
    assert not held_out & {line for _, line, _ in all_tokens("third")}


def test_filters_of_a_later_stage_leave_validation_alone(here, caplog):
    test_set = write_texts(here / "test.jsonl", sentences(60, seed=1)[:40])
    tokenmill.mix({"web": 1, "code": 1}, "first", tokens=500, dedup=True)
    summary = tokenmill.mix({"web": 1}, "second", after="first", exclude=test_set)
    assert "first was mixed with --dedup. Pass that again" in caplog.text
    assert summary.sources[0].left_out > 0
    assert all_tokens("second", "val") == all_tokens("first", "val")
    caplog.clear()
    tokenmill.mix({"web": 1}, "advised", after="first", dedup=True)
    assert "Pass that again" not in caplog.text


@pytest.mark.parametrize("command", ["sft", "preference"])
def test_conversations_and_pairs_continue_whole(command, here):
    records = [{"prompt": [user(text)], "chosen": [assistant("Yes")]} for text in sentences(40)]
    for record in records:
        record["rejected"] = [assistant("No")]
    options = {"chosen": True, "pack": "best-fit"} if command == "sft" else {}
    path = write_jsonl(here / "chats.jsonl", records)
    getattr(tokenmill, command)(path, small_tokenizer(), "chats", seq_len=400, val=0.2, **options)
    dataset = open_dataset("chats")
    loader = Loader(dataset, batch_size=2, seed=0)
    next(loader)
    summary = tokenmill.mix({"chats": 1}, "rest", after="chats", state=loader.state_dict())
    assert all_tokens("rest") + tokens_of(dataset, loader.row_indices(0, 2)) == all_tokens("chats")
    masks = (row.loss_mask for item in open_dataset("rest") for row in as_rows([item]))
    assert summary.splits["train"].trained_tokens == sum(mask.sum() for mask in masks)


def test_a_mix_and_a_state_of_release_a66fb29_are_continued(tmp_path):
    stored = RELEASED / "outputs-a66fb29"
    state = json.loads((RELEASED / "stored-a66fb29.json").read_text())["loaders"]["mix"]["state"]
    mix = open_dataset(stored / "mix")
    rows = Loader(mix, batch_size=1, seed=state["seed"]).row_indices(0, state["position"])
    trained = tokens_of(mix, rows)
    source = str(stored / "dataset")
    summary = tokenmill.mix({source: "0.5x"}, tmp_path / "o", after=stored / "mix", state=state)
    assert summary.sources[0].total_epochs > 1
    check_stage(tmp_path / "o", summary, {source: all_tokens(source)}, trained)
    assert all_tokens(tmp_path / "o", "val") == all_tokens(stored / "mix", "val")


@pytest.mark.parametrize("change", [{"limit": 50}, {"val_seed": 1}])
def test_a_rebuilt_source_is_refused_until_it_has_another_name(change, built, tiny, here, caplog):
    tokenmill.mix({"web": 1, "code": 1}, "first", tokens=1000)
    tokenmill.mix({"code": 1}, "second", tokens=1000, after="first")
    tokenmill.pretrain(built / "web.jsonl", tiny, "web", val=0.1, overwrite=True, **change)
    with pytest.raises(TokenmillError, match=r"web has been rebuilt since second .* another name"):
        tokenmill.mix({"./web": 1}, "third", after="second")
    assert not Path("third").exists()

    Path("web").rename("web-2")
    tokenmill.mix({"web-2": 1}, "third", after="second")
    assert not all_tokens("third").keys() & all_tokens("first", "val").keys()
    if "limit" in change:
        assert "web-2 counts as a new source" in caplog.text
    else:  # its shards are the same, so it is still recognised
        assert not all_tokens("third").keys() & all_tokens("first").keys()


def test_a_state_that_does_not_fit_is_refused(here):
    def refusal(state, after="web"):
        with pytest.raises(TokenmillError) as caught:
            tokenmill.mix({"web": 1}, "next", after=after, state=state)
        return str(caught.value)

    state, _ = train_until("web", 3)
    assert "another dataset than code" in refusal(state, after="code")
    assert "--state needs --after" in refusal(state, after=None)
    validation = Loader(open_dataset("web", "val"), batch_size=1, seed=0).state_dict()
    assert "validation split" in refusal(validation)
    assert "negative position" in refusal({**state, "position": -1})
    assert "missing required field `seed`" in refusal({"dataset": state["dataset"]})
    assert "No such file" in refusal("missing.json")
    Path("state.pt").write_bytes(b"PK\x03\x04\x80\xff")
    assert "json.dump(loader.state_dict(), file)" in refusal("state.pt")

    with open("state.json", "w") as file:
        json.dump(state, file)
    assert tokenmill.mix({"web": 1}, "next", after="web", state="state.json").stage.position == 6


def test_an_earlier_stage_with_another_tokenizer_is_refused(here):
    tokenmill.pretrain(write_texts(here / "x.jsonl", sentences(9)), small_tokenizer(), "other")
    with pytest.raises(TokenmillError, match="different tokenizers"):
        tokenmill.mix({"web": 1}, "next", after="other")


@pytest.mark.parametrize("command", ["mix", "repack"])
def test_length_limits_select_training_documents(command, here):
    def lengths(folder):
        return sorted(len(document.ids) for document in open_dataset(folder).documents())

    least, most = lengths("code")[8], lengths("code")[-9]
    source = {"code": "1x"} if command == "mix" else "code"
    build = getattr(tokenmill, command)
    summary = build(source, "selected", min_tokens=least, max_tokens=str(most))
    expected = [length for length in lengths("code") if least <= length <= most]
    assert lengths("selected") == expected
    assert summary.splits["train"].trained_tokens == sum(expected)
    assert all_tokens("selected", "val") == all_tokens("code", "val")
    with pytest.raises(TokenmillError, match=r"no training document .*within --min-tokens"):
        build(source, "none", min_tokens="1k")
    with pytest.raises(TokenmillError, match="is above --max-tokens"):
        build(source, "none", min_tokens=9, max_tokens=8)


def test_a_long_context_stage_takes_no_short_rest_of_a_long_document(here):
    state, trained = train_until("code", 5)
    tokenmill.mix({"code": 1}, "long", after="code", state=state, min_tokens=40, seq_len=256)
    assert min(len(document.ids) for document in open_dataset("long").documents()) >= 40
    assert not all_tokens("long").keys() & trained.keys()


def test_max_tokens_lets_conversations_have_shorter_rows(here):
    path = write_jsonl(here / "chats.jsonl", [chat(text, "Yes") for text in sentences(60)])
    tokenmill.sft(path, small_tokenizer(), "chats", seq_len=400, val=0.3)
    summary = tokenmill.repack("chats", "short", seq_len=100, max_tokens=100)
    for split in ("train", "val"):
        fitting = [
            each for each in open_dataset("chats", split).documents() if len(each.ids) <= 100
        ]
        assert 0 < len(fitting) < open_dataset("chats", split).info.documents
        assert summary.splits[split].rows == len(fitting)
        assert summary.splits[split].trained_tokens == sum(each.loss_mask.sum() for each in fitting)


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        ("400k", 400_000),
        ("2.5B", 25 * 10**8),
        ("1e9", 10**9),
        (1e9, 10**9),
        ("1.1 m", 1_100_000),
        ("1,000", 1000),
        ("1_000", 1000),
        ("3T", 3 * 10**12),
        (np.int64(7), 7),
        (1e16, 10**16),
    ],
)
def test_counts_are_read_as_people_type_them(typed, count):
    assert parse_count("--tokens", typed) == count


@pytest.mark.parametrize("typed", ["1.5", "0", "-4k", "2,5B", "4x", "", "nan", "1e99", True])
def test_other_counts_are_refused(typed, here):
    with pytest.raises(TokenmillError, match="--tokens must be at least 1, and a whole number"):
        tokenmill.mix({"web": 1}, "o", tokens=typed)


def test_a_missed_total_is_reported(here, caplog):
    summary = tokenmill.mix({"books": 1}, "o", tokens="2.5k")
    tokens = summary.splits["train"].tokens
    assert f"{tokens:,} training tokens, for 2,500 asked" in summary.describe()
    assert f"{tokens:,} training tokens instead of --tokens 2,500" in caplog.text


def repeats_in(*stages):
    """Return how many tokens of these stages were already in one of them."""
    uses = sum(map(all_tokens, stages), Counter())
    return uses.total() - len(uses)


def test_a_repeat_is_reported_with_the_largest_size_that_avoids_it(here, caplog):
    weights = {"web": 0.485, "code": 0.265}
    tokenmill.mix(weights, "main", tokens=1000)
    tokenmill.mix(weights, "large", tokens=9000, after="main")
    counts = re.findall(r"repeats ([\d,]+) tokens", caplog.text)
    assert sum(int(count.replace(",", "")) for count in counts) == repeats_in("main", "large") > 0

    advised = int(re.search(r"avoids this is --tokens (\d+)", caplog.text)[1])
    caplog.clear()
    summary = tokenmill.mix(weights, "advised", tokens=advised, after="main")
    assert "repeats" not in caplog.text
    assert repeats_in("main", "advised") == 0
    assert min(source.unused_tokens for source in summary.sources) == 0

    tokenmill.mix(weights, "default", after="main")
    assert all_tokens("default") == all_tokens("advised")


def test_the_default_size_leaves_room_for_sources_in_epochs(here):
    tokenmill.mix({"web": 1, "code": 1}, "main", tokens=1000)
    summary = tokenmill.mix({"web": "0.25x", "code": 0.3}, "next", after="main")
    assert repeats_in("main", "next") == 0
    assert summary.sources[1].unused_tokens == 0


def test_a_small_default_stage_names_the_source_that_limits_it(here, caplog):
    tokenmill.mix({"web": "0.95x"}, "main")
    small = tokenmill.mix({"web": 1, "code": 1}, "small", after="main")
    assert "because web had only" in caplog.text

    caplog.clear()
    large = tokenmill.mix({"web": 0.03, "code": 1}, "large", after="main")
    assert "had only" not in caplog.text
    assert large.splits["train"].tokens > 4 * small.splits["train"].tokens


def test_a_source_that_is_used_up_is_repeated_only_on_request(here, caplog):
    with pytest.raises(TokenmillError, match=r"left web no unused tokens.*pass --tokens"):
        tokenmill.mix({"web": 1, "code": 1}, "next", after="web")
    tokenmill.mix({"web": 1, "code": 1}, "next", after="web", tokens=1000)
    assert f"web repeats {repeats_in('web', 'next'):,} tokens" in caplog.text
    assert "leave it out" in caplog.text


@pytest.mark.parametrize(
    ("epochs", "shown"), [(1, "1.00"), (1.003, "1.003"), (1.00002, "1.00002"), (0.998, "0.998")]
)
def test_only_exactly_one_epoch_is_shown_as_one(epochs, shown, here):
    summary = tokenmill.mix({"code": 1}, "next", after="web")
    summary.sources[0].total_epochs = epochs
    assert dict(zip(*summary.source_table(), strict=True))["total epochs"] == shown


@pytest.mark.parametrize("pack", ["concat", "best-fit"])
def test_the_guides_margin_and_a_state_give_exact_steps_and_lose_nothing(pack, here):
    steps, batch_size, seq_len = 20, 2, 32
    margin = sum(open_dataset(name).info.longest_document for name in ("web", "code")) // 2
    tokens = steps * batch_size * seq_len + margin
    for seed in range(8):
        tokenmill.mix({"web": 1, "code": 2}, f"main{seed}", tokens=tokens, seed=seed, pack=pack)
        assert len(open_dataset(f"main{seed}")) >= steps * batch_size
    state, trained = train_until("main0", steps, batch_size=batch_size)
    tokenmill.mix({"web": 1}, "web-rest", after="main0", state=state)
    assert all_tokens("web-rest") == all_tokens("web") - trained
