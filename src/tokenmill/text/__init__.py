"""Raw text: `pretrain` and `split`."""
