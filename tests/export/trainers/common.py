"""Take a trainer's batches apart, and compute the losses that it should report."""

import importlib.util
import shutil
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid


def skip_start_up(*packages):
    """Import packages without their `__init__.py`, which loads code that needs a GPU build."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def save_model(folder, export, seed=None):
    from tiny_models import make_network

    network = make_network(64, tied=False)
    network.config.summary_dropout_prob = 0.0  # in the head of LLaMA-Factory's reward model
    if seed is not None:
        torch.manual_seed(seed)
        torch.nn.init.normal_(network.get_input_embeddings().weight, std=0.1)
    network.save_pretrained(shutil.copytree(export / "tokenizer", folder))
    return network


def samples_in(batch):
    """Each sample's ids and labels, as the model will tell them apart, without padding."""
    found, mask = [], batch.get("attention_mask")
    for n, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        if mask is None:
            starts, end = np.flatnonzero(batch["position_ids"][n] == 0), len(ids)
        elif mask.ndim == 2:
            starts, end = [0], int(mask[n].bool().sum())
        else:
            sees = (mask[n, 0] == 0).sum(1)
            starts, end = np.flatnonzero(sees == 1), int(sees.bool().sum())
        assert (labels[end:] == -100).all()
        found += [(ids[a:b].tolist(), labels[a:b].tolist()) for a, b in pairwise([*starts, end])]
    return found


@torch.no_grad()
def log_likelihood(network, sample):
    """Of a sample's labels, when it is alone in the model."""
    ids, labels = map(torch.tensor, sample)
    logits = network(input_ids=ids[None]).logits[0, :-1]
    return -cross_entropy(logits, labels[1:], reduction="sum")


def check_fine_tuning(steps, network, expected, unpack=samples_in, *, once=True):
    """The steps hold the expected samples, and the first loss is that of its own."""
    assert len(steps) >= 2
    seen = [each for batch, _, _ in steps for each in unpack(batch)]
    assert sorted(seen) == sorted(expected) if once else {*map(str, seen)} == {*map(str, expected)}
    batch, _, loss = steps[0]
    trained = sum(label != -100 for _, labels in unpack(batch) for label in labels)
    total = sum(log_likelihood(network, each) for each in unpack(batch))
    assert loss == pytest.approx(-total.item() / trained, rel=1e-5)


def check_pairs(steps, expected, unpack, score):
    """An epoch holds the expected pairs, and the first loss is that of the sides' scores."""

    def pairs_in(batch):
        sides = unpack(batch)
        return list(zip(sides[: len(sides) // 2], sides[len(sides) // 2 :], strict=True))

    assert len(steps) >= 2
    assert sorted(pair for batch, _, _ in steps for pair in pairs_in(batch)) == sorted(expected)
    batch, _, loss = steps[0]
    with torch.no_grad():
        margins = torch.stack([score(a) - score(b) for a, b in pairs_in(batch)])
    assert margins.abs().max() > 0.01
    assert loss == pytest.approx(-logsigmoid(margins).mean().item(), rel=1e-4)


def dpo_score(network, reference, beta=0.1):
    return lambda side: beta * (log_likelihood(network, side) - log_likelihood(reference, side))
