"""datatrove reads its export."""

import pytest
from datatrove.utils.dataset import DatatroveFolderDataset
from export.samples import SPLITS

import tokenmill


@pytest.mark.parametrize(("name", "token_size"), [("narrow", 2), ("wide", 4)])
def test_datatrove_folder_dataset(request, name, token_size, tmp_path):
    built = request.getfixturevalue(name)
    summary = tokenmill.export(built.folder, tmp_path, format="datatrove")
    assert any(f"seq_len=32, token_size={token_size}" in note for note in summary.notes)
    for split in SPLITS:
        dataset = DatatroveFolderDataset(
            str(tmp_path / split), seq_len=32, token_size=token_size, return_positions=True
        )
        tokens = built.tokens(split)
        starts = [n == 0 for ids in built.documents(split) for n in range(len(ids))]
        assert len(dataset) == len(tokens) // 33
        for row in range(len(dataset)):
            window = slice(33 * row, 33 * row + 33)
            assert dataset[row]["input_ids"].tolist() == tokens[window]
            assert (dataset[row]["positions"] == 0).tolist()[1:] == starts[window][1:]
