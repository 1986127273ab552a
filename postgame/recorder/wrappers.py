"""The wrapper that records one Gymnasium environment."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from postgame.errors import InputError
from postgame.recorder.inference import as_batch
from postgame.recorder.intake import Intake
from postgame.recorder.ring import FIRST, MIDWAY
from postgame.recorder.units import env_id_of, units_of, wrapper_names
from postgame.recorder.vector import NOT_RESET, RecordVectorEnv
from postgame.store.description import Units

_IMMUTABLE = (int, float, np.generic)


@dataclass(frozen=True)
class Wrapped:
    """A recording environment, and what the run learns from it."""

    env: Any
    n_envs: int
    spaces: tuple[Any, Any]
    env_id: str | None
    units: Units


def wrap(env: Any, intake: Intake, first_env_id: int) -> Wrapped:
    """Wrap ``env``, whose environments are numbered from ``first_env_id``."""
    if isinstance(getattr(env, "unwrapped", None), gymnasium.vector.VectorEnv):
        vector = RecordVectorEnv(env, intake, first_env_id)
        spaces = vector.single_observation_space, vector.single_action_space
        return Wrapped(vector, vector.num_envs, spaces, env_id_of(env), vector.units)
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            f"wrap takes a Gymnasium Env or VectorEnv, not a {type(env).__name__}. For "
            "Stable-Baselines3 use postgame.recorder.sb3.RecordCallback; otherwise, rec.add."
        )
    spaces = env.observation_space, env.action_space
    resets_itself = {"Autoreset", "AutoResetWrapper"} & set(wrapper_names(env))
    wrapper = RecordAutoresetEnv if resets_itself else RecordEnv
    return Wrapped(wrapper(env, intake, first_env_id), 1, spaces, env_id_of(env), units_of(env))


class RecordEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Passes everything through unchanged, and goes on doing so after the recorder has closed."""

    def __init__(self, env: gymnasium.Env[Any, Any], intake: Intake, env_id: int) -> None:
        super().__init__(env)
        self._intake = intake
        self._env_id = env_id
        self._observation: Any = None
        self._mark = FIRST

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._observation, self._mark = _keep(result[0]), FIRST
        if self._intake.scribe.ring is None:
            self._intake.glimpse = as_batch(self._observation, "observation", single=True)
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        before, intake = self._observation, self._intake
        if before is None:
            raise InputError(NOT_RESET)
        # The environment may change the action in place, and the agent the observation.
        sent = _keep(action)
        result = self.env.step(action)
        observation, reward, terminated, truncated, info = result
        self._observation = after = _keep(observation)
        if not intake.closed or intake.forked:
            intake.add(
                before, sent, reward, after, terminated, truncated, self._env_id, info, self._mark
            )
        self._mark = MIDWAY
        return result


class RecordAutoresetEnv(RecordEnv):
    """For an environment that resets itself, in the step after an episode's last or within it."""

    _ended = False

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._ended = False
        return super().reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        before, intake, sent = self._observation, self._intake, _keep(action)
        if before is None:
            raise InputError(NOT_RESET)
        result = self.env.step(action)
        observation, reward, terminated, truncated, info = result
        self._observation, was_reset = _keep(observation), self._ended
        if was_reset:
            intake.last_steps[self._env_id] = -1
        elif not intake.closed or intake.forked:
            after, own = info.get("final_observation", observation), info.get("final_info", info)
            intake.add(
                before, sent, reward, after, terminated, truncated, self._env_id, own, self._mark
            )
        self._mark = FIRST if was_reset or terminated or truncated else MIDWAY
        self._ended = (terminated or truncated) and "final_observation" not in info
        return result


def _keep(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return {key: _keep(part) for key, part in value.items()}
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)
