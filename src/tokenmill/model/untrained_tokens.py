"""Untrained tokens: tokens of a dataset that the base model has rows for, but never learnt.

Base models often reserve their chat markers in this way. LoRA freezes the embeddings, so it could
not teach such a model to end its turn. `train` therefore trains these rows along with the new ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list

from tokenmill.core.progress import log, warn
from tokenmill.dataset.reader import Dataset
from tokenmill.model import embeddings
from tokenmill.model.starting_rows import initialize_rows
from tokenmill.model.untrained_rows import untrained_ids_in
from tokenmill.runner.job import is_first_process
from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab.summaries import first_tokens

_TOKENS_SHOWN = 8


def prepare_untrained_tokens(
    network: Any, dataset: Dataset, *, resumed_with: list[int] | None
) -> list[int]:
    """Return the sorted ids of the untrained tokens whose rows a run on `dataset` should train.

    In a new run, their rows and those of added tokens may get better starting values, in place.
    Every process must call this, before `network` is sharded or wrapped by PEFT, and all get the
    same result.

    Args:
        network: A transformers causal language model.
        dataset: The training split.
        resumed_with: The ids with which a resumed run began, or None for a new run. They are then
            the result, since its checkpoints fit no others. A warning names any that they lack.
    """
    tokenizer = dataset.load_tokenizer()
    # Under FSDP, only rank 0 may have loaded the weights.
    found: list[int] = find_untrained_tokens(network, dataset) if is_first_process() else []
    [found] = broadcast_object_list([found])
    if resumed_with is None:
        initialize_rows(network, tokenizer, found)
        if found and is_first_process():
            log.info(
                "Also training the embeddings of untrained tokens: %s", _shown(found, tokenizer)
            )
        return found
    if frozen := sorted(set(found) - set(resumed_with)):
        warn(
            "This run began without training the embeddings of tokens that the base model never "
            f"learnt ({_shown(frozen, tokenizer)}), and resumes in the same way, so the model may "
            "not learn to write them. To train them, start again with another --output."
        )
    return resumed_with


def find_untrained_tokens(network: Any, dataset: Dataset) -> list[int]:
    """Return the sorted ids of the tokens in `dataset` that the loaded model never learnt.

    A token counts if its input row looks untrained. If only its row in an untied head does, it must
    have loss somewhere: a BOS is never predicted, and needs no output row. Tokens that were added
    after pretraining are left out. The dataset is read only if some row looks untrained.
    """
    tokenizer = dataset.load_tokenizer()
    pretrained_tokens = embeddings.new_token_ids(network, tokenizer).start
    untrained_inputs = untrained_ids_in(
        network.get_input_embeddings(), tokenizer, pretrained_tokens=pretrained_tokens
    )
    untrained_outputs = set()
    if not embeddings.is_tied(network):
        untrained_outputs = untrained_ids_in(
            network.get_output_embeddings(), tokenizer, pretrained_tokens=pretrained_tokens
        )
    if not untrained_inputs and not untrained_outputs:
        return []
    occurs, has_loss = _token_use(dataset, tokenizer.vocab_size)
    read = {token for token in untrained_inputs if occurs[token]}
    written = {token for token in untrained_outputs if has_loss[token]}
    return sorted(read | written)


def _token_use(dataset: Dataset, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Read all of `dataset`, and return which tokens occur and which are targets of the loss.

    Both are bool arrays of the length `vocab_size`, indexed by token id. A document's first token
    is never a target. In a dataset without loss masks, all the others are.
    """
    occurs = np.zeros(vocab_size, np.bool_)
    has_loss = np.zeros(vocab_size, np.bool_)
    for ids, loss_mask in dataset.documents():
        occurs[ids] = True
        targets = ids[1:]  # Nothing predicts a document's first token.
        if loss_mask is not None:
            targets = targets[loss_mask[1:]]
        has_loss[targets] = True
    return occurs, has_loss


def token_names(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    """Return the token of each id, as the tokenizer's vocabulary writes it."""
    return [tokenizer.id_to_token(token) or str(token) for token in ids]


def _shown(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return first_tokens(token_names(ids, tokenizer), _TOKENS_SHOWN)
