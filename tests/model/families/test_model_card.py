"""A model that a command writes has a card of its own, which keeps its base's licence."""

import shutil

import pytest
from conformance import TRAINING
from huggingface_hub import ModelCard
from tiny_models import make_model

from tokenmill import model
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
        assert "made from `miller`" in card.text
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
    assert "made from `org/tiny@v1`" in card.text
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
