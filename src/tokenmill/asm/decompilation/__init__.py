"""Turn listings into C with a model, and score the C."""
