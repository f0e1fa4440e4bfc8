"""Find input files, plan shards from them, and read their records."""
