import json

import pytest
import tokenizers
import torch
import transformers
from helpers import slow
from tiny_models import load, logits_of_every_token, make_model, make_network, make_tokenizer

import tokenmill
from tokenmill import model, vocab
from tokenmill.core.errors import TokenmillError
from tokenmill.model.stored.model import QuantizedWeight, StoredModel


def ids_of(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize(("tied", "family"), [(True, "llama"), (False, "llama"), (False, "phi")])
def test_new_rows_are_the_mean_of_those_they_replace(tmp_path, tied, family):
    base = make_tokenizer(tmp_path / "base", 256)
    before = make_network(tied=tied, family=family)
    if family == "phi":
        torch.nn.init.normal_(before.lm_head.bias)
    before.save_pretrained(base)

    done = model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "out")

    after = load(tmp_path / "out")
    assert (done.new_tokens, done.rows_after, done.tied) == (4, 260, tied)
    assert (after.lm_head.weight is after.model.embed_tokens.weight) == tied
    assert ids_of(tmp_path / "out", "ai") == [258]
    old, new = before.state_dict(), after.state_dict()
    for name in {"model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"} & old.keys():
        torch.testing.assert_close(new[name][258], old[name][ids_of(base, "ai")].mean(0))
    torch.testing.assert_close(
        logits_of_every_token(after, 256)[..., :256], logits_of_every_token(before, 256)
    )


@pytest.mark.parametrize(("start", "tied"), [("last", False), ("ends", True)])
def test_input_rows_start_at_the_end_and_output_rows_at_the_beginning(tmp_path, start, tied):
    base = make_model(tmp_path / "base", tied=tied)
    model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "out", start=start)
    after, (a, i) = load(tmp_path / "out"), ids_of(base, "ai")
    inputs, head = after.model.embed_tokens.weight, after.lm_head.weight
    torch.testing.assert_close(inputs[258], 0.25 * inputs[a] + 0.75 * inputs[i])
    torch.testing.assert_close(head[258], 0.75 * head[a] + 0.25 * head[i])


def test_rows_are_the_same_with_and_without_extension_json(tmp_path, base):
    (tmp_path / "text.txt").write_text("push the 龘 frame 龘龘\n" * 50, encoding="utf-8")
    vocab.extend(base, [tmp_path / "text.txt"], tmp_path / "more", new_tokens=12)
    model.resize(base, tmp_path / "more", tmp_path / "with")
    recorded = json.loads((tmp_path / "more" / "extension.json").read_bytes())["new_tokens"]
    (tmp_path / "more" / "extension.json").unlink()
    model.resize(base, tmp_path / "more", tmp_path / "without")
    for name in ("with", "without"):
        rows = load(tmp_path / name).model.embed_tokens.weight
        assert len(rows) == 256 + len(recorded) > 260
        for token in recorded:
            torch.testing.assert_close(rows[token["id"]], rows[token["base_ids"]].mean(0))


@pytest.mark.parametrize("family", ["qwen2", *slow("llama")])
def test_it_warns_exactly_where_auto_tokenizer_loses_the_new_tokens(tmp_path, caplog, family):
    base, line = make_model(tmp_path / "base", family=family), "mov    %rsp,%rbp\n"
    (tmp_path / "lines.txt").write_text(line * 50)
    vocab.extend(base, [tmp_path / "lines.txt"], tmp_path / "more", new_tokens=12, domain="asm")
    model.resize(base, tmp_path / "more", tmp_path / "out")
    ids = ids_of(tmp_path / "out", line)
    assert max(ids) >= 256
    assert (
        transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out").encode(line) == ids
    )
    lost = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(line) != ids
    assert ("transformers and vLLM will not" in caplog.text) == lost


def test_a_token_added_by_transformers_starts_from_its_text(tmp_path, base):
    extended = transformers.AutoTokenizer.from_pretrained(base)
    extended.add_tokens([" mov eax"])
    extended.save_pretrained(tmp_path / "more")
    model.resize(base, tmp_path / "more", tmp_path / "out")
    rows = load(tmp_path / "out").model.embed_tokens.weight
    torch.testing.assert_close(rows[256], rows[ids_of(base, " mov eax")].mean(0))


