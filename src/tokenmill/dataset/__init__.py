"""The dataset format: write, index, pack, read, load, derive, verify and inspect."""
