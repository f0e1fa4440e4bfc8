"""A model that a command writes has a card of its own, which keeps its base's licence."""

import shutil

import pytest
from conformance import TRAINING
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny_models import make_model

from tokenmill import TokenmillError, model
from tokenmill.model.stored.card import replace_model_card

BASE_CARD = """---
license: other
license_name: mill-licence
license_link: https://example.com/licence
base_model: someone/grandparent
datasets: [wikitext]
---
# Miller

It scores 99 on everything.
"""


def test_the_card_lists_each_change_and_keeps_the_licence(tmp_path, inputs):
    base = make_model(tmp_path / "miller")
    (base / "README.md").write_text(BASE_CARD)
    resized, distilled, merged, full = (tmp_path / name for name in ("r", "d", "m", "f"))
    model.resize(base, inputs.tokenizer, resized)
    model.distill(resized, inputs.text, distilled, steps=1, seq_len=8)
    model.train(distilled, inputs.dataset, tmp_path / "adapter", **TRAINING)
    model.merge(tmp_path / "adapter", merged)
    model.train(resized, inputs.dataset, full, tune="full", **TRAINING)

    for folder, commands in [
        (resized, ["resize"]),
        (distilled, ["resize", "distill"]),
        (merged, ["resize", "distill", "merge"]),
        (full, ["resize", "train --tune full"]),
    ]:
        card = ModelCard.load(folder / "README.md")
        assert (card.data.license, card.data.license_name) == ("other", "mill-licence")
        assert card.data.license_link == "https://example.com/licence"
        assert card.data.base_model is None and card.data.datasets is None
        assert "made from miller with" in card.text
        assert card.text.count("`model ") == len(commands)
        for number, command in enumerate(commands, 1):
            assert f"{number}. `model {command}`" in card.text
        assert "99" not in card.text and str(tmp_path) not in card.content
        assert (folder / "ORIGINAL_MODEL_CARD.md").read_text() == BASE_CARD


def test_a_base_on_the_hub_stays_the_base_model_through_local_folders(tmp_path):
    (tmp_path / "resized").mkdir()
    replace_model_card(tmp_path / "resized", "org/tiny@v1", "It was resized.")
    shutil.copytree(tmp_path / "resized", tmp_path / "full")
    replace_model_card(tmp_path / "full", tmp_path / "resized", "It was trained.")

    card = ModelCard.load(tmp_path / "full/README.md")
    assert card.data.base_model == "org/tiny"
    assert "made from org/tiny@v1 with" in card.text
    assert not (tmp_path / "full/ORIGINAL_MODEL_CARD.md").exists()


@pytest.mark.parametrize(
    "content", [b"No metadata.", b"---\nlicense: [\n---\n", b"---\n- a list\n---\n", b"caf\xe9"]
)
def test_a_base_card_without_readable_metadata_is_kept_too(tmp_path, inputs, content):
    base = make_model(tmp_path / "base")
    (base / "README.md").write_bytes(content)
    model.resize(base, inputs.tokenizer, tmp_path / "out")
    assert "`model resize`" in ModelCard.load(tmp_path / "out/README.md").text
    assert (tmp_path / "out/ORIGINAL_MODEL_CARD.md").read_bytes() == content


@pytest.mark.parametrize("keeps_generated_text", [True, False])
def test_a_card_that_the_user_edited_is_kept_with_the_older_one(tmp_path, keeps_generated_text):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    (first / "README.md").write_text(BASE_CARD)
    replace_model_card(first, "org/tiny", "It was resized.")
    generated = (first / "README.md").read_text() if keeps_generated_text else ""
    (first / "README.md").write_text(f"{generated}For research only.")

    shutil.copytree(first, second)
    replace_model_card(second, first, "It was trained.")
    kept = (second / "ORIGINAL_MODEL_CARD.md").read_text()
    assert kept == f"{generated}For research only.\n\n{BASE_CARD}"


def test_the_name_of_the_base_stays_text(tmp_path):
    base = tmp_path / "a`b` <img src=x>\n# _c_"
    base.mkdir()
    replace_model_card(tmp_path, base, "It was resized.")
    html = MarkdownIt().render(ModelCard.load(tmp_path / "README.md").text)
    assert "<h1>A model derived from a`b` &lt;img src=x&gt; # _c_</h1>" in html
    assert "<img" not in html


def test_the_original_card_never_costs_a_training_run(tmp_path, inputs, caplog):
    base = tmp_path / "base"
    model.resize(make_model(tmp_path / "small"), inputs.tokenizer, base)
    (base / "README.md").write_text(BASE_CARD)
    full = tmp_path / "full"
    model.train(base, inputs.dataset, full, tune="full", **TRAINING)
    (full / "ORIGINAL_MODEL_CARD.md").unlink()
    model.train(base, inputs.dataset, full, tune="full", **TRAINING)
    assert "Building again" not in caplog.text

    occupied = tmp_path / "occupied"
    occupied.mkdir()
    (occupied / "ORIGINAL_MODEL_CARD.md").write_text("Mine.")
    with pytest.raises(TokenmillError, match="ORIGINAL_MODEL_CARD"):
        model.train(base, inputs.dataset, occupied, tune="full", overwrite=True, **TRAINING)
    assert not list(occupied.rglob("*.safetensors"))
