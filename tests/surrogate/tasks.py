"""Small policies and environments whose right answers are known."""

import gymnasium as gym
import numpy as np

from postgame.policy.policy import Policy
from postgame.store.signature import Signature
from postgame.store.spaces import Space


def normal_states(n_states=2000, n_features=4, seed=0):
    return np.random.default_rng(seed).standard_normal((n_states, n_features)).astype(np.float32)


def policy_of(function, observations, actions, *, head="action", **names):
    """A policy with declared spaces. ``observations`` is a space, or a number of features."""
    if isinstance(observations, int):
        observations = gym.spaces.Box(-np.inf, np.inf, (observations,))
    signature = Signature(*map(Space.from_gymnasium, (observations, actions)), **names)
    return Policy.from_callable(function, signature, head=head)


def chosen(result):
    return result.table.filter(role="chosen").row(0, named=True)


def balance(states):
    """Q-values that keep CartPole up, from a rule that no single linear formula gives."""
    x, speed, angle, spin = states.T
    push = np.tanh(8 * angle + 2 * spin) + 0.1 * x + 0.3 * np.tanh(speed)
    return np.column_stack([-push, push])


class Line(gym.Env):
    """A point on a line moves by its action for ten steps, and pays for its distance from 0."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-5, 5, (1,), np.float32)

    def __init__(self, log=None):
        self.log, self.closed = [] if log is None else log, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.log.append(seed)
        self.x, self.t = self.np_random.uniform(-3, 3), 0
        return np.array([self.x], np.float32), {}

    def step(self, action):
        self.x, self.t = self.x + float(action[0]), self.t + 1
        return np.array([self.x], np.float32), -abs(self.x), False, self.t == 10, {}

    def close(self):
        self.closed = True


def home(states):
    """Head for 0 on the `Line`: at full speed from afar, and gently nearby."""
    return np.where(np.abs(states) > 1, -np.sign(states), -0.5 * states)
