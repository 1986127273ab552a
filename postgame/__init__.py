"""Record a deep RL training run once, then explain any moment of it."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

import gymnasium

from postgame.errors import PostgameError, PostgameWarning

if TYPE_CHECKING:
    from postgame.policy.policy import Policy
    from postgame.recorder.recorder import Recorder
    from postgame.run.run import Run, open_run

__all__ = ["Policy", "PostgameError", "PostgameWarning", "Recorder", "Run", "open_run"]
__version__ = version("postgame")

# Loaded on first use, so that reading a run does not pay for torch, nor recording for polars.
_HOMES = {
    "Policy": "policy.policy",
    "Recorder": "recorder.recorder",
    "Run": "run.run",
    "open_run": "run.run",
}

gymnasium.register("postgame/SimpleOA-v0", entry_point="postgame.demo.simple_oa:SimpleOA")


def __getattr__(name: str) -> object:
    if name == "analysis":
        return import_module("postgame.analysis")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"postgame.{_HOMES[name]}"), name)
