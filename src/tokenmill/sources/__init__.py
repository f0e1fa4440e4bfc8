"""Plan shards from the input alone, and read their records."""

from tokenmill.sources.corpus import Corpus

__all__ = ["Corpus"]
