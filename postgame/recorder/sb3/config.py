"""A model's hyperparameters as a run's config, and paths that are made from them."""

from __future__ import annotations

import inspect
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from postgame.errors import InputError, unknown

_NOT_HYPERPARAMETERS = frozenset(
    ("policy", "env", "device", "verbose", "tensorboard_log", "stats_window_size")
)
_SCHEDULES = frozenset(("learning_rate", "clip_range", "clip_range_vf"))


def hyperparameters(model: BaseAlgorithm) -> dict[str, Any]:
    """The arguments that ``model`` was made with, the same before and after saving it.

    A schedule gives its first value, and its name under ``NAME_schedule``.
    """
    config: dict[str, Any] = {
        "algorithm": type(model).__name__,
        "policy": type(model.policy).__name__,
        "n_envs": model.n_envs,
    }
    for name in _argument_names(type(model)):
        if name in vars(model):
            value = getattr(model, name)
            scheduled = name in _SCHEDULES and callable(value)
            config |= _schedule(name, value) if scheduled else {name: _plain(value)}
    return config


def _argument_names(algorithm: type) -> list[str]:
    """The constructor's parameters, and those that it passes on as ``**kwargs``."""
    names: list[str] = []
    for base in algorithm.__mro__:
        parameters = inspect.signature(base.__init__).parameters.values()  # type: ignore[misc]
        names += [p.name for p in parameters if p.name not in _NOT_HYPERPARAMETERS]
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return names


def _schedule(name: str, schedule: Any) -> dict[str, Any]:
    while isinstance(schedule, FloatSchedule):
        schedule = schedule.value_schedule
    first = {name: float(schedule(1.0))}
    if isinstance(schedule, ConstantSchedule):
        return first
    label = getattr(schedule, "__qualname__", type(schedule).__name__)
    return first | {
        f"{name}_schedule": repr(schedule) if type(schedule) is LinearSchedule else label
    }


def _plain(value: Any) -> Any:
    if isinstance(value, TrainFreq):
        counts_steps = value.unit.value == "step"
        return value.frequency if counts_steps else [value.frequency, value.unit.value]
    if isinstance(value, VectorizedActionNoise):
        return _plain(value.base_noise)
    if isinstance(value, ActionNoise) and type(value).__repr__ is not object.__repr__:
        return repr(value)
    return value


def fill_path(template: str | Path, config: Mapping[str, Any]) -> Path:
    """``template`` with each ``{name}`` replaced by that entry of ``config``."""
    parts = []
    try:
        for text, name, spec, _ in string.Formatter().parse(str(template)):
            parts.append(text)
            if name is None:
                continue
            if name not in config:
                raise unknown("name in the run's path", name, sorted(config))
            # "ALE/Pong-v5" must not add a folder, nor any value climb out of one.
            value = format(config[name], spec or "")
            parts.append(re.sub(r'[<>:"/\\|?*]|^\.+$', "-", value))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The path {str(template)!r} is not a valid template: {error}. Write names as in "
            "'runs/{env}_{seed}.zarr', and a brace of your own as '{{' or '}}'."
        ) from error
    return Path("".join(parts))
