"""Repeat or sample each source's training documents, until it has its share of a mix.

A source is drawn in *epochs*, numbered from 0 for the whole run. Epoch `n` consists of the tokens
that earlier stages used at most `n` times. So in a first stage, each epoch is the whole source. In
a later stage, the first one to have any tokens is what is left of the epoch that was under way.
Whole epochs are taken while they fit, and then a seeded sample of the next.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from tokenmill.build.assignment import TRAINING, SplitAssignment
from tokenmill.build.buckets import Buckets
from tokenmill.build.indexing import DocumentNumbering, SplitIndexer
from tokenmill.build.output import DatasetOutput
from tokenmill.core.errors import TokenmillError
from tokenmill.core.permutation import derive_key, scramble
from tokenmill.core.scratch import scratch_array
from tokenmill.dataset.manifest import Manifest, SourceShare
from tokenmill.dataset.tables import SPAN, Table
from tokenmill.tools.length_limits import LengthLimits
from tokenmill.tools.mixing.shares import Share, most_tokens_without_repeats, target_tokens
from tokenmill.tools.mixing.sources import MixSource
from tokenmill.tools.mixing.usage import TokenUsage, UsedPieces

# `key` gives a document its place in the seeded order.
_CANDIDATE = np.dtype([("key", "<u8"), ("span", SPAN)])


class DocumentPool:
    """The training documents that one source can give a mix, in a seeded order.

    Attributes:
        name: The source's name.
        documents: How many documents it can give.
        tokens: How many tokens those have, which is one whole epoch.
        used_tokens: How many tokens of them earlier stages trained on, counting every repeat.
        withheld: Its training documents that are not used because validation has them too.
        left_out: Its training documents that `--dedup`, `--exclude` or the length limits removed.
    """

    def __init__(
        self,
        source: MixSource,
        limits: LengthLimits,
        assignment: SplitAssignment,
        is_withheld: NDArray[np.bool_],
        usage: TokenUsage | None,
    ) -> None:
        """Gather the source's training documents, or raise `TokenmillError` if none is left.

        Args:
            source: The source, with its shards placed in the mix.
            limits: The lengths of the documents to take.
            assignment: The splits of the mix's documents. Only those still in training are taken.
            is_withheld: The result of `find_withheld`. It has a flag for each stored document of
                the mix, which is True if training must skip it because of validation.
            usage: What the earlier stages used, or None in a first stage.
        """
        self.name = source.name
        self.documents = 0
        self.tokens = 0
        self.used_tokens = 0
        self.withheld = 0
        self._stored = assignment.documents
        self._shortest_piece = limits.min_tokens or 0
        self._usage = usage
        self._numbering = DocumentNumbering(self._stored.manifest.shards)
        self._candidates = Buckets(
            self._stored.scratch, source.train.info.documents, threads=self._stored.threads
        )
        # For each epoch, how many more tokens it has than the one before.
        self._added_tokens = Counter[int]()
        # A source that is itself a mix may already repeat its documents.
        self._copies_per_epoch = 0
        self._copies = _count_copies(source, assignment) if usage else None

        manifest = self._stored.manifest
        for spans in source.spans("train", limits, manifest.seq_len):
            spans = spans.compress(assignment.is_in(TRAINING, self._stored.ordinals_of(spans)))
            usable = spans.compress(~is_withheld[self._stored.ordinals_of(spans)])
            self._add_candidates(usable)
            self.withheld += len(spans) - len(usable)
            copies = int(spans["copy"].max(initial=0)) + 1
            self._copies_per_epoch = max(self._copies_per_epoch, copies)
        self.left_out = source.train.info.documents - self.documents - self.withheld

        if not self.tokens:
            cause = "outside the mix's validation"
            if self.left_out and limits != LengthLimits():
                cause = "left within --min-tokens and --max-tokens"
            elif self.left_out:
                cause = "left after --dedup or --exclude"
            raise TokenmillError(f"{self.name} has no training document {cause}. Leave it out.")

    def _add_candidates(self, spans: Table) -> None:
        """Add documents, each given as one `SPAN` entry, to those that `draw` can take.

        This updates `documents`, `tokens` and `used_tokens`, and the number of tokens in each
        epoch.
        """
        manifest = self._stored.manifest
        candidates = np.empty(len(spans), _CANDIDATE)
        candidates["span"] = spans
        sample_key = derive_key("sample", manifest.seed)
        candidates["key"] = scramble(self._numbering.ordinals(spans), sample_key)
        self._candidates.add(candidates)
        self.documents += len(spans)
        self.tokens += int(spans["length"].sum())

        pieces = self._pieces(spans)
        self.used_tokens += int(pieces.uses @ pieces.spans["length"].astype(np.int64))
        tokens_in_previous_epoch = 0
        for epoch in pieces.distinct_uses():
            tokens = int(pieces.used_at_most(epoch, self._shortest_piece)["length"].sum())
            self._added_tokens[epoch] += tokens - tokens_in_previous_epoch
            tokens_in_previous_epoch = tokens

    def _pieces(self, spans: Table) -> UsedPieces:
        """Cut `spans` wherever the number of times that earlier stages trained on a token changes.

        The result has the pieces as `spans`, each one's index in the given spans as `owners`, and
        its count as `uses`. In a first stage nothing is cut, and all counts are 0. If the source
        repeats a document, its uses are divided among the copies.
        """
        if self._usage is None:
            return UsedPieces.unused(spans)
        pieces = self._usage.pieces(spans)
        if self._copies is None:
            return pieces
        # The source repeats documents, and their uses are dealt out to those copies in turn.
        copies = self._copies[self._stored.ordinals_of(pieces.spans)].astype(np.int64)
        return pieces._replace(uses=(pieces.uses - pieces.spans["copy"] + copies - 1) // copies)

    @property
    def unused_tokens(self) -> int:
        """How many of its tokens no earlier stage has used, and can still be taken."""
        return self._added_tokens[0]

    def draw(self, tokens: int, indexer: SplitIndexer) -> None:
        """Add about `tokens` tokens to `indexer`: whole epochs, and then a sample of the next.

        `indexer` collects the mix's training split, and the caller must still write it. The tokens
        that earlier stages used least are taken first, so a later stage may take only part of a
        document. Nothing is cut to meet the target, so the total is not exact. A pool can be drawn
        from only once.
        """
        first_epoch = min(self._added_tokens)
        last_epoch = first_epoch
        epoch_tokens = self._added_tokens[first_epoch]
        tokens_left = tokens
        while tokens_left >= epoch_tokens:
            tokens_left -= epoch_tokens
            last_epoch += 1
            epoch_tokens += self._added_tokens[last_epoch]

        for candidates in self._candidates.sorted():
            pieces = self._pieces(np.ascontiguousarray(candidates["span"]))
            for epoch in range(first_epoch, last_epoch + 1):
                spans = pieces.used_at_most(epoch, self._shortest_piece)
                if epoch == last_epoch:
                    lengths = spans["length"].astype(np.int64)
                    # A document is taken if half of it fits, which comes nearest to the target.
                    spans = spans[: np.count_nonzero(lengths.cumsum() - lengths / 2 < tokens_left)]
                    tokens_left -= int(lengths.sum())
                spans["copy"] += (epoch - first_epoch) * self._copies_per_epoch
                indexer.add(spans, int(self._stored.trained_tokens(spans).sum()))
            if tokens_left <= 0 and last_epoch == first_epoch:
                return


def _count_copies(source: MixSource, assignment: SplitAssignment) -> Table | None:
    """Return how many copies of each of the new mix's documents the source's training split has.

    The array is indexed by a document's position among all of `assignment.documents`. Returns None
    if the source is not itself a mix, and so repeats nothing.
    """
    documents = assignment.documents
    if not source.train.manifest.sources:  # only a mix repeats documents
        return None
    copies = scratch_array(documents.scratch, documents.count, np.uint32)
    for spans in source.spans("train", LengthLimits(), documents.manifest.seq_len):
        np.maximum.at(copies, documents.ordinals_of(spans), spans["copy"] + 1)
    return copies


def write_training(
    output: DatasetOutput,
    manifest: Manifest,
    pools: list[DocumentPool],
    shares: list[Share],
    total_tokens: int | None,
    cores: int | None,
) -> list[SourceShare]:
    """Draw each pool's share, write the training split's index, and return what each source gave.

    The index goes to the output's staging folder, and its size into the mix's `manifest`. `shares`
    are in the order of `pools`. `total_tokens` is the value of `--tokens`, or None for the default.
    Raises `TokenmillError` if that is too few tokens for a single document, or leaves none for the
    weighted sources. `cores` is the value of `--workers`.

    In a later stage, it also sets `manifest.stage.most_tokens_without_repeats`. That is then the
    default total, and the default raises `TokenmillError` if a weighted source is used up.
    """
    epoch_tokens = [pool.tokens for pool in pools]
    if stage := manifest.stage:
        unused_tokens = [pool.unused_tokens for pool in pools]
        most_tokens = most_tokens_without_repeats(shares, epoch_tokens, unused_tokens)
        stage.most_tokens_without_repeats = most_tokens
        if total_tokens is None:
            _require_unused_tokens(pools, shares)
            total_tokens = most_tokens
    targets = target_tokens(shares, epoch_tokens, total_tokens)
    expected_documents = sum(
        pool.documents * target // pool.tokens for pool, target in zip(pools, targets, strict=True)
    )
    indexer = SplitIndexer(output, manifest, "train", expected_documents, cores)
    drawn_tokens = []
    for pool, target in zip(pools, targets, strict=True):
        tokens_before = indexer.info.tokens
        pool.draw(target, indexer)
        drawn_tokens.append(indexer.info.tokens - tokens_before)
    if not indexer.info.tokens:
        raise TokenmillError(
            f"{sum(targets):,} tokens are too few for one document. Raise --tokens, or the epochs."
        )
    indexer.write()

    sources = []
    for pool, share, tokens in zip(pools, shares, drawn_tokens, strict=True):
        source = SourceShare(
            name=pool.name,
            weight=share.weight,
            tokens=tokens,
            share=tokens / indexer.info.tokens,
            epochs=tokens / pool.tokens,
            withheld=pool.withheld,
            left_out=pool.left_out,
            asked_epochs=share.epochs or None,
        )
        if manifest.stage:
            source.total_epochs = (pool.used_tokens + tokens) / pool.tokens
            source.repeated_tokens = max(tokens - pool.unused_tokens, 0)
            source.unused_tokens = max(pool.unused_tokens - tokens, 0)
        sources.append(source)
    return sources


def _require_unused_tokens(pools: list[DocumentPool], shares: list[Share]) -> None:
    """Raise `TokenmillError` if the earlier stages used up a source that has a weight."""
    for pool, share in zip(pools, shares, strict=True):
        if share.weight and not pool.unused_tokens:
            raise TokenmillError(
                f"The earlier stages left {pool.name} no unused tokens. Leave it out, or pass "
                "--tokens to repeat it."
            )
