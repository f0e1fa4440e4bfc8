"""Learn the tokens that come next in a base's own BPE."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.specs import Spec, as_piece, load_spec
from tokenmill.tokenizer.spelling import BYTE_TOKEN, token_bytes
from tokenmill.vocab.base import Base, NewToken
from tokenmill.vocab.learner import WALL, Learner, Step, pair_keys
from tokenmill.vocab.passages import batches
from tokenmill.vocab.rules import Rule


class Continuation:
    """Learns from `texts` (each with its weight), cut as the extended tokenizer will cut them.

    With `whole_lines`, each text is a line from the middle of a document. No token is made that
    breaks one of `rules`, or that would fire anywhere in `guard`.
    """

    def __init__(
        self,
        base: Base,
        texts: Mapping[str, float],
        *,
        pre_tokenizer: Spec | None,
        whole_lines: bool,
        rules: Sequence[Rule],
        guard: Sequence[str],
    ) -> None:
        self._base, self._rules = base, rules
        characters = [NewToken(c, None, ids) for c, ids in base.spelled_out(texts).items()]
        self._cutter = load_spec(base.extended_spec(characters, pre_tokenizer))
        self._tokens = {i: NewToken(token, None, [i]) for token, i in base.vocab.items()}
        self._tokens |= dict(enumerate(characters, base.size))
        self._taken = {as_piece(token) for token in base.vocab} | base.vocab.keys()

        guarded, _ = self._cut(dict.fromkeys(guard, 1), after_newline=False)
        self._guarded_symbols = set(np.unique(guarded).tolist())
        self._guarded_pairs = set(np.unique(pair_keys(guarded[:-1], guarded[1:])).tolist())
        self._learner = Learner(
            *self._cut(texts, after_newline=whole_lines and not base.byte_level),
            first_free=base.size + len(characters),
            # Even where it saves nothing, a character is worth more than the unknown token.
            spelled_out={
                symbol: max(len(new.token.encode()) - 1, 1)
                for symbol, new in enumerate(characters, base.size)
            },
            admit=self._admit,
        )

    def __iter__(self) -> Iterator[NewToken]:
        for step in self._learner:
            self._tokens[step.symbol] = self._token(step)
            yield self._tokens[step.symbol]

    def _token(self, step: Step) -> NewToken:
        if step.left is None or step.right is None:
            return self._tokens[step.symbol]
        left, right = self._tokens[step.left], self._tokens[step.right]
        merge = (left.token, right.token)
        return NewToken("".join(merge), merge, left.base_ids + right.base_ids)

    def _admit(self, step: Step) -> bool:
        new = self._token(step)
        if step.left is None or step.right is None:
            guarded = step.symbol in self._guarded_symbols
        else:
            guarded = (step.left << 32) + step.right in self._guarded_pairs
        if guarded or new.token in self._taken or not self._spelled_plainly(new):
            return False
        text = token_bytes(new.token, byte_level=self._base.byte_level)
        return all(rule(text) for rule in self._rules)

    def _spelled_plainly(self, new: NewToken) -> bool:
        """The text `<0x0A>` in a token would be decoded as a line end."""
        if self._base.byte_level or not new.merge:
            return True
        joined = as_piece(new.token)
        return joined == "".join(map(as_piece, new.merge)) and not (
            joined in self._taken or BYTE_TOKEN.search(joined) or "\0" in joined
        )

    def _cut(
        self, texts: Mapping[str, float], *, after_newline: bool
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Base tokens with a WALL between pre-tokens, and the weight of each."""
        unknown = self._base.vocab.get(self._base.spec["model"].get("unk_token"))
        fixed = [i for i in (*self._base.added.values(), unknown) if i is not None]
        symbols, weights = [np.array([WALL], np.int32)], [np.zeros(1, np.float32)]
        for batch in batches(texts):
            cut = list(self._encode(batch, after_newline))
            ids = np.fromiter(chain.from_iterable([*ids, WALL] for ids, _ in cut), np.int32)
            words = np.fromiter(chain.from_iterable([*words, -1] for _, words in cut), np.int32)
            weight = np.repeat([texts[text] for text in batch], [len(ids) + 1 for ids, _ in cut])
            ids[np.isin(ids, fixed)] = WALL
            ends = np.flatnonzero((np.diff(words) > 0) & (words[:-1] >= 0)) + 1
            symbols.append(np.insert(ids, ends, WALL))
            weights.append(np.insert(weight, ends, 0).astype(np.float32))
        return np.concatenate(symbols), np.concatenate(weights)

    def _encode(
        self, batch: list[str], after_newline: bool
    ) -> Iterable[tuple[list[int], list[int]]]:
        # On its own a line would get SentencePiece's dummy prefix, which it never has in a text.
        texts = ["\n" + text for text in batch] if after_newline else batch
        for encoding in self._cutter.encode_batch(texts, add_special_tokens=False):
            skip = sum(end <= 1 for _, end in encoding.offsets[:2]) if after_newline else 0
            yield encoding.ids[skip:], encoding.word_ids[skip:]
