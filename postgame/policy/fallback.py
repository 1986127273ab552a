"""Replay a head that has no graph: its stored ``state_dict`` inside the user's own module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from postgame.errors import InputError
from postgame.policy.capture import to_array
from postgame.policy.discovery import Reach, Wrapper
from postgame.policy.live import LiveHead
from postgame.store.spaces import Array


def state_of(reach: Reach) -> dict[str, Array]:
    """Copies of all parameters and buffers. Several modules are told apart by a leading number."""
    roots = reach.roots
    owner = roots[0] if len(roots) == 1 else nn.ModuleList(roots)
    return {name: to_array(tensor) for name, tensor in _named_tensors(owner).items()}


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    parts = (module.named_parameters, module.named_buffers)
    return dict(chain.from_iterable(part(remove_duplicate=False) for part in parts))


def placements(live: LiveHead, state: Mapping[str, Array]) -> list[dict[str, Tensor]]:
    """The ways in which ``state`` fits the user's module, which may be part of what was stored."""
    roots = live.reach.roots
    owner = Wrapper(None, roots)
    own = _named_tensors(owner)
    if not own:
        return [{}]
    skip = len("roots.0." if len(roots) == 1 else "roots.")
    first = next(iter(own))[skip:]
    prefixes = sorted((key.removesuffix(first) for key in state if key.endswith(first)), key=len)
    fitting = [
        {name: torch.tensor(state[prefix + name[skip:]]).to(t) for name, t in own.items()}
        for prefix in prefixes
        if all(
            np.shape(state.get(prefix + name[skip:], [[]])) == t.shape for name, t in own.items()
        )
    ]
    if not fitting:
        stored = ", ".join(f"{name} {list(array.shape)}" for name, array in [*state.items()][:4])
        raise InputError(
            f"The stored weights do not fit module=. They begin with {stored}; the module begins "
            f"with {first} {list(next(iter(own.values())).shape)}. Build it as it was in training."
        )
    return fitting


class ModuleProgram:
    """Calls the user's module with other weights, and leaves it as it was.

    Parameters
    ----------
    training
        The mode for its layers, other than dropout and BatchNorm; None keeps each one's own.
    rowwise
        Whether to call it on one row at a time.
    """

    def __init__(
        self,
        live: LiveHead,
        weights: Mapping[str, Tensor],
        *,
        training: bool | None = None,
        rowwise: bool = False,
    ) -> None:
        self._live, self._weights = live, dict(weights)
        self._training, self._rowwise = training, rowwise
        self._wrapper = Wrapper(self._call, live.reach.roots)

    def __call__(self, *leaves: Tensor) -> Tensor:
        """The outputs for a batch, as (state, output), with gradients if the inputs want them."""
        modules = list(self._live.reach.modules.values()) if self._training is not None else []
        modes = [module.training for module in modules]
        moved = tuple(leaf.to(self._live.reach.device) for leaf in leaves)
        try:
            _set_modes(modules, lambda _: bool(self._training))
            with self._live.isolated(), torch.set_grad_enabled(any(t.requires_grad for t in moved)):
                outputs: Tensor = torch.func.functional_call(
                    self._wrapper, self._weights, moved, tie_weights=False
                )
                return outputs.to(leaves[0].device, torch.float32)
        finally:
            _set_modes(modules, modes.__getitem__)

    def _call(self, *leaves: Tensor) -> Any:
        if not self._rowwise:
            return self._live.call(*leaves).reshape(len(leaves[0]), -1)
        rows = zip(*(leaf.split(1) for leaf in leaves), strict=True)
        return torch.cat([self._live.call(*row).reshape(1, -1) for row in rows])


def _set_modes(modules: list[nn.Module], mode: Callable[[int], bool]) -> None:
    for position, module in enumerate(modules):
        module.training = mode(position)
