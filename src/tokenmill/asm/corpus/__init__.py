"""From a folder of C to a corpus of listings."""
