"""Other kinds of tuning, heads that must be untied, and the families that are refused."""

import json

import pytest
from conformance import (
    BASE_IDS,
    MIXED_IDS,
    QUICKLY,
    TRAINING,
    Witness,
    assert_same_logits,
    check_other_tuning,
    load_whole,
    logits_of,
    table_row,
)
from helpers import exhaustive, slow
from tiny_families import TOKENS, make_family
from tiny_models import Interrupt

from tokenmill import TokenmillError, model

NO_STEP = [Interrupt(0, AssertionError)]


def refused(reason):
    """Return the families that the manual says are refused for `reason`, as test parameters."""
    first, *others = table_row(reason)[0]
    return [*slow(first), *exhaustive(*others)]


@pytest.mark.parametrize("tune", ["rows", "embeddings", "full"])
@pytest.mark.parametrize(
    "family",
    [*slow("gemma4", "qwen3_5_moe"), *exhaustive("gpt_oss", "llama4", "mamba", "qwen3_vl_moe")],
)
def test_other_kinds_of_tuning(tmp_path, inputs, family, tune):
    check_other_tuning(family, tune, tmp_path, inputs)


@pytest.mark.parametrize("family", slow("qwen3_5", "qwen2_5_vl", "llava", "gpt_neox"))
def test_a_head_that_is_untied_is_stored_where_transformers_finds_it(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family, tied=True)
    before = load_whole(base, family)
    assert before.get_output_embeddings().weight is before.get_input_embeddings().weight

    model.resize(base, inputs.tokenizer, tmp_path / "resized", start="ends")

    after = load_whole(tmp_path / "resized", family)
    assert not after.get_output_embeddings().weight.equal(after.get_input_embeddings().weight)
    assert_same_logits(logits_of(after, BASE_IDS)[..., :TOKENS], logits_of(before, BASE_IDS))


@pytest.mark.parametrize("family", refused("The model is not causal"))
def test_a_model_that_sees_ahead_is_refused(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    resized = model.resize(base, inputs.tokenizer, tmp_path / "resized").output
    with pytest.raises(TokenmillError, match="Give a causal language model"):
        model.train(resized, inputs.dataset, tmp_path / "out", tune="full", callbacks=NO_STEP)


@pytest.mark.parametrize("family", refused("The model normalizes its embeddings"))
def test_rows_that_peft_would_get_wrong_are_refused(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    resized = model.resize(base, inputs.tokenizer, tmp_path / "resized").output
    with pytest.raises(TokenmillError, match="Use --tune embeddings"):
        model.train(resized, inputs.dataset, tmp_path / "out", callbacks=NO_STEP, **TRAINING)
    check_other_tuning(family, "embeddings", tmp_path / "advised", inputs)


@pytest.mark.parametrize("family", exhaustive(*table_row("PEFT does not detect")[0]))
def test_a_tie_that_peft_misses_is_refused(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    resized = model.resize(base, inputs.tokenizer, tmp_path / "resized").output
    with pytest.raises(TokenmillError, match="Use --tune full"):
        model.train(resized, inputs.dataset, tmp_path / "out", callbacks=NO_STEP)
    check_other_tuning(family, "full", tmp_path / "advised", inputs)


@pytest.mark.parametrize("family", exhaustive("kosmos-2.5"))
def test_a_model_whose_positions_do_not_start_at_0_trains_as_it_is_run(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    resized = model.resize(base, inputs.tokenizer, tmp_path / "resized").output
    trained = model.train(resized, inputs.dataset, tmp_path / "out", tune="full", **TRAINING)
    scored = model.evaluate(resized, inputs.dataset, limit=2, precision="fp32")
    assert trained.val_loss_before == pytest.approx(scored.loss, abs=1e-4)


@pytest.mark.parametrize("family", exhaustive(*table_row("transformers erases")[0]))
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_padding_row_that_would_be_erased_is_refused(tmp_path, inputs, family, tune):
    base = make_family(tmp_path / "base", family)
    resized, result = tmp_path / "resized", tmp_path / "trained"
    model.resize(base, inputs.tokenizer, resized)
    with pytest.raises(TokenmillError, match="Set pad_token_id to null"):
        model.train(resized, inputs.dataset, tmp_path / "out", tune=tune, callbacks=NO_STEP)

    config = resized / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"pad_token_id": None}))
    witness = Witness()
    model.train(resized, inputs.dataset, result, tune=tune, callbacks=[witness], **TRAINING)
    if tune == "lora":
        result = model.merge(result, tmp_path / "merged").output
    assert_same_logits(logits_of(load_whole(result, family), MIXED_IDS), witness.logits)


@pytest.mark.parametrize("family", exhaustive(*table_row("The output head reads")[0]))
def test_a_head_that_cannot_be_distilled_is_refused(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    resized = model.resize(base, inputs.tokenizer, tmp_path / "resized").output
    with pytest.raises(TokenmillError, match="Use tokenmill model train --tune rows"):
        model.distill(resized, inputs.text, tmp_path / "out", seq_len=8, **QUICKLY)
    check_other_tuning(family, "rows", tmp_path / "advised", inputs)


@pytest.mark.parametrize("family", exhaustive("cpmant"))
def test_resizing_keeps_a_prompt_whose_rows_follow_the_vocabulary(tmp_path, inputs, family):
    base = make_family(tmp_path / "base", family)
    resized = model.resize(base, inputs.tokenizer, tmp_path / "resized").output
    assert_same_logits(
        logits_of(load_whole(resized, family), BASE_IDS)[..., :TOKENS],
        logits_of(load_whole(base, family), BASE_IDS),
    )
