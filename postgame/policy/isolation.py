"""Call a live head without leaving a trace in the training that it belongs to."""

from __future__ import annotations

import random
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from postgame.policy.discovery import Reach

_MAX_SAVED = 2**20
"""A larger tensor or array is a weight matrix or stored data: no head writes to it."""
_ALWAYS_EVAL = (
    nn.modules.dropout._DropoutNd,
    nn.modules.batchnorm._NormBase,
    nn.MultiheadAttention,
    nn.RReLU,
)


@dataclass
class Effects:
    """What the calls did, known once they have been undone."""

    random_state: bytes = b""
    changed: list[str] = field(default_factory=list)


@contextmanager
def isolated(reach: Reach, eval_types: Collection[type] = ()) -> Iterator[Effects]:
    """Undo whatever is done inside to random generators, modes, attributes and buffers.

    Dropout, BatchNorm and modules of ``eval_types`` are in eval mode meanwhile. The others keep
    their live mode, because noisy layers act with their noise.
    """
    effects = Effects()
    with ExitStack() as stack:
        stack.callback(_save_tensors(reach, effects))
        stack.callback(_save_holders(reach))
        stack.enter_context(_private_randomness(reach, effects))
        stack.enter_context(_plain_arithmetic(reach.device))
        for module in reach.modules.values():
            if isinstance(module, _ALWAYS_EVAL) or type(module) in eval_types:
                stack.callback(setattr, module, "training", module.training)
                module.training = False
        yield effects


def choose_eval_types(reach: Reach, call: Callable[[], object]) -> frozenset[type]:
    """The kinds of module that draw random numbers or change buffers only in training mode."""

    def effects(eval_types: Collection[type]) -> Effects:
        with isolated(reach, eval_types) as observed, suppress(Exception):
            call()
        return observed

    kinds = list(dict.fromkeys(type(module) for module in reach.modules.values()))
    quietest = effects(kinds)
    if effects(()) == quietest:
        return frozenset()
    needed = set(kinds)
    for kind in kinds:
        if effects(needed - {kind}) == quietest:
            needed.remove(kind)
    return frozenset(needed)


@contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Eager float32 without gradients, and no checks that branch on values."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        if device.type == "cuda":  # TF32 is a thousand times coarser than a replay on the CPU.
            for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def _private_randomness(reach: Reach, effects: Effects) -> Iterator[None]:
    device = reach.device
    accelerators = [] if device.type == "cpu" else [device]
    undo = [_save_generator(generator) for generator in (random, np.random, *reach.generators)]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        try:
            yield
        finally:
            states = [torch.get_device_module(d).get_rng_state(d) for d in accelerators]
            effects.random_state = torch.cat([torch.get_rng_state(), *states]).numpy().tobytes()
            for restore in undo:
                restore()


def _save_generator(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
        return lambda: setattr(generator.bit_generator, "state", state)
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if hasattr(generator, "getstate"):
        state = generator.getstate()
        return lambda: generator.setstate(state)
    state = generator.get_state()
    return lambda: generator.set_state(state)


def _save_holders(reach: Reach) -> Callable[[], None]:
    saved = [
        (holder, holder.cell_contents if isinstance(holder, types.CellType) else holder.copy())
        for holder in reach.holders
    ]

    def restore() -> None:
        for holder, before in saved:
            if isinstance(holder, types.CellType):
                holder.cell_contents = before
            elif isinstance(holder, dict):
                _restore_dict(holder, before)
            elif list(map(id, holder)) != list(map(id, before)):
                holder.clear()
                holder.extend(before)

    return restore


def _restore_dict(holder: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in holder.keys() - before.keys():
        del holder[key]
    for key, value in before.items():
        if key not in holder or holder[key] is not value:
            holder[key] = value


def _save_tensors(reach: Reach, effects: Effects) -> Callable[[], None]:
    tensors = {
        name: (tensor, tensor.detach().clone())
        for name, tensor in reach.tensors.items()
        if _is_dense(tensor) and tensor.numel() <= _MAX_SAVED
    }
    arrays = {
        name: (array, array.tobytes())
        for name, array in reach.arrays.items()
        if array.size <= _MAX_SAVED and array.flags.writeable and array.dtype.kind in "biuf"
    }

    def restore() -> None:
        for name, (tensor, before) in tensors.items():
            if not _same(tensor, before):
                effects.changed.append(name)
                # Through .data, so that a backward pass in waiting sees no further change.
                if tensor.shape == before.shape:
                    tensor.data.copy_(before)
                else:
                    tensor.data = before
        for name, (array, content) in arrays.items():
            if array.tobytes() != content:
                effects.changed.append(name)
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)

    return restore


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)


def _same(a: Tensor, b: Tensor) -> bool:
    if torch.equal(a, b):
        return True
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
