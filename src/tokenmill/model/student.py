"""What distillation trains: the new rows, around a frozen model that is its own teacher.

1. The model reads a snippet in old tokens, up to an early layer.
2. It reads the snippet in new tokens. At that layer, each position should have the hidden state of
   the last old token that it covers. The relative squared error trains the input rows.
3. If the tokens are to be written, the second reading goes on to the head, with no gradient through
   the later layers, and the next-token loss trains the output rows. A tied row gets both
   changes. Output rows first take a few steps together, which `calibrate` explains.

The method is Token Distillation's (arXiv 2505.20133), with an early layer in place of the last.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings
from tokenmill.model.loss import Loss
from tokenmill.model.snippets import Snippet, Snippets

_ENCODER_WIDTH = 128
_CALIBRATION_SNIPPETS = 12
_LOUD_PART = 8
# Adam moves every weight at one rate, and a shared weight moves all rows.
_SHARED_RATE = 0.1
# A logit sums a whole row's changes, so output rows move more slowly.
_OUTPUT_RATE = 0.03


class _FarEnough(Exception):
    """Ends a forward pass whose later layers are not needed."""


class Change(nn.Module):  # type: ignore[misc]
    """What is added to a matrix's new rows: a part of each row's own, and one that all share.

    The shared part is a function of a token's old rows, so a rare token learns from the others.
    """

    def __init__(
        self, matrix: Any, first: int, spellings: Sequence[list[int]], rate: float
    ) -> None:
        super().__init__()
        # In units of a typical entry, so that one learning rate suits every model.
        unit = float(matrix[:first].norm(dim=1).float().mean()) / matrix.shape[1] ** 0.5
        olds = [matrix[ids or [token]].float() for token, ids in enumerate(spellings, first)]
        views = [torch.stack([old[0], old[-2:][0], old[-1], old.mean(0)]) for old in olds]
        self.register_buffer("views", torch.stack(views) / unit, persistent=False)
        rows, count, width = self.views.shape
        self.unit, self._rate = unit, rate
        self.own = nn.Parameter(torch.zeros(rows, width))
        self.gates = nn.Parameter(torch.zeros(count, width))
        self.down, self.up = (
            nn.Linear(count * width, _ENCODER_WIDTH),
            nn.Linear(_ENCODER_WIDTH, width),
        )
        nn.init.normal_(self.down.weight)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self) -> Any:
        flat = self.views.flatten(1)
        encoded = self.up(nn.functional.gelu(self.down(flat) / flat.shape[1] ** 0.5))
        shared = (self.views * self.gates).sum(1) + encoded
        return self._rate * self.unit * (self.own + _SHARED_RATE * shared)


class Student(nn.Module):  # type: ignore[misc]
    """The module that `Trainer` trains and checkpoints. The frozen model is no part of it."""

    def __init__(
        self,
        network: Any,
        new: range,
        spellings: Sequence[list[int]],
        layer: int | None,
        writes: bool,
    ) -> None:
        super().__init__()
        self._frozen = network.requires_grad_(False).eval(), _layer(network, layer)
        self._new, self._tied, self._loss = new, embeddings.is_tied(network), Loss(network)
        self._spellings = spellings
        inputs, head = _matrices(network)
        self._starts = [matrix[new.start : new.stop].float().clone() for matrix in (inputs, head)]
        self.inputs = Change(inputs, new.start, spellings, 1.0)
        self.outputs = Change(head, new.start, spellings, _OUTPUT_RATE) if writes else None
        self._loud = self._starts[0].new_zeros(inputs.shape[1], 0)
        self.to(network.device)

    def rows(self) -> tuple[Any, Any]:
        """The input rows and the output rows."""
        reading, writing = self.inputs(), self.outputs() if self.outputs else 0
        if self._tied:
            reading = reading - reading @ self._loud @ self._loud.T
            return (self._starts[1] + reading + writing,) * 2
        return self._starts[0] + reading, self._starts[1] + writing

    def forward(self, new: Any, old: Any, ends: Any, labels: Any) -> dict[str, Any]:
        (inputs, outputs), real = self.rows(), labels >= 0
        with torch.no_grad(), self._layer_output(stop=True) as taught:
            self._frozen[0](input_ids=old, use_cache=False)
        with self._layer_output(stop=self.outputs is None) as read:
            last = self._read(new, inputs)
        wanted = taught[0][torch.arange(len(ends))[:, None], ends][real].float()
        loss = ((read[0][real] - wanted).square().sum(-1) / wanted.square().sum(-1)).mean()
        if self.outputs:
            hidden, targets = last[:, :-1][real[:, 1:]], new[:, 1:][real[:, 1:]]
            summed = self._loss.of_hidden_states(hidden, targets, partial(self._logits, outputs))
            loss = loss + summed / len(targets)
        return {"loss": loss}

    def calibrate(self, snippets: Snippets) -> None:
        """Fit a few numbers that move all output rows at once, before any row moves alone.

        The model already knows when a token's first old token comes, and the text says which share
        of those are this token. So a row is blended with its old rows, and its logit is moved by a
        constant and by the log of that share. A tied row is only moved, since it is read too.
        What it learns for reading then avoids the directions in which hidden states are largest.
        """
        assert self.outputs
        chosen = [snippets[index] for index in range(min(len(snippets), _CALIBRATION_SNIPPETS))]
        batch = {name: each.to(self._starts[1].device) for name, each in collate(chosen).items()}
        real, first, start = batch["labels"][:, 1:] >= 0, self._new.start, self._starts[1]
        with torch.no_grad():
            hidden = self._read(batch["new"], self._starts[0])[:, :-1][real].float()
            logits = self._loss.finish(self._logits(start, hidden)).float()
            logits[:, first : self._new.stop] = -torch.inf
        # All old tokens are one class here, the last.
        targets, olds = batch["new"][:, 1:][real] - first, logits.logsumexp(-1, keepdim=True)
        targets[(targets < 0) | (targets >= len(start))] = len(start)
        # A head has no bias, but every hidden state has about the same product with this.
        square = hidden.T @ hidden
        ridge = 0.01 * square.diag().mean() * torch.eye(len(square), device=square.device)
        constant = torch.linalg.solve(square + ridge, hidden.sum(0))
        self._loud = torch.linalg.eigh(square).eigenvectors[:, -(len(square) // _LOUD_PART) :]
        shares = _log_shares(snippets, self._spellings, first).to(start)[:, None]
        moves = [constant.expand_as(start), shares * constant]
        if not self._tied:
            moves += [start, *(self.outputs.unit * self.outputs.views).unbind(1)]
        moved, unmoved = torch.stack([hidden @ move.T for move in moves], -1), hidden @ start.T
        amounts = torch.zeros(len(moves), device=start.device, requires_grad=True)
        optimizer = torch.optim.LBFGS([amounts], max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Any:
            optimizer.zero_grad()
            both = torch.cat(
                [self._loss.finish(unmoved + moved @ amounts + self._bias()), olds], -1
            )
            value = nn.functional.cross_entropy(both, targets) + 1e-3 * amounts.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        self._starts[1] = start + torch.stack(moves, -1) @ amounts.detach()

    def write_rows(self, network: Any) -> None:
        """Put the new rows into a copy of the model."""
        with torch.no_grad():
            for matrix, rows in zip(_matrices(network), self.rows(), strict=True):
                matrix[self._new.start : self._new.stop] = rows.to(matrix)

    def _read(self, ids: Any, rows: Any) -> Any:
        """The last hidden states, with `rows` for the new tokens."""
        embedding = self._frozen[0].get_input_embeddings()
        embedded = embeddings.look_up(embedding, ids, self._new.start, rows)
        return self._loss.hidden_states({"inputs_embeds": embedded, "use_cache": False})[0]

    def _bias(self) -> Any:
        bias = getattr(self._frozen[0].get_output_embeddings(), "bias", None)
        return 0 if bias is None else bias[self._new.start : self._new.stop]

    def _logits(self, rows: Any, hidden: Any) -> Any:
        head = self._frozen[0].get_output_embeddings()
        old, new = head(hidden.to(head.weight)), hidden.float() @ rows.T + self._bias()
        return torch.cat([old[:, : self._new.start], new.to(old), old[:, self._new.stop :]], -1)

    @contextmanager
    def _layer_output(self, *, stop: bool) -> Iterator[list[Any]]:
        """Catch the compared layer's output. Later layers do not run, or run without a gradient."""
        caught: list[Any] = []

        def catch(module: Any, inputs: Any, output: Any) -> Any:
            caught.append(output[0] if isinstance(output, tuple) else output)
            if stop:
                raise _FarEnough
            return (
                (caught[0].detach(), *output[1:]) if isinstance(output, tuple) else output.detach()
            )

        with self._frozen[1].register_forward_hook(catch), suppress(_FarEnough):
            yield caught


