"""Edit a model as it is stored, so that whatever we do not change stays as it was.

Loading a model and saving it again needs memory for all of it. It also drops the tensors that
transformers does not use, such as those for multi-token prediction, drops the processor's files,
and rewrites `config.json` in a form that older versions misread. So a command does this instead:

1. It opens a `StoredModel` (`model.py`), whose `network` has real values for only its vectors and
   its embeddings. The other matrices are placeholders.
2. It changes that network in place, and registers any edits to matrices that are not loaded.
3. `write_model` (`writing.py`) copies the folder, and rewrites the changed tensors one at a time.

`weight_files.py` reads and writes the weights' files. `layout.py` relates the stored tensors to the
network's, which transformers may rename, fuse or split. `stale_buffers.py` finds the stored
tensors to leave out. `folder.py` downloads and copies the other files, `configs.py` updates the
JSON files, and `card.py` writes the model card. Most of these modules import torch.
"""
