"""What a trainer should be given, worked out from a dataset's rows and documents."""

from itertools import accumulate, pairwise

import numpy as np

import tokenmill

SPLITS = ("train", "val")


def sample(ids, mask):
    """Ids and labels. Nothing predicts a sample's first token."""
    return list(map(int, ids)), [-100, *np.where(mask, np.array(ids, int), -100)[1:].tolist()]


def cut(lengths, *columns):
    edges = [0, *accumulate(lengths)]
    return [tuple(column[a:b] for column in columns) for a, b in pairwise(edges)]


def pieces_of(row):
    return [sample(*piece) for piece in cut(row.lengths, row.ids, row.loss_mask)]


def rows(built, split="train"):
    """Each row, as the samples in it."""
    return [pieces_of(row) for row in tokenmill.open_dataset(built.folder, split)]


def pieces(built, split="train"):
    return [piece for row in rows(built, split) for piece in row]


def documents(built, split="train", most=33):
    """Each document, cut every `most` tokens."""
    return [
        sample(ids[n : n + most], built.expected[tuple(ids)][n : n + most])
        for ids in built.documents(split)
        for n in range(0, len(ids), most)
    ]


def pairs(built, split="train"):
    """The two sides of each pair, checked against what went in."""
    dataset = tokenmill.open_dataset(built.folder, split)
    found = [(*pieces_of(pair.chosen), *pieces_of(pair.rejected)) for pair in dataset]
    sides = [side for pair in found for side in pair]
    assert sides and sides == [sample(ids, built.expected[*ids]) for ids, _ in sides]
    return found


def windows(built, split="train"):
    tokens = built.tokens(split)
    return [tokens[n : n + 33] for n in range(0, len(tokens) - 32, 33)]
