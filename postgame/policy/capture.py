"""Trace a live head with ``torch.export``, and translate the result into a `Graph`."""

from __future__ import annotations

import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from postgame.policy import decompositions, operators
from postgame.policy.discovery import Reach, Wrapper
from postgame.policy.graph import Graph, Node, Ref, Spec, make_node
from postgame.store.spaces import Array

_RENAMED = {
    "view": "reshape",
    "_unsafe_view": "reshape",
    "alias": "clone",
    "detach": "clone",
    "lift_fresh_copy": "clone",
    "_local_scalar_dense": "item",
    "_unsafe_index.Tensor": "index.Tensor",
}
_PYTHON = {
    operator.getitem: "getitem",
    **{getattr(operator, name.removeprefix("size.")): name for name in operators.ARITHMETIC},
}
_ON_VALUES = {
    operator.add: "add.Tensor",
    operator.sub: "sub.Tensor",
    operator.mul: "mul.Tensor",
    operator.truediv: "div.Tensor",
}
_BLANK = {"empty_like": "full_like", "empty.memory_format": "full"}


class CaptureError(Exception):
    """Why a head has no graph, as the end of a sentence."""


@dataclass(frozen=True, eq=False)
class Capture:
    """A graph, and those of its tensors that no attribute path leads to."""

    graph: Graph
    literals: Mapping[str, Array]

    def read(self, reach: Reach) -> dict[str, Array] | None:
        """Copies of the graph's tensors as they are now, or None if they no longer fit it.

        They are found by path, because training may have rebound the ones that were traced.
        """
        arrays = {}
        for name, spec in self.graph.tensors.items():
            if name in self.literals:
                arrays[name] = self.literals[name]
                continue
            found = reach.tensors.get(name, reach.arrays.get(name))
            if found is None or tuple(found.shape) != spec.shape:
                return None
            tensor = found if isinstance(found, Tensor) else torch.tensor(found.copy())
            arrays[name] = to_array(tensor.to(spec.dtype))
        return arrays


