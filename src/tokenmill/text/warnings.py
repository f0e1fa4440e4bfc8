"""The warnings that `pretrain` and `count` give about the texts that they have encoded."""

from collections.abc import Mapping
from pathlib import Path

from tokenmill.core.progress import warn
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.tables import DOCUMENT, read_chunks, shard_file
from tokenmill.sources.formats.stored import is_plain_text
from tokenmill.text.encoder import SPELLING_PREFIX

# A plain text is worth dividing if it has this many tokens, and this share of its dataset's.
_LONG_TEXT_TOKENS = 100_000
_LONG_TEXT_SHARE = 0.01


def warn_of_texts(
    counters: Mapping[str, int], eos: str, *, has_plain_text: bool, can_parse_special: bool = True
) -> None:
    """Warn of documents that spell the token `eos` or any special token, and of unknown tokens.

    `counters` are those of `TextCounters.shown`, which a finished dataset still has. Without
    `can_parse_special`, the run's options rule out `--parse-special`, so it is not advised.
    `has_plain_text` says that an input is a plain text file, for which `--separator` is advised.
    """
    _warn_of_spelt_tokens(
        counters, eos, has_plain_text=has_plain_text, can_parse_special=can_parse_special
    )
    if count := counters.get("documents_with_a_code_marker", 0):
        warn(
            f"{count:,} document(s) contain the text of a fill-in-the-middle or repository "
            "marker. The tokenizer does not mark it as special, so it was encoded as the marker "
            "token, as it is when the model is served. With --fim or --join-by, it stays plain "
            "text."
        )
    if count := counters.get("unknown_tokens", 0):
        warn(
            f"{count:,} unknown token(s) stand for characters that the tokenizer lacks. "
            "To keep those characters, use a byte-level tokenizer."
        )


def _warn_of_spelt_tokens(
    counters: Mapping[str, int], eos: str, *, has_plain_text: bool, can_parse_special: bool
) -> None:
    """Give one warning for all the documents that spell `eos` or another special token."""
    spelling_eos = counters.get("documents_spelling_eos", 0)
    by_token = {
        name.removeprefix(SPELLING_PREFIX): count
        for name, count in counters.items()
        if name.startswith(SPELLING_PREFIX)
    }
    if spelling_eos:  # The EOS is listed even if it is not among the commonest.
        by_token[eos] = spelling_eos
    if not by_token:
        return

    if by_token.keys() == {eos}:
        message = f"{spelling_eos:,} document(s) contain {eos}, which was encoded as plain text."
        parse_advice = "To encode it as the EOS token, pass --parse-special."
    else:
        commonest_first = sorted(by_token, key=lambda token: (-by_token[token], token))
        listed = ", ".join(f"{token} in {by_token[token]:,}" for token in commonest_first)
        message = (
            f"{counters['documents_spelling_special_tokens']:,} document(s) contain special "
            f"tokens, which were encoded as plain text. The commonest: {listed}."
        )
        parse_advice = (
            "If they are meant as tokens, as in chats that are already rendered, pass "
            "--parse-special."
        )
    if spelling_eos and has_plain_text:
        message += f" To divide plain text files at the EOS, pass --separator '{eos}'."
    if can_parse_special:
        message += f" {parse_advice}"
    warn(message)


def warn_of_undivided_text(folder: Path, manifest: Manifest) -> None:
    """Warn if a plain text file became one very long document, and name the longest such file.

    `manifest` is that of the dataset that `pretrain` has finished in `folder`.
    """
    all_tokens = sum(shard.tokens for shard in manifest.shards)
    threshold = max(_LONG_TEXT_TOKENS, _LONG_TEXT_SHARE * all_tokens)
    longest = max(split.longest_document for split in manifest.splits.values())
    if longest < threshold or manifest.origins[0].reading.separator:
        return
    long_texts = []
    for shard in range(len(manifest.shards)):
        for documents in read_chunks(folder / shard_file(shard, "docs"), DOCUMENT):
            long_documents = documents[documents["length"] >= threshold]
            for length, file in long_documents[["length", "file"]].tolist():
                stored = manifest.job.inputs[file]
                if is_plain_text(stored, manifest.guesses):
                    long_texts.append((length, stored.name))
    if long_texts:
        length, name = max(long_texts)
        warn(
            f"{name} is one document of {length:,} tokens, and a mix takes documents whole. To "
            "divide it, pass --separator with the text between its parts, such as chapters, or "
            "first cut it by length with `tokenmill split`."
        )
