"""Find the modules, tensors and other state that a callable can reach."""

from __future__ import annotations

import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from postgame.store.spaces import Array

_MAX_OBJECTS = 50_000
_MAX_ITEMS = 512
"""A longer list or dict holds data, such as past transitions, and not parts of a network."""
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}
_PLAIN = (str, bytes, int, float, complex, type(None), np.generic, torch.dtype, torch.device)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_BOOKKEEPING = frozenset(vars(nn.Module()))


@dataclass(eq=False)
class Reach:
    """What a callable can reach. Names are the attribute paths by which things were found.

    Attributes
    ----------
    holders
        The dicts, lists and closure cells in which a call could leave something.
    """

    modules: dict[str, nn.Module] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    generators: list[Any] = field(default_factory=list)
    holders: list[Any] = field(default_factory=list)

    @property
    def roots(self) -> list[nn.Module]:
        """The modules that are not part of another."""
        inner = {id(child) for module in self.modules.values() for child in module.children()}
        return [module for module in self.modules.values() if id(module) not in inner]

    @property
    def device(self) -> torch.device:
        """Where the callable keeps its weights."""
        devices = (tensor.device for tensor in self.tensors.values())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Wrapper(nn.Module):
    """A module that owns the modules behind a callable, and calls it."""

    def __init__(self, function: Any, roots: list[nn.Module]) -> None:
        super().__init__()
        self.roots = nn.ModuleList(roots)
        self.call = lambda *leaves: function(*leaves)

    def forward(self, *leaves: Tensor) -> Any:
        call: Callable[..., Any] = self.call
        return call(*leaves)


def discover(function: Any) -> Reach:
    """Walk ``function``'s closure, globals and ``__self__``.

    An ordinary object is followed only along the attributes that some reached code names, so that
    a trainer's method leads to its network, and not to its buffers and environments.
    """
    return _Walk().run(function)


class _Walk:
    def __init__(self) -> None:
        self._reach = Reach()
        self._seen: dict[int, Any] = {}
        self._queue: deque[tuple[str, Any]] = deque()
        self._names = {"__call__", "forward"}
        self._owners: list[tuple[str, Any, set[str]]] = []

    def run(self, function: Any) -> Reach:
        self._queue.append(("", function))
        while self._queue and len(self._seen) < _MAX_OBJECTS:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._follow_names()
        return self._reach

    def _visit(self, path: str, item: Any) -> None:
        if isinstance(item, _PLAIN) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, Tensor):
            _add(self._reach.tensors, path, item)
        elif isinstance(item, np.ndarray):
            _add(self._reach.arrays, path, item)
        elif isinstance(item, _GENERATORS):
            self._reach.generators.append(item)
        elif isinstance(item, nn.Module):
            self._visit_module(path, item)
        else:
            self._queue.extend((_join(path, key), part) for key, part in self._parts(path, item))

    def _visit_module(self, path: str, module: nn.Module) -> None:
        _add(self._reach.modules, path, module)
        registered = (module._parameters, module._buffers, module._modules)
        self._reach.holders.extend(part for part in registered if type(part) is dict)
        for part in registered:
            for key, item in part.items():
                self._visit(_join(path, key), item)
        for key, item in vars(module).items():
            if isinstance(item, Tensor) and key not in _BOOKKEEPING:
                self._visit(_join(path, key), item)
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        self._queue.extend((path, hook) for hook in hooks)
        self._own(path, module)

    def _parts(self, path: str, item: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(item, types.MethodType):
            yield from (("", item.__self__), ("", item.__func__))
        elif isinstance(item, types.FunctionType):
            yield from self._function_parts(item)
        elif isinstance(item, partial):
            yield from (("", item.func), ("args", item.args), ("", item.keywords))
        elif isinstance(item, property | staticmethod | classmethod):
            yield "", item.fget if isinstance(item, property) else item.__func__
        elif isinstance(item, dict | list | tuple | deque):
            if len(item) <= _MAX_ITEMS:
                self._reach.holders.extend([] if isinstance(item, tuple) else [item])
                pairs = item.items() if isinstance(item, dict) else enumerate(item)
                yield from ((str(key), part) for key, part in list(pairs))
        elif not _from_library(item if isinstance(item, types.ModuleType | type) else None):
            self._own(path, item)

    def _function_parts(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
            self._reach.holders.append(cell)
        if _is_library(function.__globals__.get("__name__")):
            return
        names = _names_in(code)
        self._names.update(names)
        if id(function.__globals__) not in self._seen:
            self._seen[id(function.__globals__)] = function.__globals__
            self._reach.holders.append(function.__globals__)
        yield from ((name, function.__globals__.get(name)) for name in names)
        defaults = function.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        yield from zip(names, defaults, strict=False)
        yield from (function.__kwdefaults__ or {}).items()

    def _own(self, path: str, item: Any) -> None:
        # The recorder's own objects are being changed by its writing thread.
        if type(item).__module__.startswith(("postgame.store", "postgame.recorder.recorder")):
            return
        self._owners.append((path, item, set()))
        if type(getattr(item, "__dict__", None)) is dict:
            self._reach.holders.append(vars(item))

    def _follow_names(self) -> None:
        """Queue the attributes and methods that have been named since the last round."""
        for path, owner, followed in self._owners:
            found: dict[str, Any] = {}
            for base in reversed(type(owner).__mro__):
                if not _from_library(base):
                    found.update(vars(base))
            found.update(getattr(owner, "__dict__", {}))
            for name in sorted(self._names.intersection(found) - followed - _BOOKKEEPING):
                followed.add(name)
                self._queue.append((_join(path, name), _attribute(owner, found[name])))


def _attribute(owner: Any, item: Any) -> Any:
    """The content of a slot. Anything else is left as it is, so that no property runs."""
    if isinstance(item, types.MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, item.__name__, None)
    return item


def _from_library(item: types.ModuleType | type | None) -> bool:
    if item is None:
        return False
    return _is_library(item.__name__ if isinstance(item, types.ModuleType) else item.__module__)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that ``code`` mentions, also in strings and inner functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.extend(_names_in(constant))
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    return tuple(dict.fromkeys(names))


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path and key else path or key


def _add(found: dict[str, Any], path: str, item: Any) -> None:
    while path in found:
        path += "'"
    found[path] = item
