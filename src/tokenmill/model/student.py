"""What distillation trains: the new rows, around a frozen model that is its own teacher.

1. The model reads a snippet in base tokens, up to an early layer.
2. It reads the snippet with the new tokens. At that layer, each position should have the hidden
   state of the last base token that it covers. The relative squared error trains the input rows.
3. If the tokens are to be written, the second pass goes on to the head, with no gradient through
   the later layers, and the next-token loss trains the output rows. A tied row gets both
   updates. Output rows first move together, which `calibration.py` explains.

The method is Token Distillation's (arXiv 2505.20133), with an early layer in place of the last.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tokenmill.core.errors import TokenmillError
from tokenmill.dataset.batch import IGNORED_LABEL
from tokenmill.model import calibration, embeddings, token_tensors
from tokenmill.model.loss import ChunkedLoss
from tokenmill.model.row_update import RowUpdate
from tokenmill.model.snippets import Snippet, SnippetDataset

_CALIBRATION_SNIPPETS = 12
# A logit sums the changes of a whole row, so output rows move more slowly than input rows.
_OUTPUT_SCALE = 0.03


class _StopForward(Exception):
    """Ends a forward pass whose later layers are not needed."""


class _FrozenTeacher(NamedTuple):
    """The frozen model, and the decoder layer whose output is compared.

    In a tuple they are not registered as submodules, so they stay out of the checkpoints.
    """

    network: Any
    layer: Any


class Student(nn.Module):  # type: ignore[misc]
    """The module that `Trainer` trains and checkpoints. The frozen model is no part of it.

    Attributes:
        inputs: The update to the new input rows.
        outputs: The update to the new output rows, or None if the new tokens are read-only.
        extra_inputs: The updates to any other embeddings, such as Gemma 4's per-layer ones.
    """

    def __init__(
        self,
        network: Any,
        new_ids: range,
        base_ids: Sequence[list[int]],
        *,
        layer: int | None,
        writes_new_tokens: bool,
    ) -> None:
        """Set up trainable embedding rows for the added tokens `new_ids` of a frozen `network`.

        `network` is frozen in place and put in eval mode, and the rows start as its own. `base_ids`
        lists the original tokens that each of `new_ids` replaces. The loss compares hidden states
        after `layer` layers, and None means a fifth of them, but at least two. The output head's
        rows train only if `writes_new_tokens`.
        """
        super().__init__()
        network.requires_grad_(False).eval()
        self._teacher = _FrozenTeacher(network, _compared_layer(network, layer))
        self._new_ids = new_ids
        self._new_rows = slice(new_ids.start, new_ids.stop)
        self._base_ids = base_ids
        self._tied = embeddings.is_tied(network)
        self._loss = ChunkedLoss(network)

        input_matrix = network.get_input_embeddings().weight
        output_matrix = network.get_output_embeddings().weight
        self._initial_input_rows = input_matrix[self._new_rows].float().clone()
        self._initial_output_rows = output_matrix[self._new_rows].float().clone()
        self.inputs = RowUpdate(input_matrix, new_ids.start, base_ids, scale=1.0)
        self.outputs = None
        if writes_new_tokens:
            self.outputs = RowUpdate(output_matrix, new_ids.start, base_ids, scale=_OUTPUT_SCALE)
        self.extra_inputs = nn.ModuleList(
            RowUpdate(module.weight, new_ids.start, base_ids, scale=1.0)
            for module in token_tensors.extra_embeddings(network)
        )
        # The directions that a tied row's input update avoids, as columns. `calibrate` finds them.
        self._dominant_directions = self._initial_input_rows.new_zeros(input_matrix.shape[1], 0)
        self.to(network.device)

    def current_rows(self) -> tuple[Any, Any]:
        """Return the new tokens' input rows and output rows, as trained so far.

        Each has the shape (new tokens, hidden size). They are float32, and carry gradients. With a
        tied head they are the same tensor. An untied head that is not trained gives its initial
        rows.
        """
        input_update = self.inputs()
        output_update = 0 if self.outputs is None else self.outputs()
        if not self._tied:
            input_rows = self._initial_input_rows + input_update
            return input_rows, self._initial_output_rows + output_update
        # Along the dominant directions, what a row learns for reading would upset its logit.
        dominant = self._dominant_directions
        input_update = input_update - input_update @ dominant @ dominant.T
        rows = self._initial_output_rows + input_update + output_update
        return rows, rows

    def forward(self, ids: Any, base_ids: Any, base_positions: Any, labels: Any) -> dict[str, Any]:
        """Return `{"loss": loss}` for a batch of texts, tokenized with and without the new tokens.

        The loss is the mean relative squared error between their hidden states at an early
        layer, plus the mean next-token loss if output rows are trained.

        Args:
            ids: The ids with the new tokens, of shape (batch, positions), padded at the end.
            base_ids: The same texts in the original vocabulary, also padded.
            base_positions: For each of `ids`, the position in `base_ids` that ends where it does.
            labels: `ids`, but with -100 as padding.
        """
        input_rows, output_rows = self.current_rows()
        is_token = labels >= 0
        with torch.no_grad(), self._capture_layer_output(stop=True) as teacher_states:
            self._teacher.network(input_ids=base_ids, use_cache=False)
        with self._capture_layer_output(stop=self.outputs is None) as student_states:
            last_states = self._last_hidden_states(ids, input_rows)

        snippet_numbers = torch.arange(len(base_positions))[:, None]
        base_states = _by_position(teacher_states[0], base_ids)
        expected = base_states[snippet_numbers, base_positions][is_token].float()
        actual = _by_position(student_states[0], ids)[is_token]
        squared_error = (actual - expected).square().sum(-1)
        # A start token that is also the padding may have a state of zeros.
        squared_norm = expected.square().sum(-1).clamp(min=torch.finfo(expected.dtype).tiny)
        loss = (squared_error / squared_norm).mean()
        if self.outputs is not None:
            has_next = is_token[:, 1:]
            targets = ids[:, 1:][has_next]
            summed_loss = self._loss.loss_from_hidden_states(
                last_states[:, :-1][has_next], targets, head=partial(self._logits, output_rows)
            )
            loss = loss + summed_loss / len(targets)
        return {"loss": loss}

    def calibrate(self, snippets: SnippetDataset) -> None:
        """Adjust the new tokens' initial output rows, to lower the next-token loss.

        All rows move together, by a few coefficients that are fitted on the first 12 `snippets`.
        The frozen model does not change. It also records the directions that a tied row's input
        update must avoid. Call it once, before training, and only if output rows are trained.
        Raises `TokenmillError` unless the model's head reads exactly one hidden state for each
        token.
        """
        rows = self._initial_output_rows
        count = min(len(snippets), _CALIBRATION_SNIPPETS)
        batch = collate_snippets([snippets[index] for index in range(count)])
        ids = batch["ids"].to(rows.device)
        has_next = batch["labels"].to(rows.device)[:, 1:] >= 0
        with torch.no_grad():
            last_states = self._last_hidden_states(ids, self._initial_input_rows)
            if last_states is None or last_states.shape[:-1] != ids.shape:
                family = self._teacher.network.config.model_type
                raise TokenmillError(
                    f"The head of a {family} model does not read one hidden state for each token, "
                    "so its output embeddings cannot be distilled. Use tokenmill model train "
                    "--tune rows."
                )
            hidden = last_states[:, :-1][has_next].float()
            base_logits = self._loss.postprocess_logits(self._logits(rows, hidden)).float()
            base_logits[:, self._new_rows] = -torch.inf
        # A new token's class is its index in `rows`. All base tokens are one class, the last.
        targets = ids[:, 1:][has_next] - self._new_ids.start
        targets[(targets < 0) | (targets >= len(rows))] = len(rows)

        gram = hidden.T @ hidden
        self._dominant_directions = calibration.dominant_directions(gram)
        constant = calibration.constant_direction(hidden, gram)
        self._initial_output_rows = calibration.fit_output_rows(
            rows,
            self._calibration_directions(constant, snippets),
            hidden=hidden,
            targets=targets,
            base_logit=base_logits.logsumexp(-1, keepdim=True),
            finish_logits=lambda raw: self._loss.postprocess_logits(raw + self._new_token_bias()),
        )

    def write_rows(self, network: Any) -> None:
        """Overwrite the new tokens' rows in `network`, a copy of the model, with those trained.

        That covers the input embeddings, the head and any extra embeddings. Call it only once for
        each `network`, since the extra embeddings' updates are added to the rows that it has.
        """
        with torch.no_grad():
            input_rows, output_rows = self.current_rows()
            input_matrix = network.get_input_embeddings().weight
            output_matrix = network.get_output_embeddings().weight
            input_matrix[self._new_rows] = input_rows.to(input_matrix)
            output_matrix[self._new_rows] = output_rows.to(output_matrix)
            for module, rows in self._extra_rows(network).items():
                module.weight[self._new_rows] = rows.to(module.weight)

    def _extra_rows(self, network: Any) -> dict[Any, Any]:
        """Map each extra embedding module of `network` to its new rows, as trained so far.

        Extra embeddings are those besides the input embeddings, such as Gemma 4's per-layer ones.
        Each value is the module's present rows plus the update, with the shape (new tokens,
        embedding size). `network` is the frozen model or a copy of it, and is not changed.
        """
        rows_by_module = {}
        modules = token_tensors.extra_embeddings(network)
        for module, update in zip(modules, self.extra_inputs, strict=True):
            change = update()
            rows_by_module[module] = module.weight[self._new_rows].to(change) + change
        return rows_by_module

    def _calibration_directions(self, constant: Any, snippets: SnippetDataset) -> list[Any]:
        """Return the directions along which the new tokens' output rows may be shifted together.

        Each has the shape (new tokens, hidden size). The first repeats `constant`, a vector of the
        hidden size that adds about 1 to a logit. The second scales it by the log of each new
        token's share, in `snippets`, of the tokens that begin with the same original token. An
        untied head gets five more: the rows themselves, and the first, next-to-last, last and mean
        row of the tokens that each replaces. Call it only if output rows are trained.
        """
        assert self.outputs is not None
        rows = self._initial_output_rows
        shares = calibration.log_shares(snippets.token_counts, self._base_ids, self._new_ids.start)
        directions = [constant.expand_as(rows), shares.to(rows)[:, None] * constant]
        if not self._tied:
            base_rows = self.outputs.unit * self.outputs.features
            directions += [rows, *base_rows.unbind(1)]
        return directions

    def _last_hidden_states(self, ids: Any, input_rows: Any) -> Any:
        """Run the frozen model on `ids`, with `input_rows` for the new tokens, up to its head.

        The result is the head's input, usually of shape (batch, positions, hidden size), or None if
        the head is never called. `input_rows` has the shape (new tokens, hidden size), and gets
        gradients.
        """
        network = self._teacher.network
        rows_by_module = {network.get_input_embeddings(): input_rows} | self._extra_rows(network)

        def use_new_rows(module: Any, inputs: Any, vectors: Any) -> Any:
            rows = rows_by_module[module]
            return embeddings.with_new_rows(module, inputs[0], vectors, self._new_ids, rows)

        # Many models need the ids themselves, so `inputs_embeds` would not do.
        with ExitStack() as hooks:
            for module in rows_by_module:
                hooks.enter_context(module.register_forward_hook(use_new_rows))
            hidden, _ = self._loss.hidden_states({"input_ids": ids, "use_cache": False})
        return hidden

    def _new_token_bias(self) -> Any:
        """Return the head's bias for the new tokens, or 0 if it has none."""
        bias = getattr(self._teacher.network.get_output_embeddings(), "bias", None)
        return 0 if bias is None else bias[self._new_rows]

    def _logits(self, output_rows: Any, hidden: Any) -> Any:
        """Return logits over the whole vocabulary, with `output_rows` as the new tokens' head rows.

        `hidden` has the shape (positions, hidden size). The result has the shape (positions,
        vocabulary size). The head's bias is included, but no scaling or soft cap is applied.
        """
        head = self._teacher.network.get_output_embeddings()
        logits = head(hidden.to(head.weight))
        new_logits = hidden.float() @ output_rows.T + self._new_token_bias()
        before = logits[:, : self._new_ids.start]
        after = logits[:, self._new_ids.stop :]
        return torch.cat([before, new_logits.to(logits), after], -1)

    @contextmanager
    def _capture_layer_output(self, *, stop: bool) -> Iterator[list[Any]]:
        """Yield a list, which gets one decoder layer's hidden states when the block runs the model.

        The layer is the one at which distillation compares hidden states. With `stop`, the forward
        pass and the rest of the block end there. Otherwise the later layers run, but pass no
        gradient back.
        """
        captured: list[Any] = []

        def hook(module: Any, inputs: Any, output: Any) -> Any:
            """Keep the layer's hidden states, then stop the pass or return them detached."""
            is_tuple = isinstance(output, tuple | list)
            captured.append(output[0] if is_tuple else output)
            if stop:
                raise _StopForward
            if is_tuple:
                return (captured[0].detach(), *output[1:])
            return output.detach()

        with self._teacher.layer.register_forward_hook(hook), suppress(_StopForward):
            yield captured


