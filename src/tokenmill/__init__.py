"""Turn raw text into training-ready tokens, and fit tokenizers and models to a new domain."""
