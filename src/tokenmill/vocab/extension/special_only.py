"""`tokenizer extend` without a corpus: add special tokens to a base tokenizer, and nothing else."""

from collections.abc import Sequence
from pathlib import Path

from tokenmill.sources.accounting import RecordCounts
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.vocab.extension.base import BaseTokenizer, append_pieces
from tokenmill.vocab.extension.checks import (
    GENERAL_PASSAGES_CHECKED,
    check_extension,
    check_serving,
)
from tokenmill.vocab.extension.summary import ExtendSummary
from tokenmill.vocab.extension.writing import write_extension
from tokenmill.vocab.folder import tokenizer_output
from tokenmill.vocab.measures import GENERAL_TEXT_NAME, changed_share_of_general_text, general_text
from tokenmill.vocab.passages import evenly_spaced


def add_special_tokens(
    base: str | Path | Tokenizer,
    special: Sequence[str],
    output: str | Path,
    *,
    check_transformers: bool,
    overwrite: bool,
) -> ExtendSummary:
    """Write the folder `output`: the tokenizer `base`, with the `special` tokens after its last id.

    The base's merges and split rules stay as they are, so it may be of any kind that has a
    tokenizer.json. The result is read back with the stock libraries before it is published, with
    `AutoTokenizer` too if `check_transformers`. The summary has no records and no saving.

    `special` must have no repeats. Raises TokenmillError if one of them is a token already, has
    fewer than two characters, has space around it, or would not decode as itself.
    """
    destination = tokenizer_output(output, overwrite=overwrite)
    with destination.open(inputs=local_paths(base)):
        base_tokenizer = BaseTokenizer(Tokenizer.load(base, "reference"))
        tokens = base_tokenizer.new_special_tokens(special)
        spec = base_tokenizer.extended_spec(tokens, base_tokenizer.spec["pre_tokenizer"])
        sentencepiece_model = base_tokenizer.sentencepiece_model()
        if sentencepiece_model is not None:
            append_pieces(sentencepiece_model, pieces=[], control_pieces=special)
        write_extension(destination.staged, base_tokenizer, tokens, spec, sentencepiece_model)

        texts = evenly_spaced(general_text(), GENERAL_PASSAGES_CHECKED)
        libraries = check_extension(
            destination.staged, base_tokenizer, texts, transformers=check_transformers
        )
        extended = Tokenizer.load(destination.staged, "reference")
        serving = check_serving(extended, base_tokenizer, transformers=check_transformers)
        destination.publish()

    serving.warn()
    return ExtendSummary(
        output=str(output),
        base_vocab_size=base_tokenizer.size,
        vocab_size=base_tokenizer.size + len(tokens),
        new_tokens=len(tokens),
        records=RecordCounts(),
        bytes_read=0,
        bytes_sampled=0,
        line_coverage=None,
        held_out=None,
        general_text=GENERAL_TEXT_NAME,
        changed=changed_share_of_general_text(base_tokenizer.tokenizer, extended),
        checked_with=libraries,
        special_tokens=list(special),
        serving=serving,
    )
