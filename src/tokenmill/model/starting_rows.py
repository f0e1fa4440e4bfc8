"""Initialize the embedding rows from which training would start badly.

Most untrained rows train from the values that they have, since a model may rely on them however
little they were trained. Two kinds get other values first: an input row of zeros, and the output
row of a stop token that the model has never written. An adapter stores the whole value of each row
that it trains, so it needs no record of this.
"""

from collections.abc import Sequence
from typing import Any

from tokenmill.core.progress import log
from tokenmill.model import embeddings
from tokenmill.model.new_tokens import decompose_new_tokens
from tokenmill.model.untrained_rows import mean_row, untrained_ids_in
from tokenmill.runner.job import is_first_process
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files.configs import stop_ids

# An input row counts as zero if its norm is below this share of a typical row's.
_ZERO_NORM_SHARE = 1e-3
# Storing a row in bf16 changes it by less than this share of a typical row's norm.
_ROUNDING_SHARE = 0.005
_SAMPLED_ROWS = 1024


def initialize_rows(network: Any, tokenizer: Tokenizer, untrained_ids: Sequence[int]) -> None:
    """Give rows that are about to train a value from which they can learn, in place.

    A stop token that the model has never written gets the output row of one that it has learnt. A
    token in `untrained_ids` whose input row is zero gets the mean of the rows that spell it.

    `untrained_ids` are the tokens of the original vocabulary that pretraining did not train. Only
    the rows of `untrained_ids` and of new tokens change, and the caller must train them all.
    `tokenizer` is the dataset's, which has its stop tokens. A model on the meta device is left
    alone.
    """
    if network.get_input_embeddings().weight.is_meta:
        return
    # This comes first, since it must see a tied matrix as the base has it.
    _initialize_stop_tokens(network, tokenizer, untrained_ids)
    _initialize_zero_rows(network, tokenizer, untrained_ids)


def _initialize_stop_tokens(
    network: Any, tokenizer: Tokenizer, untrained_ids: Sequence[int]
) -> None:
    """Copy the output row of the base's end-of-text token to each stop token that it never wrote.

    The end-of-text token is the first learnt stop token in the generation config of `network`, or
    else in `tokenizer`. The head changes in place.

    The model already knows where a text may end. From a placeholder it would have to learn that
    anew, and at LoRA's learning rate a short run moves a row too little. Nothing changes if the
    base has no stop token that it has learnt.
    """
    unwritten_stops = _stops_never_written(network, tokenizer, untrained_ids)
    if not unwritten_stops:
        return
    learnt_stops = [
        token
        for token in [*_own_stop_ids(network), *tokenizer.stop_ids]
        if token not in unwritten_stops and not _has_placeholder_row(network, tokenizer, token)
    ]
    if not learnt_stops:
        return
    end_of_text = learnt_stops[0]
    matrix = network.get_output_embeddings().weight.detach()
    for token in unwritten_stops:
        matrix[token] = matrix[end_of_text]
        if is_first_process():
            log.info(
                "The output embedding of the stop token %s is initialized from that of %s.",
                tokenizer.id_to_token(token),
                tokenizer.id_to_token(end_of_text),
            )


def _stops_never_written(
    network: Any, tokenizer: Tokenizer, untrained_ids: Sequence[int]
) -> list[int]:
    """Return the stop tokens of `tokenizer`, new or in `untrained_ids`, that the head never learnt.

    A chat model can write its end of turn with a row that fine-tuning has hardly moved, and
    replacing that row would undo what it learnt. So a token at which `network` already stops counts
    only if its row has not moved at all.
    """
    head = network.get_output_embeddings()
    new_ids = embeddings.new_token_ids(network, tokenizer)
    candidates = [token for token in tokenizer.stop_ids if token in new_ids]
    if untrained_stops := set(tokenizer.stop_ids).intersection(untrained_ids):
        # Some of these may be untrained only as inputs.
        untrained_outputs = untrained_ids_in(head, tokenizer, pretrained_tokens=new_ids.start)
        candidates += sorted(untrained_stops & untrained_outputs)
    own_stops = _own_stop_ids(network)
    return [
        token
        for token in candidates
        if token not in own_stops or _has_placeholder_row(network, tokenizer, token)
    ]


def _own_stop_ids(network: Any) -> list[int]:
    """Return the ids in the head of `network` at which its own generation config stops."""
    stops = stop_ids({"eos_token_id": network.generation_config.eos_token_id})
    return [token for token in stops if token < len(network.get_output_embeddings().weight)]


def _has_placeholder_row(network: Any, tokenizer: Tokenizer, token: int) -> bool:
    """Return True if the output row of `token` has a value that resizing gives, up to rounding.

    That is zero, the mean of the pretrained rows, or for a new token what any `--start` makes of
    the tokens that spell it.
    """
    matrix = network.get_output_embeddings().weight.detach()
    new_ids = embeddings.new_token_ids(network, tokenizer)
    placeholders = [0.0, mean_row(matrix[: new_ids.start])]
    parts = []
    if token in new_ids:
        parts = decompose_new_tokens(tokenizer, new_ids)[new_ids.index(token)]
    if parts:
        base_rows = matrix[parts].float()
        placeholders += [
            embeddings.initial_row(base_rows, "mean", is_input=False),
            embeddings.initial_row(base_rows, "ends", is_input=False),
            # A tied head has the input rows.
            embeddings.initial_row(base_rows, "last", is_input=True),
        ]
    tolerance = _ROUNDING_SHARE * _sample_of(matrix).norm(dim=1).median()
    row = matrix[token].float()
    return any((row - placeholder).norm() < tolerance for placeholder in placeholders)


def _initialize_zero_rows(network: Any, tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
    """Start each of `tokens` whose input row is zero from the mean of the tokens that spell it.

    The input embeddings change in place. Members of `tokens` do not count in a spelling. If nothing
    else spells a token, it gets the mean of a sample of all rows.

    A zero row cannot be trained: each normalization layer multiplies its gradient, until that
    overflows.
    """
    matrix = network.get_input_embeddings().weight.detach()
    sample = _sample_of(matrix)
    zero_norm = _ZERO_NORM_SHARE * sample.norm(dim=1).median()
    for token in tokens:
        if matrix[token].float().norm() >= zero_norm:
            continue
        spelling = tokenizer.encode(tokenizer.id_to_token(token) or "")
        parts = [part for part in spelling if part not in tokens]
        # There may be none, since a token that is not special is spelled by itself.
        source_rows = matrix[parts].float() if parts else sample
        matrix[token] = source_rows.mean(0).to(matrix)


def _sample_of(matrix: Any) -> Any:
    """Return about a thousand evenly spaced rows of `matrix`, in float32."""
    stride = max(len(matrix) // _SAMPLED_ROWS, 1)
    return matrix[::stride].float()
