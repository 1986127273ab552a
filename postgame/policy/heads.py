"""What each kind of head takes and returns, and how its outputs become an action."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from postgame.errors import InputError, UnsupportedError
from postgame.store.signature import Signature
from postgame.store.spaces import Array, Nested, Space

SCORING = ("q_values", "logits", "probabilities")
"""The heads that score each choice of a discrete action."""
ACTING = (*SCORING, "action")


def input_spaces(signature: Signature, head: str) -> list[Space]:
    """The space of each array that the head takes."""
    spaces = [leaf for _, leaf in signature.observation_space.leaves]
    return [*spaces, signature.action_space] if head == "critic" else spaces


def input_dtype(space: Space) -> str:
    """The dtype in which a head gets values of this space."""
    return "int64" if space.kind == "discrete" else "float32"


def check_inputs(signature: Signature, head: str, states: Nested, actions: Any) -> list[Array]:
    """The arrays that the head takes, in their recorded dtypes."""
    arrays = signature.observation_space.check_batch(states)
    if head != "critic":
        return arrays
    if actions is None:
        raise InputError("The critic head scores actions too: call policy(states, actions).")
    arrays += signature.action_space.check_batch(actions, "actions")
    if len(arrays[-1]) != len(arrays[0]):
        raise InputError(f"There are {len(arrays[0])} states but {len(arrays[-1])} actions.")
    return arrays


def on_leaves(function: Callable[..., Any], signature: Signature, head: str) -> Callable[..., Any]:
    """``function``, taking one array for each leaf in the place of a nested observation."""
    space = signature.observation_space
    if head == "critic":
        return lambda *leaves: function(space.join(leaves[:-1]), leaves[-1])
    return lambda *leaves: function(space.join(leaves))


def fit_signature(signature: Signature, head: str, n_outputs: int) -> Signature:
    """Check the number of outputs against the action space.

    Where integer actions were recorded without a space, a head that scores them says how many
    there are.
    """
    space = signature.action_space
    if head in SCORING and space.kind == "box":
        if space.shape or np.dtype(space.dtype).kind not in "iu":
            raise InputError(
                f"The {head} head scores discrete choices, but the actions are {space}. Watch the "
                "actor as action=, or a Q-function of observations and actions as critic=."
            )
        return replace(signature, action_space=Space.discrete(n_outputs), action_names=None)
    expected = space.size
    if head in SCORING and space.kind != "multi_binary":
        expected = int(space.n_choices.sum())
    if head in ACTING and n_outputs != expected:
        scores = space.kind != "box" and n_outputs == space.n_choices.sum()
        hint = "Watch it as q_values= or logits=." if scores else "Watch the part that does."
        raise InputError(
            f"The {head} head returns {n_outputs} numbers for each observation, but the action "
            f"space {space} needs {expected}. {hint}"
        )
    return signature


def blocks(space: Space) -> Sequence[int]:
    """How many outputs of a scoring head belong to each component of the action."""
    return [int(n) for n in space.n_choices.flat]


def decide(outputs: Array, space: Space, head: str) -> Array:
    """The deterministic actions for (state, output) ``outputs``, as the environment takes them."""
    if head not in ACTING:
        raise UnsupportedError(
            f"The {head} head does not choose actions. Use q_values, logits or action."
        )
    low, high = space.bounds
    if head == "action":
        actions = outputs.reshape(len(outputs), *space.shape)
        actions = actions if np.dtype(space.dtype).kind == "f" else np.rint(np.nan_to_num(actions))
        actions = np.clip(actions, low, high)
    elif space.kind == "multi_binary":
        actions = outputs > (0.5 if head == "probabilities" else 0)
    else:
        parts = np.split(outputs, np.cumsum(blocks(space))[:-1], axis=1)
        actions = np.stack([part.argmax(axis=1) for part in parts], axis=1) + low.ravel()
    return np.asarray(actions).reshape(len(outputs), *space.shape).astype(space.dtype)
