"""DeepLIFT for every pair of a state and a background state, in tiles of bounded size.

Each state and each background state goes forward once. Only the multipliers, which go backward,
are computed for each pair and each output.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from postgame.analysis._deep_shap.entrance import Entrance
from postgame.analysis._deep_shap.lowering import lower
from postgame.analysis._deep_shap.rule_choice import rule_type
from postgame.analysis._deep_shap.rules import N_LEADING, Kept, Pairs, Rule
from postgame.policy.policy import Policy
from postgame.store.spaces import Array

_KEPT_NUMBERS = 2**24
"""Activations held at once for a block of states, and again for a block of the background."""
_TILE_NUMBERS = 2**21
"""Multipliers of the widest layer in one tile."""
_TILE_TOTAL = 2**25
_WIDE = 2048


class NoRuleError(Exception):
    """Names an operator that DeepLIFT has no rule for."""


@dataclass(frozen=True, eq=False)
class Attributions:
    """Values, with the outputs whose difference they share out.

    Attributes
    ----------
    values
        (state, feature, output), for each input of the head.
    outputs, base_values
        (state, output), and its mean over the background, in float64.
    """

    values: list[Array]
    outputs: Array
    base_values: Array

    @property
    def gap(self) -> float:
        """The largest ``|sum of values − output difference|`` over the largest difference."""
        differences = self.outputs - self.base_values
        totals = sum(values.sum(axis=1, dtype=np.float64) for values in self.values)
        error, largest = np.abs(totals - differences).max(), np.abs(differences).max()
        # Outputs that agree to within rounding have no difference to be judged against.
        floor = 1e-12 * max(np.abs(self.outputs).max(), 1e-30)
        return float(error / largest) if largest > floor or error > floor else 0.0


class DeepLift:
    """The rules for one policy. ``precision`` is the dtype of its forward pass."""

    def __init__(self, policy: Policy, precision: torch.dtype | None = None) -> None:
        self._policy, self._tape = policy, lower(policy, precision)
        tape = self._tape
        for index, node in tape.nodes.items():
            if rule_type(tape, index) is None:
                raise NoRuleError(node.op.partition(".")[0])
        self._entrances = [Entrance(tape, leaf) for leaf in range(tape.n_inputs)]
        passed = set[int]().union(*(entrance.passed for entrance in self._entrances))
        special = {index: rule for e in self._entrances for index, rule in e.rules.items()}
        self._rules = [
            special.get(index) or (rule_type(tape, index) or Rule)(tape, index)
            for index in reversed(tape.nodes)
            if index not in passed
        ]
        self._wanted = {index for rule in self._rules for index in rule.reads}
        self._wanted |= {tape.output, *(entrance.index for entrance in self._entrances)}
        sizes = list(tape.sizes())
        self._n_in_block = max(1, _KEPT_NUMBERS // (sum(sizes) + policy.n_outputs * sizes[0]))
        self._n_in_tile = max(1, min(_TILE_NUMBERS // max(sizes), _TILE_TOTAL // sum(sizes)))

    def attribute(
        self, states: Sequence[Array], background: Sequence[Array], outputs: Sequence[int]
    ) -> Attributions:
        """The mean over ``background`` of the contributions to these outputs."""
        n_states, n_background = len(states[0]), len(background[0])
        sizes = [leaf[0].size for leaf in states]
        values = [np.zeros((n_states, size, len(outputs)), np.float32) for size in sizes]
        results, base_values = np.empty((n_states, len(outputs))), np.zeros(len(outputs))
        blocks = list(_slices(n_background, self._n_in_block))
        only_block = self._forward(background, blocks[0]) if len(blocks) == 1 else None
        for rows in _slices(n_states, self._n_in_block):
            kept = self._forward(states, rows)
            results[rows] = self._outputs(kept, outputs)
            sums = self._zeros(kept, len(outputs), torch.float64)
            for block in blocks:
                reference = only_block or self._forward(background, block)
                for total, part in zip(sums, self._block(kept, reference, outputs), strict=True):
                    total += part
                if rows.start == 0:
                    base_values += self._outputs(reference, outputs).sum(axis=0) / n_background
            for entrance, total, leaf in zip(self._entrances, sums, values, strict=True):
                leaf[rows] = entrance.in_recorded_order(total / n_background).mT.cpu().numpy()
        return Attributions(values, results, base_values)

    def _forward(self, arrays: Sequence[Array], rows: slice) -> Kept:
        leaves = self._policy.tensors([array[rows] for array in arrays])
        values = self._tape.evaluate(leaves, self._wanted)
        kept = {key: value for rule in self._rules for key, value in rule.keep(values).items()}
        kept |= {entrance.key: entrance.keep(values) for entrance in self._entrances}
        return kept | {"outputs": values[self._tape.output]}

    def _outputs(self, kept: Kept, outputs: Sequence[int]) -> Array:
        return kept["outputs"][:, list(outputs)].double().cpu().numpy()

    def _zeros(self, kept: Kept, n_outputs: int, dtype: torch.dtype) -> list[Tensor]:
        entrances = (kept[entrance.key] for entrance in self._entrances)
        return [x.new_zeros(len(x), n_outputs, x.shape[1], dtype=dtype) for x in entrances]

    def _block(self, kept: Kept, reference: Kept, outputs: Sequence[int]) -> list[Tensor]:
        """(state, output, number) contributions at each entrance, summed over ``reference``."""
        sums = self._zeros(kept, len(outputs), torch.float32)
        n_outputs = min(len(outputs), self._n_in_tile)
        n_background = min(len(reference["outputs"]), self._n_in_tile // n_outputs)
        tiles = itertools.product(
            _slices(len(kept["outputs"]), self._n_in_tile // (n_outputs * n_background)),
            _slices(len(reference["outputs"]), n_background),
            _slices(len(outputs), n_outputs),
        )
        seeds = torch.eye(self._policy.n_outputs, device=self._tape.device)[list(outputs)]
        for rows, others, columns in tiles:
            pairs = Pairs(_take(kept, rows), _take(reference, others))
            multipliers = self._backward(seeds[None, None, columns], pairs)
            for entrance, total in zip(self._entrances, sums, strict=True):
                if entrance.index in multipliers:
                    m = entrance.flat(multipliers[entrance.index], N_LEADING)
                    _accumulate(total[rows, columns], m, pairs.difference(entrance.key))
        return sums

    def _backward(self, seed: Tensor, pairs: Pairs) -> dict[int, Tensor]:
        multipliers, owned = {self._tape.output: seed}, {self._tape.output: False}
        for rule in self._rules:
            parts = rule.back(multipliers.pop(rule.index), pairs, owned[rule.index])
            for source, part in zip(rule.sources, parts, strict=True):
                earlier = multipliers.get(source)
                multipliers[source] = part if earlier is None else earlier + part
                owned[source] = rule.owns_result or earlier is not None
        return multipliers


def _accumulate(total: Tensor, m: Tensor, differences: Tensor) -> None:
    """Add ``m · Δx``, summed over the background."""
    if m.shape[1] == 1:
        total.addcmul_(m[:, 0], differences.sum(1))
    elif total.numel() < _WIDE * m.shape[1]:
        total += (m * differences).sum(1)
    else:  # One pass over the multipliers, and no temporary.
        for part, difference in zip(m.unbind(1), differences.unbind(1), strict=True):
            total.addcmul_(part, difference)


def _slices(n: int, most: int) -> Iterator[slice]:
    """Nearly equal pieces of ``range(n)``, none longer than ``most``."""
    size = -(-n // -(-n // max(most, 1)))
    return (slice(start, start + size) for start in range(0, n, size))


def _take(kept: Kept, rows: slice) -> Kept:
    return {key: value[rows] for key, value in kept.items()}