def to_array(tensor: Tensor) -> Array:
    """A private NumPy copy. NumPy has no bfloat16, and float32 holds it exactly."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    layout = torch.contiguous_format
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=layout).numpy()


def capture(call: Callable[..., Any], reach: Reach, leaves: Sequence[Tensor]) -> Capture:
    """Trace ``call``: for any batch size from several rows, or row by row from one."""
    rowwise = len(leaves[0]) == 1
    shapes = None if rowwise else (tuple({0: torch.export.Dim.DYNAMIC} for _ in leaves),)
    wrapper = Wrapper(call, reach.roots)
    try:
        with _quiet():
            traced = torch.export.export(
                wrapper, tuple(leaves), dynamic_shapes=shapes, strict=False
            )
            program = traced.run_decompositions(dict(decompositions.table()))
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        raise CaptureError(_explain(error)) from error
    if not rowwise and not _takes_any_batch(program):
        raise CaptureError("it branches on the batch size")
    return _Translation(program, reach).run(leaves, rowwise=rowwise)


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints its partial graph and pages of advice."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _explain(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200]
    if "DataDependent" in type(error).__name__:
        return "its Python control flow or a shape depends on a tensor's values"
    if "numpy" in text.lower():
        return "it converts a tensor to NumPy"
    return f"tracing it raised {type(error).__name__}: {text}"


def _takes_any_batch(program: torch.export.ExportedProgram) -> bool:
    """A branch such as ``len(x) > 64`` is exported without an error, as a bound on the batch."""
    inputs = program.graph_signature.user_inputs
    sizes = [node.meta["val"].shape[0] for node in program.graph.nodes if node.name in inputs]
    ranges = [program.range_constraints.get(getattr(size, "node", size).expr) for size in sizes]
    return all(r is not None and r.lower <= 2 and r.upper >= 2**15 for r in ranges)


class _Translation:
    """Turns the nodes on which the output depends into allowed operators."""

    def __init__(self, program: torch.export.ExportedProgram, reach: Reach) -> None:
        self._program, self._reach = program, reach
        self._refs: dict[fx.Node, Ref] = {}
        self._literals: dict[str, Array] = {}

    def run(self, leaves: Sequence[Tensor], *, rowwise: bool) -> Capture:
        signature, nodes = self._program.graph_signature, list(self._program.graph.nodes)
        by_name = {node.name: node for node in nodes}
        output = by_name[str(signature.user_outputs[0])]
        needed = _ancestors(output)
        self._refs = {by_name[str(name)]: Ref(i) for i, name in enumerate(signature.user_inputs)}
        stored = {**self._program.state_dict, **self._program.constants}
        specs: dict[str, Spec] = {}
        for entry in signature.input_specs:
            node = by_name[entry.arg.name]
            if node in needed and node not in self._refs:
                tensor = stored[entry.target]
                name = self._name(tensor)
                specs.setdefault(name, Spec(tuple(tensor.shape), tensor.dtype))
                self._refs[node] = Ref(len(leaves) + list(specs).index(name))
        calls = [node for node in nodes if node in needed and node not in self._refs]
        _refuse_sampling(calls)
        translated: list[Node] = []
        for node in calls:
            made = self._translate(node)
            if made.op == "clone":  # No operator writes to its arguments.
                self._refs[node] = made.args["self"]
            else:
                self._refs[node] = Ref(len(leaves) + len(specs) + len(translated))
                translated.append(made)
        inputs = tuple(Spec(tuple(leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        graph = Graph(inputs, specs, tuple(translated), self._refs[output].index, rowwise)
        return Capture(graph, self._literals)

    def _name(self, tensor: Any) -> str:
        """The path at which this tensor can be read again, or else a name for its copy."""
        if not isinstance(tensor, Tensor) or type(tensor).__name__ == "FakeTensor":
            raise CaptureError("it uses an object that cannot be stored as an array")
        for name, found in self._reach.tensors.items():
            if found is tensor or _same_memory(found, tensor):
                return name
        array = to_array(tensor)
        sources = [
            name
            for name, found in self._reach.arrays.items()
            if found.shape == array.shape
            and found.dtype.kind in "biuf"
            and np.array_equal(found.astype(array.dtype), array)
        ]
        if len(sources) == 1 and sources[0] not in self._reach.tensors:
            return sources[0]
        name = f"<constant {len(self._literals)}>"
        self._literals[name] = array
        return name

    def _translate(self, node: fx.Node) -> Node:
        args = [self._argument(value) for value in node.args]
        named = {key: self._argument(value) for key, value in node.kwargs.items()}
        name = _operator_name(node)
        if name.startswith("squeeze"):
            return _squeeze(node, args[0])
        if name in _BLANK:
            return make_node(_BLANK[name], args[0], 0, **named)
        if name not in operators.ALLOWED:
            raise CaptureError(f"it uses the operator {name}, which is not on the allow-list")
        made = make_node(name, *args, **named)
        parameters = operators.lookup(name).parameters
        return Node(name, {p.name: _conform(made.args[p.name], p.type) for p in parameters})

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self._refs[value]
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value


def _operator_name(node: fx.Node) -> str:
    if node.target in _ON_VALUES and not isinstance(node.meta.get("val"), torch.SymInt):
        return _ON_VALUES[node.target]
    if node.target in _PYTHON:
        return _PYTHON[node.target]
    name = operators.name_of(node.target if hasattr(node.target, "_schema") else node.name)
    return _RENAMED.get(name, name)


def _conform(value: Any, kind: str) -> Any:
    """Spell an argument as its schema does: Python lets one number stand for a list of them."""
    if "List[" in kind and value is not None and not isinstance(value, list):
        return [value]
    return bool(value) if kind == "bool" else value


def _squeeze(node: fx.Node, source: Ref) -> Node:
    """Squeeze the axes that the trace did, and not also the batch axis when it has one row."""
    assert isinstance(node.args[0], fx.Node)
    shape = node.args[0].meta["val"].shape
    asked: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
    axes = [asked] if isinstance(asked, int) else asked
    single = [axis for axis in axes if shape and isinstance(shape[axis], int) and shape[axis] == 1]
    return make_node("squeeze.dims", source, single) if single else make_node("clone", source)


def _refuse_sampling(nodes: Sequence[fx.Node]) -> None:
    for node in nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise CaptureError(
                f"its output is sampled ({_operator_name(node)}). Watch the deterministic part, "
                "such as the mean or the logits"
            )


def _ancestors(output: fx.Node) -> set[fx.Node]:
    found, stack = {output}, [output]
    while stack:
        new = [node for node in stack.pop().all_input_nodes if node not in found]
        found.update(new)
        stack.extend(new)
    return found


def _same_memory(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
