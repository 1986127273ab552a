"""A linear model tree while it is being fitted, and the standardised rows that it is fitted to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from postgame.analysis._surrogate.link import Link
from postgame.store.spaces import Array


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows to fit, in random order, so that the first few are a sample of them all.

    ``x`` is (column, row): standardised features and a last column of ones. ``y`` is (output, row).
    """

    x: Array
    y: Array
    weights: Array
    link: Link

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, rows: Array) -> Sample:
        x, y = self.x.take(rows, axis=1), self.y.take(rows, axis=1)
        return Sample(x, y, self.weights[rows], self.link)

    def head(self, n_rows: int) -> Sample:
        return self if len(self) <= n_rows else self.take(np.arange(n_rows))

    def errors(self, coefficients: Array) -> Array:
        """Each row's weighted squared error under one leaf."""
        errors = self.link.mean(coefficients @ self.x) - self.y
        return np.asarray(np.square(errors).sum(axis=0) * self.weights)


@dataclass(eq=False)
class Node:
    """A leaf with (output, column) ``coefficients``, or a split: right where ``gate @ x > 0``."""

    coefficients: Array
    gate: Array | None = None
    children: tuple[Node, ...] = ()

    def walk(self) -> Iterator[Node]:
        """This node and all below it, parents first and left before right."""
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def leaves(self) -> list[Node]:
        return [node for node in self.walk() if not node.children]

    def sides(self, sample: Sample) -> tuple[Sample, Sample]:
        assert self.gate is not None
        right = self.gate @ sample.x > 0
        return sample.take(np.flatnonzero(~right)), sample.take(np.flatnonzero(right))

    def route(self, sample: Sample) -> Iterator[tuple[Node, Sample]]:
        """Each node with its rows, as `walk` orders them. A node may be changed as it is given."""
        yield self, sample
        if self.children:
            for child, side in zip(self.children, self.sides(sample), strict=True):
                yield from child.route(side)

    def errors(self, sample: Sample) -> Array:
        """Each row's weighted squared error."""
        if self.gate is None:
            return sample.errors(self.coefficients)
        right, errors = self.gate @ sample.x > 0, np.empty(len(sample))
        for child, side in zip(self.children, (~right, right), strict=True):
            rows = np.flatnonzero(side)
            errors[rows] = child.errors(sample.take(rows))
        return errors

    def become(self, other: Node) -> None:
        self.coefficients, self.gate, self.children = other.coefficients, other.gate, other.children
