"""`version-1` is a mix of text and chats in format version 1. Never write it again."""

import json
from pathlib import Path

from corpora import all_rows

import tokenmill

STORED = Path(__file__).with_name("version-1")
ROWS = json.loads(STORED.with_suffix(".json").read_text())


def test_it_opens_whole():
    assert tokenmill.verify(STORED).documents == 10
    assert all_rows(STORED) == ROWS
    dataset = tokenmill.open_dataset(STORED)
    tokenizer = tokenmill.Tokenizer.load(STORED / "tokenizer")
    trained = {
        tokenizer.decode(document.ids[document.loss_mask])
        for document in dataset.documents()
        if document.loss_mask is not None
    }
    assert trained and trained <= {f" {word}</s>" for word in ("one", "two", "three", "four")}
    places = {piece[:2] for row in range(len(dataset)) for piece in dataset.pieces(row)}
    assert ("text.jsonl", 7) in places


def test_its_documents_repack_to_the_same_rows(tmp_path):
    tokenmill.repack(STORED, tmp_path)
    assert all_rows(tmp_path) == ROWS
