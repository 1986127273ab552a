"""The part of a graph that depends on the observation, written out for a single state.

With one state, no operator has a batch axis that it could move or merge. States, backgrounds and
outputs then become leading axes that every rule can treat alike.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from postgame.policy.graph import Node, Ref, make_node, substitute
from postgame.policy.interpreter import bind

_META = torch.device("meta")


@dataclass(eq=False)
class Tape:
    """Operators on the inputs, with constants in the place of references to them.

    Attributes
    ----------
    examples
        Each value on the meta device, by number. The inputs come first.
    nodes
        How each value but the inputs is computed.
    precision
        The dtype that replaces every float dtype, if any.
    """

    device: torch.device
    precision: torch.dtype | None
    examples: list[Any] = field(default_factory=list)
    nodes: dict[int, Node] = field(default_factory=dict)
    n_inputs: int = 0
    output: int = 0

    def add_input(self, shape: Sequence[int], dtype: torch.dtype) -> Ref:
        """Declare the next input, before any operator."""
        dtype = self.precision if self.precision and dtype.is_floating_point else dtype
        self.examples.append(torch.empty((1, *shape), dtype=dtype, device=_META))
        self.n_inputs += 1
        return Ref(self.n_inputs - 1)

    def add(self, op: str, /, *args: Any, **named: Any) -> Any:
        """Append an operator and refer to its value. On constants alone, compute it instead."""
        node = make_node(op, *args, **named)
        if not node.refs:
            return bind(node, self.device, self.precision)({})
        on_meta = Node(op, {name: _on_meta(value) for name, value in node.args.items()})
        self.examples.append(bind(on_meta, _META, self.precision)(self.examples))
        self.nodes[len(self.examples) - 1] = node
        return Ref(len(self.examples) - 1)

    def example(self, value: Any) -> Any:
        """A constant itself, or what a reference stands for, without its numbers."""
        return substitute(value, self.examples.__getitem__)

    def shape(self, index: int) -> tuple[int, ...]:
        """The shape of a value for one state."""
        return tuple(self.examples[index].shape)

    def finish(self, output: Ref) -> None:
        """Name the output, and drop whatever it does not depend on."""
        self.output, needed = output.index, {output.index}
        for index, node in reversed(self.nodes.items()):
            if index in needed:
                needed.update(node.refs)
        self.nodes = {index: node for index, node in self.nodes.items() if index in needed}

    def readers(self, index: int) -> list[int]:
        """The operators that read a value, once for each time."""
        return [i for i, node in self.nodes.items() for ref in node.refs if ref == index]

    def sizes(self) -> Iterator[int]:
        """How many numbers each value holds for one state."""
        for index in (*range(self.n_inputs), *self.nodes):
            yield self.examples[index].numel()

    def evaluate(self, leaves: Sequence[Tensor], wanted: Collection[int]) -> dict[int, Tensor]:
        """The values ``wanted`` for a batch, each with the states as a new first axis."""
        calls = {i: bind(node, self.device, self.precision) for i, node in self.nodes.items()}
        last_reader = {ref: i for i, node in self.nodes.items() for ref in node.refs}

        def one_state(*inputs: Tensor) -> dict[int, Tensor]:
            values = dict(enumerate(inputs))
            for index, call in calls.items():
                values[index] = call(values)
                for ref in set(self.nodes[index].refs):
                    if last_reader[ref] == index and ref not in wanted:
                        del values[ref]
            return {index: values[index] for index in wanted}

        pairs = zip(leaves, self.examples, strict=False)
        batch = [leaf.to(example.dtype).unsqueeze(1) for leaf, example in pairs]
        result: dict[int, Tensor] = torch.vmap(one_state)(*batch)
        return result


def _on_meta(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_meta(item) for item in value]
    return value.to(_META) if isinstance(value, Tensor) else value
