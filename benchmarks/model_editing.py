"""Compare the memory of `model resize` and `model merge` with that of transformers and PEFT.

    python benchmarks/model_editing.py

The model has TinyLlama's layers and GPT-2's vocabulary, in bf16, with constant values. Each command
runs in a process of its own. It needs 5 GB in the temporary folder.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from measure import TOKENMILL, measure

from tokenmill import vocab

TOKENIZER = "openai-community/gpt2"
SHAPE = {
    "vocab_size": 50257,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
# The programs that do each command's job with transformers and PEFT.
PEERS = {
    "resize": """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("base")
model.resize_token_embeddings(50258, mean_resizing=False)
model.save_pretrained("out")
""",
    "merge": """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("base")
import peft
model = peft.PeftModel.from_pretrained(model, "adapter")
model.merge_and_unload().save_pretrained("out")
""",
}
COMMANDS = {
    "resize": "model resize base -t extended -o out",
    "merge": "model merge adapter --base base --dtype bfloat16 -o out",
}


def write_inputs(folder):
    """Write the model `base`, a tokenizer `extended` by one token, and a LoRA `adapter`."""
    with torch.device("meta"):
        network = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).bfloat16()
    network.to_empty(device="cpu")
    for parameter in network.parameters():
        parameter.data.fill_(0.01)
    network.save_pretrained(folder / "base", max_shard_size="1GB")
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "base")
    vocab.extend(folder / "base", output=folder / "extended", special=["<|new|>"])
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(network, config).save_pretrained(folder / "adapter")


def main():
    """Write the inputs, and print the cost of each command beside that of its peer."""
    # That check runs AutoTokenizer in a second process, which the peers have no need of.
    os.environ["TOKENMILL_ASK_TRANSFORMERS"] = "0"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        for job, command in COMMANDS.items():
            ours = measure([*TOKENMILL, *command.split()], cwd=folder)
            shutil.rmtree(folder / "out")
            peer = measure([sys.executable, "-c", PEERS[job]], cwd=folder)
            shutil.rmtree(folder / "out")
            ratio = ours.peak_megabytes / peer.peak_megabytes
            print(f"{job:6}  tokenmill {ours}  peer {peer}  memory ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
