"""Where multipliers stop: as far from the observation as the attributions allow.

Scaling, normalising and rearranging an observation move its attributions without changing them.
So multipliers go back only as far as the first operator that mixes features. They are averaged over
the background there, and only then put back into the recorded layout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from postgame.analysis._deep_shap.rule_choice import is_pointwise, rule_type
from postgame.analysis._deep_shap.rules import Convolution, Rule
from postgame.analysis._deep_shap.tape import Tape
from postgame.policy import operators
from postgame.policy.interpreter import bind

_LANES = 16
"""Channels that a convolution kernel computes at once."""
_REARRANGING = operators.LAYOUT - {"cat", "stack", "copy", "select_scatter", "slice_scatter"}


class FirstConvolution(Convolution):
    """A convolution of the frame, whose multipliers come in blocks of pixels (space to depth).

    A frame has so few channels that the plain transpose leaves most vector lanes idle. With each
    block of pixels as channels, it is an ordinary convolution with enough of them.
    """

    def __init__(self, tape: Tape, index: int) -> None:
        super().__init__(tape, index)
        n_channels, n_outputs = self.weight.shape[1], tape.shape(index)[-2:]
        self._step = math.ceil(math.sqrt(_LANES / (n_channels * math.prod(self.stride))))
        axes = zip(self.weight.shape[-2:], self.stride, self.padding, n_outputs, strict=True)
        self._axes = rows, columns = [_Axis.of(*axis, self._step) for axis in axes]
        padded = functional.pad(self.weight, (0, 1, 0, 1))
        taps = padded[:, :, rows.taps[:, :, None, None], columns.taps]
        blocked = taps.permute(1, 2, 4, 0, 3, 5).flatten(0, 2)
        self._blocked = blocked.contiguous(memory_format=torch.channels_last)

    def transpose(self, m: Tensor) -> Tensor:
        return functional.conv2d(m, self._blocked, None, self._step, [a.reach for a in self._axes])

    def in_blocks(self, frames: Tensor) -> Tensor:
        """(..., channel, row, column) laid out as the multipliers are, with zeros around it."""
        rows, columns = self._axes
        padding = (*columns.margins(frames.shape[-1]), *rows.margins(frames.shape[-2]))
        padded = functional.pad(frames.flatten(0, -4), padding)
        blocks = padded.unflatten(3, (-1, columns.block)).unflatten(2, (-1, rows.block))
        channels_last = blocks.permute(0, 2, 4, 1, 3, 5).flatten(3).contiguous()
        folded: Tensor = channels_last.permute(0, 3, 1, 2).unflatten(0, frames.shape[:-3])
        return folded


@dataclass(frozen=True)
class _Axis:
    """One axis of a `FirstConvolution`.

    Attributes
    ----------
    reach
        How many outputs before a block's own can read it.
    taps
        (pixel of the block, output): which weight joins them, or the kernel's size for none.
    """

    block: int
    n_blocks: int
    offset: int
    reach: int
    taps: Tensor

    @classmethod
    def of(cls, kernel: int, stride: int, padding: int, n_outputs: int, step: int) -> _Axis:
        overlap = (kernel - 1) // stride
        # Shift the blocks until a symmetric padding makes them cover every pixel that is read.
        shift = next(
            shift
            for shift in range(step)
            if (n_outputs + overlap + 2 * shift) // step * step >= n_outputs + overlap + shift
        )
        pixels, outputs = torch.arange(stride * step)[:, None], torch.arange(overlap + step)
        taps = pixels - stride * (outputs - overlap)
        taps = torch.where((taps >= 0) & (taps < kernel), taps, kernel)
        n_blocks = (n_outputs + overlap + 2 * shift) // step
        return cls(stride * step, n_blocks, padding + shift * stride, overlap + shift, taps)

    def margins(self, n_pixels: int) -> tuple[int, int]:
        return self.offset, self.n_blocks * self.block - self.offset - n_pixels


class Entrance:
    """The value at which one input's attributions are summed.

    Attributes
    ----------
    index
        The value's number on the tape.
    passed
        The operators between the input and it.
    rules
        The rule of the operator that reads it, where that has a special one.
    """

    def __init__(self, tape: Tape, leaf: int) -> None:
        self.index, self.passed, self._size = leaf, set[int](), math.prod(tape.shape(leaf))
        numbers = torch.arange(1, self._size + 1, dtype=torch.float64).reshape(tape.shape(leaf))
        while len(readers := tape.readers(self.index)) == 1 and readers[0] != tape.output:
            node = tape.nodes[readers[0]]
            if node.op in _REARRANGING:
                move = bind(node, tape.device)
                numbers = move({self.index: numbers}) - move({self.index: 0 * numbers})
            elif not is_pointwise(tape, readers[0]):
                break
            self.index = readers[0]
            self.passed.add(self.index)
        self._convolution = _first_convolution(tape, readers)
        self.rules: dict[int, Rule] = {readers[0]: self._convolution} if self._convolution else {}
        self._origins = self.flat(self._arranged(numbers.nan_to_num()), 0).long().to(tape.device)

    @property
    def key(self) -> tuple[int, str]:
        """Under which `keep` keeps the value."""
        return self.index, "entrance"

    def keep(self, values: Mapping[int, Tensor]) -> Tensor:
        """The value for a batch, as (state, number) in the order of `flat` multipliers."""
        return self.flat(self._arranged(values[self.index]), 1)

    def flat(self, tensor: Tensor, n_leading: int) -> Tensor:
        """The value's own axes as one, in the order in which its multipliers lie in memory."""
        tensor = tensor.movedim(-3, -1) if self._convolution else tensor
        return tensor.reshape(*tensor.shape[:n_leading], -1)

    def in_recorded_order(self, attributions: Tensor) -> Tensor:
        """(..., number) attributions of the value, as those of the input's features."""
        features = attributions.new_zeros(*attributions.shape[:-1], 1 + self._size)
        return features.index_add_(-1, self._origins, attributions)[..., 1:]

    def _arranged(self, tensor: Tensor) -> Tensor:
        return self._convolution.in_blocks(tensor) if self._convolution else tensor


def _first_convolution(tape: Tape, readers: list[int]) -> FirstConvolution | None:
    if len(readers) != 1 or rule_type(tape, readers[0]) is not Convolution:
        return None
    args = tape.nodes[readers[0]].args
    plain = args["groups"] == 1 and set(args["dilation"]) == {1}
    return (
        FirstConvolution(tape, readers[0]) if plain and args["weight"].shape[1] < _LANES else None
    )
