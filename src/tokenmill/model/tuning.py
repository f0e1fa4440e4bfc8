"""Choose the weights that training changes."""

import warnings
from typing import Any, Literal

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings

Tune = Literal["lora", "rows", "embeddings", "full"]


def make_trainable(
    network: Any, tune: Tune, new_rows: range, rank: int, alpha: float, dropout: float
) -> Any:
    if tune == "full":
        return network
    from peft import LoraConfig, TrainableTokensConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    tied = embeddings.is_tied(network)
    matrices = [embeddings.name_of(network, network.get_input_embeddings())]
    if not tied:  # PEFT makes a tied head follow the input rows.
        matrices.append(embeddings.name_of(network, network.get_output_embeddings()))
    if tune == "rows":
        if not new_rows:
            raise TokenmillError(
                "--tune rows trains the rows of new tokens, and this model has none. "
                "Run tokenmill model resize first, or use --tune lora."
            )
        config = TrainableTokensConfig(target_modules=matrices, token_indices=list(new_rows))
    else:
        of_rows: dict[str, Any] = {}
        if tune == "embeddings":
            of_rows = {"modules_to_save": matrices, "ensure_weight_tying": tied}
        elif new_rows:
            of_rows = {"trainable_token_indices": {name: list(new_rows) for name in matrices}}
        config = LoraConfig(
            r=rank,
            lora_alpha=alpha,
            lora_dropout=dropout,
            target_modules="all-linear",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
            **of_rows,
        )
    config.task_type = "CAUSAL_LM"
    with warnings.catch_warnings():
        if tune == "rows":  # It does tie them.
            warnings.filterwarnings("ignore", ".*no implementation exists to tie the adapters")
        adapted = get_peft_model(network, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # In bf16, most of an optimizer's steps round to nothing.
            parameter.data = parameter.data.float()
    return adapted
