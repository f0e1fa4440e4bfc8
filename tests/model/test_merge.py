import shutil

import peft
import pytest
import torch
import transformers
from helpers import slow
from tiny_models import load, logits_of_every_token, make_dataset, make_model, make_tokenizer

from tokenmill import model, vocab
from tokenmill.core.errors import TokenmillError

QUICKLY = {"steps": 6, "learning_rate": 1e-2, "val_rows": 0}


def extend_and_train(folder, tokens, added, *, tune="lora", **options):
    make_model(folder / "base", tokens, **options)
    model.resize(folder / "base", make_tokenizer(folder / "more", tokens + added), folder / "wide")
    data = make_dataset(folder / "data", folder / "more")
    model.train(folder / "wide", data, folder / "adapter", tune=tune, **QUICKLY)


def unmerged_logits(folder, tokens):
    adapted = peft.PeftModel.from_pretrained(load(folder / "wide"), folder / "adapter")
    return logits_of_every_token(adapted.eval(), tokens)


def changed_rows(before, after):
    return (before.weight != after.weight).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("tune", "tied", "family"),
    [
        *(
            (tune, tied, "llama")
            for tune in ("lora", "rows", "embeddings")
            for tied in (True, False)
        ),
        ("lora", True, "gpt2"),
    ],
)
def test_merged_logits_are_those_of_the_model_in_training(tmp_path, tune, tied, family):
    class Witness(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            self.logits = logits_of_every_token(model.eval(), 260)

    base = make_model(tmp_path / "base", tied=tied, family=family)
    model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "wide")
    data, witness = make_dataset(tmp_path / "data", tmp_path / "more"), Witness()
    model.train(
        tmp_path / "wide", data, tmp_path / "adapter", tune=tune, callbacks=[witness], **QUICKLY
    )
    model.merge(tmp_path / "adapter", tmp_path / "merged")

    before, merged = load(tmp_path / "wide"), load(tmp_path / "merged")
    logits = logits_of_every_token(merged, 260)
    torch.testing.assert_close(logits, witness.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits, unmerged_logits(tmp_path, 260), atol=1e-4, rtol=0)
    assert (logits - logits_of_every_token(before, 260)).abs().max() > 0.05
    assert (merged.get_input_embeddings().weight is merged.lm_head.weight) == tied
    for matrix in ("get_input_embeddings", "get_output_embeddings"):
        changed = changed_rows(getattr(before, matrix)(), getattr(merged, matrix)())
        assert len(changed) > 4 if tune == "embeddings" else changed == [256, 257, 258, 259]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").encode("ai") == [258]
    assert not list((tmp_path / "merged").glob("adapter*"))
    assert merged.config.use_cache


@pytest.mark.parametrize("tune", ["lora", "embeddings"])
def test_an_adapter_of_264_rows_merges_into_a_base_of_256(tmp_path, tune):
    extend_and_train(tmp_path, 256, 8, tune=tune, tied=False)
    expected = unmerged_logits(tmp_path, 264)
    shutil.rmtree(tmp_path / "wide")
    with pytest.raises(TokenmillError, match="--base MODEL"):
        model.merge(tmp_path / "adapter", tmp_path / "merged")

    done = model.merge(tmp_path / "adapter", tmp_path / "merged", base=tmp_path / "base")

    assert done.rows == len(transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")) == 264
    merged = logits_of_every_token(load(tmp_path / "merged"), 264)
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)


def test_a_padded_matrix_is_never_shrunk_and_its_new_rows_are_set_and_trained(tmp_path):
    extend_and_train(tmp_path, 300, 5, rows=320)
    model.merge(tmp_path / "adapter", tmp_path / "merged")
    base, wide, merged = (load(tmp_path / name).lm_head for name in ("base", "wide", "merged"))
    assert len(merged.weight) == 320
    assert changed_rows(base, wide) == changed_rows(wide, merged) == [300, 301, 302, 303, 304]


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_from_plain_peft_that_split_a_tied_padded_head(tmp_path, base):
    network = load(base)
    network.resize_token_embeddings(260, pad_to_multiple_of=64, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    adapted = peft.get_peft_model(network, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(make_tokenizer(tmp_path / "adapter", 260))

    model.merge(tmp_path / "adapter", tmp_path / "merged")

    merged = logits_of_every_token(load(tmp_path / "merged"), 260)
    torch.testing.assert_close(merged, logits_of_every_token(adapted, 260), atol=1e-4, rtol=0)


def test_merge_in_16_bits_and_its_refusals(tmp_path, base, dataset):
    adapter = tmp_path / "adapter"
    model.train(base, dataset, adapter, **QUICKLY)
    model.merge(adapter, tmp_path / "small", dtype="bfloat16")
    small = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    assert small.dtype == torch.bfloat16
    with pytest.raises(TokenmillError, match="has no adapter_config"):
        model.merge(base, tmp_path / "out")
    with pytest.raises(TokenmillError, match="both input and output"):
        model.merge(adapter, base, overwrite=True)
    with pytest.raises(TokenmillError, match="is an adapter, not a whole model"):
        model.train(adapter, dataset, tmp_path / "out")
    with pytest.raises(TokenmillError, match="only 256 of the model's 260"):
        model.merge(adapter, tmp_path / "out", base=make_model(tmp_path / "other", 260))


@pytest.mark.parametrize("portable", [False, *slow(True)])
def test_it_says_where_the_tokenizer_will_run(tmp_path, caplog, portable):
    base = make_model(tmp_path / "base", family="qwen2")
    text = [{"text": "mov    %rsp,%rbp\n" * 50}]
    vocab.extend(base, text, tmp_path / "more", new_tokens=1, domain="asm", portable=portable)
    wide = model.resize(base, tmp_path / "more", tmp_path / "wide").output
    model.train(wide, make_dataset(tmp_path / "data", wide, val=0), tmp_path / "adapter", steps=1)
    caplog.clear()
    done = model.merge(tmp_path / "adapter", tmp_path / "merged")
    assert done.serving.model_type == "qwen2" and "Same ids in vLLM" in done.describe()
    assert (done.serving.llama_cpp.verdict == "no") == (not portable)
    assert ("drops the gate" in caplog.text) == (not portable)


@pytest.mark.parametrize("tune", ["lora", "rows"])
def test_a_head_that_resize_untied_is_untied_on_the_first_base_too(tmp_path, base, tune):
    wide, adapter = tmp_path / "wide", tmp_path / "adapter"
    model.resize(base, make_tokenizer(tmp_path / "more", 260), wide, start="ends")
    model.train(
        wide, make_dataset(tmp_path / "data", wide), adapter, tune=tune, **QUICKLY | {"steps": 1}
    )
    merged = (
        model.merge(adapter, tmp_path / f"on-{each.name}", base=each).output
        for each in (wide, base)
    )
    torch.testing.assert_close(*(load(each).state_dict() for each in merged))
