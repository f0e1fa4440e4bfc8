"""Continue a base's BPE training on a new corpus, to learn the merges that come after its own.

1. If tokens may span lines, give a byte-level base the gate, so that such a line is one pre-token.
2. Encode the corpus with the base, into an array of symbols with a boundary between pre-tokens.
3. Let `BpeLearner` propose merges. Refuse each that breaks a rule, or that would apply anywhere in
   the guard text.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.progress import progress, warn
from tokenmill.tokenizer.files.spec import Spec, as_sentencepiece_piece, load_spec
from tokenmill.tokenizer.literal_patterns import any_of
from tokenmill.tokenizer.token_bytes import BYTE_TOKEN, token_bytes
from tokenmill.vocab import gate
from tokenmill.vocab.extension.base import BaseTokenizer, NewToken
from tokenmill.vocab.extension.bpe_learner import BOUNDARY, BpeLearner, BpeStep, pair_key, pair_keys
from tokenmill.vocab.extension.domain import MIN_LINE_COVERAGE, Domain, overlaps_spans
from tokenmill.vocab.extension.rules import TokenRule
from tokenmill.vocab.passages import batches

# Given a text, returns the (start, end) characters of each part that must stay in base tokens.
_SpanFinder = Callable[[str], list[tuple[int, int]]]


def learn_merges(
    base: BaseTokenizer,
    text_counts: Counter[str],
    domain: Domain,
    count: int,
    *,
    guard: Sequence[str],
    special: Sequence[str],
) -> tuple[list[NewToken], Spec | None]:
    """Continue the base's BPE training, and return `(new tokens, pre-tokenizer)`.

    The tokens are in order of rank. The pre-tokenizer is the one that their tokenizer.json needs:
    the base's, or a copy that keeps the domain's lines whole. `base` is not changed.

    Args:
        base: The tokenizer to extend.
        text_counts: How often each training text occurs. The texts are single lines with their
            line ends if the domain has a line pattern, and passages otherwise.
        domain: Which tokens may be made.
        count: The most tokens to learn. There are fewer if too few allowed pairs repeat.
        guard: Texts in which no new token may occur.
        special: The special tokens that will be added too, which no new token may equal.
    """
    pre_tokenizer = base.spec["pre_tokenizer"]
    if domain.gate_regex:
        _warn_if_added_tokens_split_lines(base, text_counts)
        if base.byte_level:
            indented = any(line[0].isspace() for line in text_counts)
            pre_tokenizer = gate.add_gate(pre_tokenizer, domain.gate_regex, indented=indented)

    reserved = {token.encode() for token in special}
    rules = [*domain.rules_for_merges(base), lambda token: token not in reserved]
    training = _ContinuedBpe(
        base, text_counts, domain, pre_tokenizer=pre_tokenizer, rules=rules, guard=guard
    )
    new_tokens = []
    with progress("Learning", count, "tokens") as advance:
        for token in islice(training, count):
            new_tokens.append(token)
            advance(1)
    return new_tokens, pre_tokenizer


def _warn_if_added_tokens_split_lines(base: BaseTokenizer, line_counts: Counter[str]) -> None:
    """Warn if over a fifth of the lines contain an added token of the base that is not special.

    `line_counts` says how often each line occurs, and must not be empty. Added tokens are matched
    before anything else, so no merge can span one. GPT-NeoX has them for repeated spaces.
    """
    ordinary = [token["content"] for token in base.spec["added_tokens"] if not token["special"]]
    finder = any_of(ordinary)
    split_lines: Counter[str] = Counter()  # by the first added token in the line
    for line, count in line_counts.items():
        if match := finder.search(line):
            split_lines[match[0]] += count
    share = split_lines.total() / line_counts.total()
    if share > 1 - MIN_LINE_COVERAGE:
        commonest, _ = split_lines.most_common(1)[0]
        warn(
            f"The base's added tokens, such as {commonest!r}, split {share:.0%} of the lines, and "
            "no merge can span an added token. Expect a small saving with this base, unless you "
            "give --portable."
        )


class _SymbolArrays(NamedTuple):
    """Encoded texts as `BpeLearner` takes them, in arrays of equal length.

    Attributes:
        symbols: Token ids, with a BOUNDARY after each pre-token.
        weights: How often each symbol's text occurs.
        is_constant: Whether each symbol overlaps text that must stay in the base's tokens.
    """

    symbols: NDArray[np.int32]
    weights: NDArray[np.float32]
    is_constant: NDArray[np.bool_]


class _ContinuedBpe:
    """An iterable of the new tokens that continued BPE training makes, best first.

    It translates between tokens and the integer symbols that `BpeLearner` works on.
    """

    def __init__(
        self,
        base: BaseTokenizer,
        text_counts: Mapping[str, float],
        domain: Domain,
        *,
        pre_tokenizer: Spec | None,
        rules: Sequence[TokenRule],
        guard: Sequence[str],
    ) -> None:
        """Encode the training texts, ready to continue the base's BPE training on them.

        Args:
            base: The tokenizer to extend.
            text_counts: How often each training text occurs.
            domain: Says whether the texts are single lines, and which parts must not be merged.
            pre_tokenizer: The extended tokenizer's pre-tokenizer, which splits the texts.
            rules: Functions that take a candidate token's bytes, and must all return True.
            guard: Texts in which no new token may occur.
        """
        self._base = base
        self._rules = rules
        self._base_tokens = {
            as_sentencepiece_piece(token) for token in base.vocab
        } | base.vocab.keys()

        # Each character that the base lacks gets a provisional id, so that it is one symbol.
        characters = base.missing_characters(text_counts)
        self._encoder = load_spec(base.extended_spec(characters, pre_tokenizer))
        character_of_symbol = dict(enumerate(characters, base.size))
        self._token_of_symbol = {
            token_id: NewToken(token, [token_id]) for token, token_id in base.vocab.items()
        }
        self._token_of_symbol |= character_of_symbol

        guarded = self._encode(dict.fromkeys(guard, 1)).symbols
        corpus = self._encode(
            text_counts,
            after_line_end=bool(domain.line_regex) and not base.byte_level,
            find_constants=domain.constant_spans if domain.keeps_constants else None,
        )
        constant_symbols = corpus.symbols[corpus.is_constant]
        self._guarded_symbols = set(np.union1d(guarded, constant_symbols).tolist())
        self._guarded_pairs = set(np.unique(pair_keys(guarded[:-1], guarded[1:])).tolist())

        # A character saves all but one of its fallback bytes. Even where that is nothing, it is
        # worth more than the unknown token.
        character_savings = {
            symbol: max(len(character.token.encode()) - 1, 1)
            for symbol, character in character_of_symbol.items()
        }
        self._learner = BpeLearner(
            corpus.symbols,
            corpus.weights,
            first_new_symbol=base.size + len(characters),
            character_savings=character_savings,
            is_allowed=self._is_allowed,
            is_constant=corpus.is_constant,
        )

    def __iter__(self) -> Iterator[NewToken]:
        """Yield the new tokens, best first, until no allowed one is left. Iterate only once."""
        for step in self._learner:
            token = self._token_of_step(step)
            self._token_of_symbol[step.symbol] = token
            yield token

    def _token_of_step(self, step: BpeStep) -> NewToken:
        """Return the `NewToken` that a BPE training step would make, without recording it.

        It joins the tokens `step.left` and `step.right`. If those are None, it is the single
        character whose provisional id is `step.symbol`.
        """
        if step.left is None or step.right is None:
            return self._token_of_symbol[step.symbol]
        left = self._token_of_symbol[step.left]
        right = self._token_of_symbol[step.right]
        return NewToken(
            token=left.token + right.token,
            base_ids=left.base_ids + right.base_ids,
            merge=(left.token, right.token),
        )

    def _is_allowed(self, step: BpeStep) -> bool:
        """Return True if a proposed merge or new character may become a token.

        The token must not be in the base, must not occur in the guard texts, and must pass every
        rule. In a SentencePiece base, its spelling must also be unambiguous.
        """
        if step.left is None or step.right is None:
            is_guarded = step.symbol in self._guarded_symbols
        else:
            is_guarded = pair_key(step.left, step.right) in self._guarded_pairs
        new = self._token_of_step(step)
        if is_guarded or new.token in self._base_tokens or self._is_ambiguous_piece(new):
            return False
        content = token_bytes(new.token, byte_level=self._base.byte_level)
        return all(rule(content) for rule in self._rules)

    def _is_ambiguous_piece(self, new: NewToken) -> bool:
        """Return True if a merge in a SentencePiece base cannot be written as a distinct piece.

        For example, merging `<0x0` and `A>` would make text that is decoded as a line end. A piece
        that the base has already, or one with a NUL, gives True too. A single character, and any
        token of a byte-level base, gives False.
        """
        if self._base.byte_level or not new.merge:
            return False
        left, right = new.merge
        piece = as_sentencepiece_piece(new.token)
        if piece != as_sentencepiece_piece(left) + as_sentencepiece_piece(right):
            return True
        return piece in self._base_tokens or BYTE_TOKEN.search(piece) is not None or "\0" in piece

    def _encode(
        self,
        text_counts: Mapping[str, float],
        *,
        after_line_end: bool = False,
        find_constants: _SpanFinder | None = None,
    ) -> _SymbolArrays:
        """Encode texts with the base into a named tuple of flat arrays, of equal length.

        `symbols` has the token ids, with a BOUNDARY (-1) at both ends and between pre-tokens.
        `weights` has each symbol's weight, and `is_constant` says whether it must not be merged.

        Args:
            text_counts: The texts, each with the weight that its symbols get.
            after_line_end: Encode each text as a line in the middle of a document. On its own it
                would get SentencePiece's dummy prefix, which it never has there.
            find_constants: Returns the `(start, end)` character spans of a text that must not be
                merged. With None, there are none.
        """
        start = _SymbolArrays(
            np.array([BOUNDARY], np.int32), np.zeros(1, np.float32), np.zeros(1, bool)
        )
        parts = [start]
        prefix = "\n" if after_line_end else ""
        for batch in batches(text_counts):
            counts = [text_counts[text] for text in batch]
            parts.append(self._encode_batch(batch, counts, prefix, find_constants))
        return _SymbolArrays(*map(np.concatenate, zip(*parts, strict=True)))

    def _encode_batch(
        self,
        texts: list[str],
        counts: list[float],
        prefix: str,
        find_constants: _SpanFinder | None,
    ) -> _SymbolArrays:
        """Encode `texts` into a named tuple of flat arrays: `symbols`, `weights`, `is_constant`.

        `symbols` has the token ids, with a BOUNDARY (-1) after each pre-token. Added tokens and the
        unknown token become boundaries too, since they cannot be merged.

        Args:
            texts: The texts to encode.
            counts: For each text, the weight that its symbols get.
            prefix: Empty or a line end. It is put before each text, and its tokens are left out.
            find_constants: Returns the `(start, end)` character spans of a text whose tokens are to
                be flagged in `is_constant`. With None, nothing is flagged.
        """
        encoded_texts = self._encoder.encode_batch(
            [prefix + text for text in texts], add_special_tokens=False
        )
        prefix_sizes = [_count_line_end_tokens(each) if prefix else 0 for each in encoded_texts]
        with_prefix_sizes = list(zip(encoded_texts, prefix_sizes, strict=True))

        ids_by_text = [[*encoded.ids[skip:], BOUNDARY] for encoded, skip in with_prefix_sizes]
        sizes = [len(ids) for ids in ids_by_text]
        symbols = np.fromiter(chain.from_iterable(ids_by_text), np.int32)
        symbols[np.isin(symbols, self._unmergeable_ids())] = BOUNDARY
        weights = np.repeat(counts, sizes)

        is_constant = np.zeros(len(symbols), bool)
        if find_constants is not None:
            start = 0
            for text, (encoded, skip), size in zip(texts, with_prefix_sizes, sizes, strict=True):
                if spans := find_constants(text):
                    offsets = np.array(encoded.offsets[skip:]).reshape(-1, 2) - len(prefix)
                    is_constant[start : start + size - 1] = overlaps_spans(offsets, spans)
                start += size

        # `word_ids` numbers the pre-tokens of each text. -1 stands for the BOUNDARY after a text.
        word_ids_by_text = ([*encoded.word_ids[skip:], -1] for encoded, skip in with_prefix_sizes)
        word_ids = np.fromiter(chain.from_iterable(word_ids_by_text), np.int32)
        word_starts = np.flatnonzero((np.diff(word_ids) > 0) & (word_ids[:-1] >= 0)) + 1
        return _SymbolArrays(
            symbols=np.insert(symbols, word_starts, BOUNDARY),
            weights=np.insert(weights, word_starts, 0).astype(np.float32),
            is_constant=np.insert(is_constant, word_starts, False),
        )

    def _unmergeable_ids(self) -> list[int]:
        """Return the ids of the base's added tokens, and of its unknown token if it has one."""
        ids = list(self._base.added_tokens.values())
        unknown_id = self._base.vocab.get(self._base.spec["model"].get("unk_token"))
        if unknown_id is not None:
            ids.append(unknown_id)
        return ids


def _count_line_end_tokens(encoded: Any) -> int:
    """Return how many tokens at the start of a `tokenizers.Encoding` stand for its first character.

    For a text that starts with a line end, they are that line end and any dummy prefix.
    """
    return sum(end <= 1 for _, end in encoded.offsets[:2])