def collate_snippets(snippets: Sequence[Snippet]) -> dict[str, Any]:
    """Pad `snippets` into a dict of tensors: `ids`, `base_ids`, `base_positions` and `labels`.

    Each has a row for each snippet, with zeros at the end as padding. `labels` is `ids`, but padded
    with -100.
    """

    def padded(arrays: list[Any], padding: int) -> Any:
        tensors = [torch.from_numpy(array) for array in arrays]
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding)

    ids = [snippet.ids for snippet in snippets]
    return {
        "ids": padded(ids, 0),
        "base_ids": padded([snippet.base_ids for snippet in snippets], 0),
        "base_positions": padded([snippet.base_positions for snippet in snippets], 0),
        "labels": padded(ids, IGNORED_LABEL),
    }


def _compared_layer(network: Any, number: int | None) -> Any:
    """Return the module of the decoder layer with this `number`, counting from 1.

    None means a fifth of the way up, but at least the second layer. Raises if the model has too few
    layers, or if they cannot be found.
    """
    layers = _decoder_layers(network)
    layer_count = len(layers)
    if number is None:
        number = min(max(layer_count // 5, 2), layer_count)
    elif number > layer_count:
        raise TokenmillError(
            f"--layer is {number}, and the model has {layer_count}. Give at most that."
        )
    return layers[number - 1]


def _decoder_layers(network: Any) -> Any:
    """Return the largest `nn.ModuleList` that text passes through. It runs `network` once.

    Size is counted in parameters. Raises `TokenmillError` if text passes through no such list.
    """
    lists = [each for each in network.modules() if isinstance(each, nn.ModuleList) and len(each)]
    called = set()
    with ExitStack() as hooks, torch.no_grad():
        for layers in lists:
            hook = layers[0].register_forward_pre_hook(lambda module, _: called.add(module))
            hooks.enter_context(hook)
        network(input_ids=torch.tensor([[1, 2, 3]], device=network.device), use_cache=False)
    used = [layers for layers in lists if layers[0] in called]
    if not used:
        raise TokenmillError(
            f"The layers of a {network.config.model_type} model cannot be told apart. "
            "Use tokenmill model train --tune rows."
        )
    return max(used, key=lambda layers: sum(each.numel() for each in layers.parameters()))


def _by_position(states: Any, ids: Any) -> Any:
    """Return a layer's hidden `states` for `ids`, with the batch and the position as first axes.

    Only the shape of `ids`, (batch, positions), is used. Most models' states are returned as they
    are. Gemma 3n has several streams of states on a leading axis, and gives (batch, positions,
    streams, hidden size).
    """
    if states.shape[:2] == ids.shape:
        return states
    return states.movedim(0, 2)
