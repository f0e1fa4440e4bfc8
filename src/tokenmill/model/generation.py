"""Greedy continuations of many prompts, in batches."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tokenmill.model import loading
from tokenmill.model.merging import load_for_inference
from tokenmill.model.notes import Notes

Ending = Literal["finished", "cut off", "prompt too long"]


class Generated(NamedTuple):
    text: str
    tokens: int
    ending: Ending


class Generator:
    """A model or an adapter, loaded to continue prompts."""

    def __init__(self, model: str | Path, precision: str = "auto") -> None:
        self._network, self._tokenizer = load_for_inference(model, precision)
        self._read_only = Notes.of(self._network, self._tokenizer).read_only
        configured = self._network.generation_config.eos_token_id
        stops = [
            *self._tokenizer.stop_ids,
            *(configured if isinstance(configured, list) else [configured]),
        ]
        self._stops = [token for token in stops if token is not None]

    def batches(
        self, prompts: Sequence[str], *, max_new_tokens: int, size: int
    ) -> Iterator[list[int]]:
        """The prompts' indices, in batches of at most `size`, longest prompt first."""
        lengths = [len(self._encode(text)) for text in prompts]
        order = sorted(range(len(prompts)), key=lambda index: -lengths[index])
        done = 0
        while done < len(order):
            # A prompt short of room goes alone, lest it cut its neighbours' answers short.
            has_room = self._room(lengths[order[done]], max_new_tokens) == max_new_tokens
            yield (batch := order[done : done + (size if has_room else 1)])
            done += len(batch)

    def complete(self, prompts: Sequence[str], *, max_new_tokens: int) -> list[Generated]:
        """Continue the prompts of one batch."""
        encoded = list(map(self._encode, prompts))
        if (room := self._room(max(map(len, encoded)), max_new_tokens)) < 1:
            return [Generated("", 0, "prompt too long")] * len(prompts)
        return list(self._generate(encoded, room))

    def _encode(self, text: str) -> list[int]:
        return [*self._tokenizer.prefix_ids, *self._tokenizer.encode(text)]

    def _room(self, length: int, max_new_tokens: int) -> int:
        context = loading.context_length(self._network)
        return min(max_new_tokens, context - length) if context else max_new_tokens

    def _generate(self, prompts: list[list[int]], room: int) -> Iterator[Generated]:
        import torch
        from transformers import GenerationConfig

        network, width = self._network, max(map(len, prompts))
        filler = self._stops[0] if self._stops else 0
        ids = [[filler] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        padding_rows = range(self._tokenizer.vocab_size, len(network.get_input_embeddings().weight))
        # Replaced, not overridden: a model's own settings may sample or penalise repetition.
        network.generation_config = GenerationConfig(
            do_sample=False,
            max_new_tokens=room,
            eos_token_id=self._stops or None,
            pad_token_id=filler,
            suppress_tokens=[*self._read_only, *padding_rows] or None,
            use_cache=True,
        )
        with loading.memory_advice("Lower --batch-size."):
            generated = network.generate(
                input_ids=torch.tensor(ids, device=network.device),
                attention_mask=torch.tensor(mask, device=network.device),
            )
        for prompt, new in zip(prompts, generated[:, width:].tolist(), strict=True):
            end = next((place for place, token in enumerate(new) if token in self._stops), None)
            # Decoded after the prompt's last token, since some decoders strip a leading space.
            lead = self._tokenizer.decode(prompt[-1:])
            text = self._tokenizer.decode(prompt[-1:] + new[:end]).removeprefix(lead)
            yield Generated(text, len(new[:end]), "cut off" if end is None else "finished")
