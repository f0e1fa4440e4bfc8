"""Run one splitter as a library call, in a process of its own, for `split.py`.

    python benchmarks/split_peers.py NAME TOKENIZER_JSON MAX_TOKENS < TEXTS.json

It reads a JSON list of texts, and prints `[CPU-seconds, the pieces of each text]` as JSON. Only the
splitting is timed. Each splitter is imported when it is used, so the others need not be installed.
"""

import json
import sys
import time

import tokenizers

# Each `load_` function takes the path of a tokenizer.json and a limit in tokens. It returns a
# function from a text to its pieces, which uses the library's defaults unless a comment says so.


def load_split_text(tokenizer_file, max_tokens):
    """Load tokenmill's own `split_text`."""
    import tokenmill

    tokenizer = tokenmill.Tokenizer.load(tokenizer_file)
    tokenizer.encode("The first call loads the engine.")

    def split(text):
        spans = tokenmill.split_text(text, tokenizer, max_tokens=max_tokens)
        return [text[span.start : span.end] for span in spans]

    return split


def load_slicing_script(tokenizer_file, max_tokens):
    """Load what people write themselves: encode the text, slice the ids, and decode each slice."""
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)

    def split(text):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        slices = [ids[start : start + max_tokens] for start in range(0, len(ids), max_tokens)]
        return [tokenizer.decode(each, skip_special_tokens=False) for each in slices]

    return split


def load_semchunk(tokenizer_file, max_tokens):
    """Load semchunk, counting with `tokenizers`."""
    import semchunk

    return semchunk.chunkerify(tokenizers.Tokenizer.from_file(tokenizer_file), max_tokens)


def load_chonkie(tokenizer_file, max_tokens):
    """Load chonkie's `RecursiveChunker`, counting with `tokenizers`."""
    return recursive_chunker(tokenizers.Tokenizer.from_file(tokenizer_file), max_tokens)


def load_chonkie_on_tokie(tokenizer_file, max_tokens):
    """Load chonkie's `RecursiveChunker`, counting with `tokie`, its makers' faster tokenizer."""
    import tokie

    return recursive_chunker(tokie.Tokenizer.from_json(tokenizer_file), max_tokens)


def recursive_chunker(tokenizer, max_tokens):
    """Return a function from a text to the pieces that chonkie cuts with this loaded tokenizer."""
    import chonkie

    chunker = chonkie.RecursiveChunker(tokenizer, chunk_size=max_tokens)
    return lambda text: [chunk.text for chunk in chunker.chunk(text)]


def load_semantic_text_splitter(tokenizer_file, max_tokens):
    """Load semantic-text-splitter."""
    from semantic_text_splitter import TextSplitter

    # By default it trims white space, and its pieces could not rejoin.
    splitter = TextSplitter.from_huggingface_tokenizer_file(tokenizer_file, max_tokens, trim=False)
    return splitter.chunks


PEERS = {
    "slicing-script": load_slicing_script,
    "semchunk": load_semchunk,
    "chonkie": load_chonkie,
    "chonkie-on-tokie": load_chonkie_on_tokie,
    "semantic-text-splitter": load_semantic_text_splitter,
}
SPLITTERS = {"split_text": load_split_text, **PEERS}


def main():
    name, tokenizer_file, max_tokens = sys.argv[1:]
    split = SPLITTERS[name](tokenizer_file, int(max_tokens))
    texts = json.load(sys.stdin)

    started = time.process_time()
    documents = [split(text) for text in texts]
    seconds = time.process_time() - started
    json.dump([seconds, documents], sys.stdout)


if __name__ == "__main__":
    main()
