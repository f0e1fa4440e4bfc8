"""The table of commands. A command's module is imported only when it is run or asked about."""

# The words that start a group of commands, and its description. The top level has no words.
GROUPS = {
    "": "Turn raw text into training-ready tokens, and fit tokenizers and models to a domain.",
    "tokenizer": "Train, merge, extend, convert and compare tokenizers.",
    "asm": "Build a corpus of assembly from C.",
    "model": "Resize, distill, train, merge and evaluate a model.",
    "decompile": "Turn assembly into C with a model, and score the C.",
}

# For the words that are typed: the function as `module:name` under `tokenmill`, and its line in
# the list of commands.
COMMANDS = {
    "count": ("text.count:count", "Count tokens and lengths, without writing a dataset."),
    "pretrain": ("text.pretrain:pretrain", "Tokenize, shuffle and pack text into rows."),
    "sft": ("chat.sft:sft", "Turn conversations into rows with loss masks."),
    "preference": ("chat.preference:preference", "Turn chosen and rejected answers into pairs."),
    "import": ("tools.importing.command:import_tokens", "Make a dataset from existing token ids."),
    "split": ("text.split:split", "Cut long documents to a token limit."),
    "inspect": (
        "tools.inspection.inspect:inspect",
        "Show a dataset, a row, or a training step's batch.",
    ),
    "verify": ("tools.verify:verify", "Check a dataset for missing or damaged files."),
    "repack": ("tools.repack:repack", "Give a dataset a new row length, packing or shuffle."),
    "mix": ("tools.mixing.mix:mix", "Blend datasets by share of tokens."),
    "export": ("exporters.export:export", "Write a dataset for another trainer, or as text."),
    "tokenizer train": ("vocab.training.train:train", "Train a new tokenizer."),
    "tokenizer merge": (
        "vocab.extension.merge:merge",
        "Append one SentencePiece model to another.",
    ),
    "tokenizer extend": ("vocab.extension.extend:extend", "Add tokens for a domain or a language."),
    "tokenizer convert": ("vocab.conversion:convert", "Convert a tokenizer to tokenizer.json."),
    "tokenizer compare": (
        "vocab.comparison.compare:compare",
        "Compare tokenizers on a corpus.",
    ),
    "asm build": ("asm.corpus.build:build", "Compile and disassemble a folder of C."),
    "asm lines": ("asm.corpus.lines:lines", "Write assembly as text, one instruction per line."),
    "asm held-out": (
        "asm.decompilation.held_out:held_out",
        "Extract the functions in the validation split.",
    ),
    "model resize": ("model.resizing:resize", "Add embeddings for a tokenizer's new tokens."),
    "model distill": ("model.distillation:distill", "Teach a model to read its new tokens."),
    "model train": ("model.training:train", "Train a model on a dataset."),
    "model merge": ("model.merging:merge", "Merge an adapter into its base model."),
    "model eval": ("model.evaluation:evaluate", "Measure the loss on a text or a dataset."),
    "decompile run": ("asm.decompilation.run:decompile", "Decompile functions with a model."),
    "decompile score": ("asm.decompilation.score:score", "Compile and test the decompiled C."),
}

# The commands that can run under torchrun. Only rank 0 prints their summary.
DISTRIBUTED_COMMANDS = {"model distill", "model train"}
