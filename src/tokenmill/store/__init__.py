"""The dataset format: manifest, writer and reader."""