def _matrices(network: Any) -> tuple[Any, Any]:
    return network.get_input_embeddings().weight, network.get_output_embeddings().weight


def _log_shares(snippets: Snippets, spellings: Sequence[list[int]], first: int) -> Any:
    """Of the tokens in the text that begin as a new token does, the share that are that token."""
    counts = torch.from_numpy(snippets.counts) + 0.5
    beginnings = torch.arange(len(counts))
    new = slice(first, first + len(spellings))
    beginnings[new] = torch.tensor([(ids or [i])[0] for i, ids in enumerate(spellings, first)])
    totals = torch.zeros_like(counts).index_add(0, beginnings, counts)
    return (counts / totals[beginnings]).log()[new]


def collate(snippets: Sequence[Snippet]) -> dict[str, Any]:
    """Padding comes last, where no real token sees it. `labels` are negative there."""

    def padded(name: str, filler: int) -> Any:
        arrays = [torch.from_numpy(getattr(snippet, name)) for snippet in snippets]
        return nn.utils.rnn.pad_sequence(arrays, batch_first=True, padding_value=filler)

    return {name: padded(name, 0) for name in Snippet._fields} | {"labels": padded("new", -100)}


def _layer(network: Any, number: int | None) -> Any:
    count = network.config.get_text_config().num_hidden_layers
    lists = (each for each in network.get_decoder().modules() if isinstance(each, nn.ModuleList))
    layers = next((each for each in lists if len(each) == count), None)
    if layers is None:
        raise TokenmillError(
            f"The layers of a {network.config.model_type} model cannot be told apart. "
            "Use tokenmill model train --tune rows."
        )
    if number is not None and number > count:
        raise TokenmillError(f"--layer is {number}, and the model has {count}. Give at most that.")
    return layers[(number or min(max(count // 5, 2), count)) - 1]
