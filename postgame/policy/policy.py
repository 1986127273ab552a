"""A recorded head as a function of NumPy arrays."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from postgame.errors import FormatError, InputError, PostgameError, UnsupportedError
from postgame.policy import heads, probes
from postgame.policy.fallback import ModuleProgram, placements
from postgame.policy.graph import DTYPES, Graph, Spec, malformed
from postgame.policy.live import LiveHead
from postgame.policy.replay import Replay
from postgame.policy.watch import WatchedHead
from postgame.store.signature import Signature
from postgame.store.snapshot import HeadSnapshot
from postgame.store.spaces import Array, Nested, Space

_OPAQUE_TILE_NUMBERS = 2**21
_OPAQUE_TILE_ROWS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """One head of one checkpoint. Get it from ``run.policy(step)``.

    Attributes
    ----------
    head
        What its outputs mean: ``q_values``, ``logits``, ``probabilities``, ``action``, ``value``
        or ``critic``.
    step
        The checkpoint's step, or None for a function that was not recorded.
    """

    head: str
    step: int | None
    signature: Signature
    n_outputs: int
    device: torch.device
    replay: Replay | None = None
    function: Callable[..., Tensor] | None = None
    failure: str | None = None

    @classmethod
    def from_snapshot(
        cls,
        snapshot: HeadSnapshot,
        signature: Signature,
        *,
        head: str,
        step: int | None = None,
        module: Callable[..., Any] | None = None,
        device: str | torch.device = "cpu",
    ) -> Policy:
        """Load a snapshot, and check that it reproduces the outputs stored with it."""
        stored = "logits" if head == "probabilities" else head
        if snapshot.graph is not None:
            policy = _from_graph(snapshot, signature, stored, step)
        elif module is not None:
            policy = _from_module(snapshot, signature, stored, step, module)
        else:
            raise UnsupportedError(
                f"The {stored} head{_at(step)} has no graph, because {snapshot.failure}. Its "
                "weights are stored: replay them in Python with run.policy(step, module=...)."
            )
        return replace(policy, head=head).to(device)

    @classmethod
    def from_callable(
        cls, function: Callable[..., Any], signature: Signature, *, head: str = "action"
    ) -> Policy:
        """Wrap a function from NumPy batches to NumPy outputs, one row for each state."""
        on_leaves = heads.on_leaves(function, signature, head)

        def call(*leaves: Tensor) -> Tensor:
            outputs = np.asarray(on_leaves(*(leaf.cpu().numpy().copy() for leaf in leaves)))
            if outputs.shape[:1] != leaves[0].shape[:1]:
                raise InputError(
                    f"The policy returned shape {outputs.shape} for {len(leaves[0])} states. "
                    "It must return one row for each state."
                )
            rows = outputs.reshape(len(outputs), -1).astype(np.float32)
            return torch.from_numpy(rows).to(leaves[0].device)

        space = signature.action_space
        scores = head in heads.SCORING and space.kind in ("discrete", "multi_discrete")
        n_outputs = (
            sum(heads.blocks(space)) if scores else space.size if head in heads.ACTING else 1
        )
        return cls(head, None, signature, n_outputs, torch.device("cpu"), function=call)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """One name for each number in an observation."""
        return self.signature.features

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """One name for each column of the outputs."""
        return self.signature.outputs(self.head, self.n_outputs)

    @property
    def graph(self) -> Graph | None:
        """The head's operators, if they were captured."""
        return None if self.replay is None else self.replay.graph

    @property
    def has_gradients(self) -> bool:
        """Whether `differentiable` can be differentiated."""
        return self.replay is not None or isinstance(self.function, ModuleProgram)

    @property
    def tile_rows(self) -> int:
        """How many rows to give `forward` at once."""
        if self.replay is not None:
            return self.replay.cost.tile_rows
        size = max(self.signature.observation_space.size, 1)
        return max(1, min(_OPAQUE_TILE_ROWS, _OPAQUE_TILE_NUMBERS // size))

    def to(self, device: str | torch.device) -> Policy:
        """The same policy, evaluated on ``cpu`` or ``cuda``."""
        device = check_device(device)
        if device == self.device:
            return self
        replay = self.replay and Replay(self.replay.graph, self.replay.weights, device)
        return replace(self, device=device, replay=replay)

    def __call__(self, states: Nested, actions: Array | None = None) -> Array:
        """Evaluate the head.

        Parameters
        ----------
        states : (state, *observation_shape), or a dict or tuple of such arrays
            Observations as they were recorded.
        actions : (state, *action_shape)
            For the critic only, in the environment's units.

        Returns
        -------
        (state, output), float32
        """
        return self.evaluate(heads.check_inputs(self.signature, self.head, states, actions))

    def evaluate(self, arrays: Sequence[Array]) -> Array:
        """The outputs for one checked array for each input."""
        outputs = np.empty((len(arrays[0]), self.n_outputs), np.float32)
        tile_rows = self.tile_rows
        for start in range(0, len(outputs), tile_rows):
            rows = slice(start, start + tile_rows)
            tile = [array[rows] for array in arrays]
            finite = all(array.dtype.kind != "f" or np.isfinite(array).all() for array in tile)
            with self._naming_failures():
                result = (self.forward if finite else self.differentiable)(*self.tensors(tile))
            if result.shape[1] != self.n_outputs:
                raise InputError(
                    f"The {self.head} head returned {result.shape[1]} numbers for each state, but "
                    f"{self.n_outputs} were expected."
                )
            outputs[rows] = result.detach().cpu().numpy()
        return outputs

    def act(self, states: Nested) -> Array:
        """The deterministic action for each state, as the environment takes it.

        That is the best-scoring choice for ``q_values`` and ``logits``, and the output within the
        action space's bounds for ``action``.
        """
        self.decide(np.empty((0, self.n_outputs)))
        return self.decide(self(states))

    def decide(self, outputs: Array) -> Array:
        """The actions that `act` takes for these (state, output) outputs."""
        return heads.decide(np.asarray(outputs), self.signature.action_space, self.head)

    def mean_activations(self, states: Nested, op: str = "relu") -> list[Array]:
        """For each use of the operator ``op`` in the head, its result's mean over ``states``."""
        if self.replay is None:
            raise UnsupportedError(f"The {self.head} head has no graph to look inside.")
        leaves = self.tensors(heads.check_inputs(self.signature, self.head, states, None))
        tiles = zip(*(leaf.split(self.tile_rows) for leaf in leaves), strict=True)
        sums = [[x.sum(0) for x in self.replay.plain.results_of(op, *tile)] for tile in tiles]
        means = (torch.stack(parts).sum(0) / len(leaves[0]) for parts in zip(*sums, strict=True))
        return [mean.squeeze(0).cpu().numpy() for mean in means]

    def tensors(self, arrays: Sequence[Array]) -> list[Tensor]:
        """One checked array for each leaf, as `forward` takes them."""
        pairs = zip(arrays, heads.input_spaces(self.signature, self.head), strict=True)
        cast = (np.require(array, heads.input_dtype(space), ("C", "W")) for array, space in pairs)
        return [torch.from_numpy(array).to(self.device) for array in cast]

    def forward(self, *leaves: Tensor) -> Tensor:
        """(state, output) outputs for finite tensors on the device, unchecked, without gradients.

        The inputs are not changed, and the result does not share their memory.
        """
        if self.replay is None:
            return self.differentiable(*leaves)
        self.replay.admit(leaves[0].shape[0])
        outputs = self._finish(self.replay.fused(*leaves))
        return outputs.clone() if self.replay.may_return_a_view else outputs

    def differentiable(self, *leaves: Tensor) -> Tensor:
        """`forward`, operator by operator."""
        if self.replay is None:
            assert self.function is not None
            outputs = self.function(*leaves)
            return self._finish(outputs) if self.has_gradients else outputs
        self.replay.admit(leaves[0].shape[0])
        return self._finish(self.replay.plain(*leaves))

    def _finish(self, outputs: Tensor) -> Tensor:
        if self.head != "probabilities":
            return outputs
        space = self.signature.action_space
        if space.kind == "multi_binary":
            return outputs.sigmoid()
        return torch.cat([part.softmax(1) for part in outputs.split(heads.blocks(space), 1)], 1)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, IndexError) as error:
            if self.replay is None:
                raise
            raise InputError(
                f"The {self.head} head{_at(self.step)} failed on these states: {_reason(error)}. "
                f"Check that they lie in {self.signature.observation_space}."
            ) from error

    def __repr__(self) -> str:
        space = self.signature.observation_space
        return f"Policy(head={self.head!r}, step={self.step}, {space} -> {self.n_outputs} outputs)"


def as_policy(policy: Policy | Callable[..., Any], states: Nested) -> Policy:
    """``policy`` itself, or a `Policy` for a torch callable or a NumPy function of ``states``."""
    if isinstance(policy, Policy):
        return policy
    if not callable(policy):
        raise InputError(
            f"The policy is a {type(policy).__name__}. Pass run.policy(step), a torch module, or a "
            "function from a batch of states to a batch of outputs."
        )
    space = Space.from_batch(states)
    rows = [array[:8].astype(np.float32) for array in space.check_batch(states)]
    if not len(rows[0]):
        raise InputError("There are no states. Pass at least one.")
    outputs = None if isinstance(policy, torch.nn.Module) else _numpy_outputs(policy, space, rows)
    if outputs is not None:
        return Policy.from_callable(policy, Signature(space, _output_space(outputs[0].size)))
    draft = Signature(space, Space.box(()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot be stored as a graph")
        snapshot = WatchedHead("value", policy, draft).snapshot(space.join(rows))
    if snapshot.graph is None and snapshot.tolerance == probes.UNCHECKED:
        raise InputError(f"The policy cannot be explained: {snapshot.failure}.")
    signature = Signature(space, _output_space(snapshot.probe_outputs.shape[1]))
    return Policy.from_snapshot(snapshot, signature, head="action", module=policy)


def _numpy_outputs(function: Callable[..., Any], space: Space, rows: list[Array]) -> Array | None:
    """What ``function`` returns for NumPy rows, or None if it wants tensors."""
    try:
        outputs = function(space.join([row.copy() for row in rows]))
    except (TypeError, AttributeError, RuntimeError):
        return None
    if isinstance(outputs, Tensor):
        return None
    if np.shape(outputs)[:1] != rows[0].shape[:1]:
        raise InputError(
            f"The policy returned shape {np.shape(outputs)} for {len(rows[0])} states. "
            "It must return one row for each state."
        )
    return np.asarray(outputs)


def _output_space(n_outputs: int) -> Space:
    return Space.box((n_outputs,))


def _from_graph(
    snapshot: HeadSnapshot, signature: Signature, head: str, step: int | None
) -> Policy:
    spaces = heads.input_spaces(signature, head)
    inputs = [Spec(space.shape, DTYPES[heads.input_dtype(space)]) for space in spaces]
    device = torch.device("cpu")
    try:
        replay = Replay.load(snapshot.graph, snapshot.tensors, inputs, device)
        signature = heads.fit_signature(signature, head, replay.cost.n_outputs)
        policy = Policy(head, step, signature, replay.cost.n_outputs, device, replay)
        gap = _probe_gap(policy, snapshot)
    except FormatError:
        raise
    except Exception as error:  # Kernels check more than the meta device, with every error type.
        raise malformed(_reason(error)) from error
    if not gap <= snapshot.tolerance:
        raise FormatError(
            f"The {head} head{_at(step)} does not reproduce the outputs stored with it: they "
            f"differ by {gap:.3g}, where {snapshot.tolerance:.3g} is allowed. The checkpoint is "
            "damaged; postgame verify shows which others are."
        )
    return policy


def _from_module(
    snapshot: HeadSnapshot, signature: Signature, head: str, step: int | None, module: Any
) -> Policy:
    if not callable(module):
        raise InputError(f"module= is a {type(module).__name__}. Pass what you watched.")
    live = LiveHead(head, module, signature)
    problem = ""
    options = itertools.product(
        placements(live, snapshot.tensors), (False, True), (None, True, False)
    )
    for weights, rowwise, training in options:
        program = ModuleProgram(live, weights, training=training, rowwise=rowwise)
        policy = Policy(
            head, step, signature, 1, torch.device("cpu"), None, program, snapshot.failure
        )
        try:
            leaves = policy.tensors(snapshot.probe_inputs)
            outputs = program(*leaves).numpy()
        except PostgameError:
            raise
        except Exception as error:  # The user's code may raise anything.
            problem = problem or f"calling it raised {type(error).__name__}: {_reason(error)}"
            continue
        gap = probes.distance(outputs, snapshot.probe_outputs)
        if gap <= snapshot.tolerance or snapshot.tolerance == probes.UNCHECKED:
            signature = heads.fit_signature(signature, head, outputs.shape[1])
            return replace(policy, signature=signature, n_outputs=outputs.shape[1])
        problem = problem or f"its outputs differ from the recorded ones by {gap:.3g}"
    raise InputError(
        f"module= does not reproduce the {head} head{_at(step)}: {problem}. Pass the same module, "
        "method or function that was watched."
    )


def _probe_gap(policy: Policy, snapshot: HeadSnapshot) -> float:
    arrays = snapshot.probe_inputs
    n_leaves = len(policy.signature.observation_space.leaves)
    if len(arrays) != n_leaves + (policy.head == "critic") or not len(arrays[0]):
        raise malformed("it has no observations to be checked on")
    states = policy.signature.observation_space.join(arrays[:n_leaves])
    return probes.distance(policy(states, *arrays[n_leaves:]), snapshot.probe_outputs)


def check_device(device: str | torch.device) -> torch.device:
    """``device`` as torch names it, if this machine has it."""
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError):
        checked = None
    if checked is None or checked.type not in ("cpu", "cuda"):
        raise InputError(f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:N'.")
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise InputError(f"Torch sees no device {device!r} on this machine. Use 'cpu'.")
    return checked


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step:,}"


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")
