"""Small environments and runs for the tests. Only the builders that watch a head need torch."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from postgame import Recorder
from postgame.store.spaces import Space


class CounterEnv(gym.Env):
    """Observes [label, episode, t] and rewards t + 1, so each row tells where it came from."""

    observation_space = gym.spaces.Box(-1e6, 1e6, (3,), np.float32)

    def __init__(self, length, *, label=0, truncate=False):
        self.action_space = gym.spaces.Discrete(2)
        self.length, self.label, self.truncate = length, label, truncate
        self.episode, self.t = -1, 0

    def observe(self):
        return np.array([self.label, self.episode, self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {"t": 0}

    def step(self, action):
        self.t += 1
        done = self.t == self.length
        flags = done and not self.truncate, done and self.truncate
        return self.observe(), float(self.t), *flags, {"t": self.t}


def record_run(
    path,
    *,
    n_steps=600,
    checkpoint_every=200,
    n_features=4,
    head="q_values",
    n_outputs=2,
    seed=0,
    config=None,
    replay=False,
    n_envs=1,
    episode_length=25,
):
    """Random states named x0, x1, ..., acted on by a small network that drifts as if it learned."""
    import torch

    rng = np.random.default_rng(seed)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = torch.nn.Linear(n_features, 16), torch.nn.ReLU(), torch.nn.Linear(16, n_outputs)
        network = torch.nn.Sequential(*layers, *([torch.nn.Tanh()] if head == "action" else []))
    network.requires_grad_(False)
    continuous = gym.spaces.Box(-1, 1, (n_outputs,), np.float32)
    options = {
        "config": {"seed": seed} if config is None else config,
        "feature_names": [f"x{i}" for i in range(n_features)],
        "observation_space": gym.spaces.Box(-np.inf, np.inf, (n_features,), np.float32),
        "action_space": continuous if head == "action" else gym.spaces.Discrete(n_outputs),
        **({"replay_capacity": 100, "gamma": 0.9, "reward_scale": 1.0} if replay else {}),
    }
    states = rng.standard_normal((n_envs, n_features), np.float32)
    with Recorder(path, checkpoint_every=checkpoint_every, **options) as rec:
        rec.watch(**{head: network})
        for step in range(n_steps):
            env, state = step % n_envs, states[step % n_envs].copy()
            output = network(torch.from_numpy(state)).numpy()
            action = output if head == "action" else output.argmax()
            states[env] = rng.standard_normal(n_features, np.float32)
            done = (step // n_envs + 1) % episode_length == 0
            rec.add(state, action, state[0], states[env], done, False, env_id=env)
            if replay and step % 4 == 3:
                _log_update(rec, rng)
            if (step + 1) % checkpoint_every == 0:
                for weights in network.parameters():
                    weights += 0.05 * torch.from_numpy(rng.standard_normal(weights.shape))
    return Path(path)


def _log_update(rec, rng):
    drawn = rng.integers(max(0, rec.n_steps - 100), rec.n_steps, 8)
    rec.log_replay(drawn, td_errors=rng.standard_normal(8), held_out=np.arange(8) == 7)
    rec.log(loss=1 / rec.n_steps)
    if rec.n_steps % 100 == 0:
        rec.log_eval(rec.n_steps / 100 + rng.standard_normal(3))


def record_module(path, heads, observations, *, actions=None, episode_length=25, **options):
    """One step for each of ``observations``, with these heads watched. Actions default to zeros."""
    space = Space.from_batch(observations)
    n_steps = len(space.split(observations)[0])
    if actions is None:
        actions = _zero_actions(heads, space, observations, options.get("action_space"))
    with Recorder(path, **options) as rec:
        if heads:
            rec.watch(**heads)
        for step in range(n_steps):
            before, after = (space.take(observations, row % n_steps) for row in (step, step + 1))
            rec.add(before, actions[step], 1.0, after, (step + 1) % episode_length == 0, False)
    return Path(path)


def _zero_actions(heads, space, observations, action_space):
    leaves = space.split(observations)
    if action_space is not None:
        return np.zeros((len(leaves[0]), *action_space.shape), action_space.dtype)
    if "action" not in heads or {"q_values", "logits"} & set(heads):
        return np.zeros(len(leaves[0]), np.int64)
    import torch

    with torch.no_grad():
        output = heads["action"](space.join([torch.tensor(x[:2]).float() for x in leaves]))
    return np.zeros((len(leaves[0]), *output.shape[1:]), np.float32)