@pytest.mark.parametrize(
    ("size", "letters", "message"),
    [(270, "xtromiea", "id 256 is 'aa' to the model and 'xx' here"), (257, "aeimortx", "only 257")],
)
def test_a_tokenizer_that_does_not_extend_the_models_is_refused(tmp_path, size, letters, message):
    base = make_model(tmp_path / "base", 260)
    with pytest.raises(TokenmillError, match=message):
        model.resize(base, make_tokenizer(tmp_path / "other", size, letters), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_llamas_tokenizer_is_refused_for_deepseek_coder(tmp_path, real_tokenizer):
    with pytest.raises(TokenmillError, match=r"31,9\d\d of the model's 32,022 ids"):
        model.resize(real_tokenizer("deepseek"), real_tokenizer("llama"), tmp_path / "out")


def test_output_needs_overwrite_and_is_never_the_input(tmp_path, base):
    more, out = make_tokenizer(tmp_path / "more", 260), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    (out / "adapter_config.json").write_text("{}")
    with pytest.raises(TokenmillError, match="--overwrite"):
        model.resize(base, more, out)
    with pytest.raises(TokenmillError, match=r"adapter_config\.json is not tokenmill's"):
        model.resize(base, more, out, overwrite=True)  # loaders would take it for an adapter
    (out / "adapter_config.json").unlink()
    with pytest.raises(TokenmillError, match="both input and output"):
        model.resize(base, more, base, overwrite=True)
    model.resize(base, more, out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"
    assert load(out).config.vocab_size == 260


@pytest.mark.parametrize("damage", ["cut weights", "no weights", "no head", "remote code"])
def test_a_model_that_cannot_be_loaded_gives_one_error(tmp_path, damage):
    base = make_model(tmp_path / "base", tied=False)
    weights = base / "model.safetensors"
    if damage == "cut weights":
        weights.write_bytes(weights.read_bytes()[:5000])
    elif damage == "no weights":
        weights.unlink()
    elif damage == "no head":
        load(base).model.save_pretrained(base)
    else:
        (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        (base / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    with pytest.raises(TokenmillError, match=r"Cannot load the model|lacks 1 of"):
        model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rows", [256, 258])
def test_declared_tokens_keep_their_rows_and_get_one_if_they_have_none(tmp_path, rows):
    base = make_model(tmp_path / "base", rows=rows)
    (base / "added_tokens.json").write_text('{"<|stop|>": 256, "<|go|>": 257}')
    (tmp_path / "a.txt").write_text("mite " * 50)
    tokenmill.vocab.extend(
        base, tmp_path / "a.txt", tmp_path / "more", new_tokens=2, check_transformers=False
    )
    model.resize(base, tmp_path / "more", tmp_path / "out")
    before, after = (
        load(folder).get_input_embeddings().weight for folder in (base, tmp_path / "out")
    )
    assert len(after) == 260 and after[:rows].equal(before)
    assert rows > 256 or torch.allclose(after[256], before.mean(0))


def test_sampling_settings_that_contradict_each_other_are_kept(tmp_path):
    base = make_model(tmp_path / "base")
    (base / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9}')
    model.resize(base, make_tokenizer(tmp_path / "more", 260), tmp_path / "out")
    saved = load(tmp_path / "out").generation_config
    assert (saved.temperature, saved.top_p, bool(saved.do_sample)) == (0.6, 0.9, False)


def test_a_weight_that_is_not_stored_is_not_called_quantized(tmp_path, monkeypatch):
    name = "model.layers.0.mlp.up_proj.weight"
    network = make_network()
    weights = network.state_dict()
    del weights[name]
    network.save_pretrained(tmp_path, state_dict=weights)
    # The model opens only if transformers takes the missing weight to be optional.
    monkeypatch.setattr(type(network), "_keys_to_ignore_on_load_missing", [name])
    stored = StoredModel(tmp_path)

    with pytest.raises(TokenmillError, match=f"lacks 1 .* such as {name}") as raised:
        stored.load(stored.network.get_parameter(name))
    assert not isinstance(raised.value, QuantizedWeight)
