"""Fit a causal language model to a tokenizer, train it, merge it and evaluate it.

Importing this package needs no torch; calling its functions needs the `train` extra. Modules that
import torch or transformers at the top are therefore imported only inside functions.

A model passes through the commands in this order, and each reads what the one before wrote:

1. `resizing.py` adds an embedding row for each new token of an extended tokenizer. `new_tokens.py`
   finds the base tokens that each one replaces, and `embeddings.py` changes the matrices.
2. `distillation.py` trains only those rows. `snippets.py` samples the text, and `student.py` is the
   module that is trained, with its parts in `row_update.py` and `calibration.py`.
3. `training.py` fine-tunes on a dataset. `batches.py` feeds it, `tuning.py` chooses the weights to
   train, `loss.py` computes the loss, and `preflight.py` and `memory.py` check it beforehand.
   `untrained_tokens.py` adds the dataset's tokens that the base never learnt to the rows that
   train. `untrained_rows.py` recognizes them. `starting_rows.py` initializes zero rows and the
   rows of stop tokens. `attention.py` chooses the attention, and `layouts.py` the way to keep
   packed documents apart, which may be that of `unpacking.py`. Trials of a model use
   `gradient_probe.py`. `sharding.py` has what FSDP and DeepSpeed need.
4. `merging.py` saves an adapter and its base as one model, through `adapters.py`.
5. `evaluation.py` scores the sequences from `eval_sequences.py`, and `generation.py` continues
   prompts. Both get their model from `inference.py`.

Steps 2 and 3 are each a `TrainingRun` (`runs.py`), which owns the output folder and resumes.
`options.py` has their options, and `recipe.py` turns those into arguments for the `Trainer` in
`trainer.py`, whose validation loss comes from `validation.py`. `callbacks.py` and `loss_plot.py`
report progress. For `inspect --step`, `run_record.py` reads a run's folder, and `batch_order.py`
works out the rows of each step.

All commands share `loading.py`, `saving.py` and `devices.py`. `read_only.py` handles new tokens
that a model never writes, and `metadata.py` carries them from one command to the next. `stored/`
writes each whole model as a copy of its base's folder, and `full_tuning.py` gives it the weights of
`--tune full`. `adapter_check.py`, `checkpoints.py` and `padding_row.py` prove that what a run saves
can be loaded.

No module has a list of model families. `architectures.py` chooses a model's class,
`token_tensors.py` finds its tensors that are indexed by token id, and `lora_targets.py` its layers
for LoRA, all from the model's structure.

Throughout, `model` is a hub name or a folder, and `network` is the loaded PyTorch module. A *new*
token is one that an extended tokenizer adds to the pretrained model's *base* tokens.
"""

from tokenmill.model.batches import Collator, TorchDataset
from tokenmill.model.distillation import distill
from tokenmill.model.evaluation import evaluate
from tokenmill.model.merging import merge
from tokenmill.model.resizing import resize
from tokenmill.model.training import train

eval = evaluate

__all__ = ["Collator", "TorchDataset", "distill", "eval", "evaluate", "merge", "resize", "train"]
