import pytest
import torch
import transformers
from helpers import write_jsonl
from tiny_models import Interrupt, load, make_dataset, make_model, make_tokenizer

import tokenmill
from tokenmill import model
from tokenmill.model.generation import Generator

NEW = list(range(256, 264))
FAST = {"steps": 3, "batch_size": 32, "learning_rate": 1e-2}


def resized_with_pairs(folder, **options):
    """A model that would always write a new token, and pairs with new tokens in prompts alone."""
    base = make_model(folder / "base", **options)
    model.resize(base, make_tokenizer(folder / "more", 264), folder / "wide")
    network = load(folder / "wide")
    with torch.no_grad():
        rows = network.get_output_embeddings().weight
        rows[256:260] *= 30
        rows[260:] = -rows[256:260]
    network.save_pretrained(folder / "wide")
    pairs = ({"prompt": f"ai{n}amao=", "completion": f"{2 * n}"} for n in range(30))
    source = write_jsonl(folder / "pairs.jsonl", pairs)
    tokenmill.sft(source, folder / "wide", folder / "data", seq_len=32, val=0.3, workers=1)
    return folder / "wide", folder / "data"


def likeliest(network):
    return network(input_ids=torch.arange(264)[None]).logits[0].argmax(-1)


@pytest.mark.parametrize(("tune", "tied"), [("lora", True), ("rows", False), ("full", True)])
def test_tokens_that_only_prompts_hold_are_never_written(tmp_path, tune, tied):
    wide, data = resized_with_pairs(tmp_path, tied=tied)
    assert (likeliest(load(wide)) >= 256).all()

    done = model.train(wide, data, tmp_path / "out", tune=tune, **FAST)
    saved = done.output if tune == "full" else model.merge(done.output, tmp_path / "merged").output

    assert done.read_only_tokens == 8 and "read-only" in done.describe()
    served = load(saved)
    assert served.generation_config.suppress_tokens == NEW
    assert (likeliest(served) < 256).all()  # as a server that reads only the weights
    assert not served.model.embed_tokens.weight[NEW].equal(
        load(wide).model.embed_tokens.weight[NEW]
    )
    assert model.evaluate(saved, data).loss == pytest.approx(done.val_loss, abs=1e-4)


def test_they_can_be_written_again_after_training_on_text_that_has_them(tmp_path):
    wide, data = resized_with_pairs(tmp_path)
    model.train(wide, data, tmp_path / "first", tune="full", **FAST)
    text = make_dataset(tmp_path / "text", wide)
    assert model.train(tmp_path / "first", text, tmp_path / "second", **FAST).read_only_tokens == 0
    merged = load(model.merge(tmp_path / "second", tmp_path / "merged").output)
    assert not merged.generation_config.suppress_tokens
    assert len(merged.lm_head.weight[NEW].unique(dim=0)) == 8


def test_writable_keeps_them_in_the_softmax(tmp_path):
    wide, data = resized_with_pairs(tmp_path)
    done = model.train(wide, data, tmp_path / "out", keep_writable=True, **FAST)
    assert done.read_only_tokens == 0
    assert done.val_loss_before == pytest.approx(model.evaluate(wide, data).loss, abs=1e-3)


def test_a_head_that_servers_tie_stays_tied_with_a_warning(tmp_path, caplog):
    wide, data = resized_with_pairs(tmp_path, family="gpt2")
    model.train(wide, data, tmp_path / "adapter", steps=1)
    merged = model.merge(tmp_path / "adapter", tmp_path / "merged").output
    assert "logit_bias" in caplog.text
    assert transformers.AutoConfig.from_pretrained(merged).tie_word_embeddings
    tokenizer = tokenmill.Tokenizer.load(merged)
    written = load(merged).generate(
        torch.tensor([tokenizer.encode("12")]), max_new_tokens=8, do_sample=False
    )
    assert written.max() < 256 <= likeliest(load(merged)).median()
    [answer] = Generator(tmp_path / "adapter").complete(["12"], max_new_tokens=8)
    assert answer.text == tokenizer.decode(written[0, 2:].tolist())


def test_a_run_resumes_with_them_and_its_checkpoints_know_them(tmp_path):
    wide, data = resized_with_pairs(tmp_path, tied=False)
    with pytest.raises(KeyboardInterrupt):
        model.train(wide, data, tmp_path / "out", save_every=1, callbacks=[Interrupt(1)], **FAST)
    early = model.merge(tmp_path / "out/checkpoints/checkpoint-1", tmp_path / "early").output
    assert load(early).generation_config.suppress_tokens == NEW
    done = model.train(wide, data, tmp_path / "out", **FAST)
    assert (done.resumed_from_step, done.read_only_tokens) == (1, 8)
