"""A CleanRL-style DQN on a vector environment, recorded with its replay draws and evaluations.

python examples/vector_loop.py runs/vector.zarr
postgame analyze runs/vector.zarr
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import postgame


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="runs/vector.zarr")
    parser.add_argument("--env-id", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--num-envs", type=int, default=4)
    parser.add_argument("--buffer-size", type=int, default=10_000)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


class ReplayBuffer:
    """Keeps each transition's recorded step beside it, so that draws can be logged."""

    def __init__(self, size):
        self.size, self.n_added, self.columns = size, 0, None

    def add(self, *columns):
        if self.columns is None:
            self.columns = [np.zeros((self.size, *c.shape[1:]), c.dtype) for c in columns]
        slots = (self.n_added + np.arange(len(columns[0]))) % self.size
        for stored, column in zip(self.columns, columns, strict=True):
            stored[slots] = column
        self.n_added += len(slots)

    def sample(self, rng, n):
        slots = rng.integers(min(self.n_added, self.size), size=n)
        return [torch.from_numpy(column[slots]) for column in self.columns]


def act(network, observations):
    with torch.no_grad():
        return network(torch.as_tensor(observations)).argmax(-1).numpy()


def evaluate(network, env_id, seed):
    env = gym.make(env_id)
    (observation, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(int(act(network, observation)))
        total, done = total + reward, terminated or truncated
    return total


def learn(rec, network, target, optimizer, batch, gamma):
    steps, observations, actions, rewards, next_observations, terminated = batch
    with torch.no_grad():
        goal = rewards.float() + gamma * target(next_observations).amax(1) * ~terminated
    estimate = network(observations).gather(1, actions[:, None])[:, 0]
    loss = F.mse_loss(estimate, goal)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    rec.log_replay(steps, td_errors=goal - estimate)
    rec.log(loss=loss)


def train(rec, args):
    rng = np.random.default_rng(args.seed)
    torch.manual_seed(args.seed)
    makers = [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))] * args.num_envs
    envs = rec.wrap(gym.vector.SyncVectorEnv(makers))
    n_features, n_actions = envs.single_observation_space.shape[0], int(envs.single_action_space.n)
    hidden = nn.Linear(n_features, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()
    network = nn.Sequential(*hidden, nn.Linear(84, n_actions))
    target, buffer = copy.deepcopy(network), ReplayBuffer(args.buffer_size)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    rec.watch(q_values=network)

    observations, _ = envs.reset(seed=args.seed)
    n_iterations = args.steps // args.num_envs
    for iteration in range(1, n_iterations + 1):
        explore = rng.random(args.num_envs) < max(0.05, 1 - iteration / (0.3 * n_iterations))
        random_actions = rng.integers(n_actions, size=args.num_envs)
        actions = np.where(explore, random_actions, act(network, observations))
        next_observations, rewards, terminated, _, _ = envs.step(actions)

        # The call after an episode's end only resets that environment, and has the step -1.
        steps = rec.last_steps
        columns = steps, observations, actions, rewards, next_observations, terminated
        buffer.add(*(column[steps >= 0] for column in columns))
        observations = next_observations

        if buffer.n_added >= 500:
            learn(rec, network, target, optimizer, buffer.sample(rng, 128), args.gamma)
        if iteration % 64 == 0:
            target.load_state_dict(network.state_dict())
        if iteration % max(1, n_iterations // 8) == 0:
            rec.log_eval([evaluate(network, args.env_id, seed) for seed in range(3)])
    envs.close()


if __name__ == "__main__":
    args = parse_args()
    config = {name: value for name, value in vars(args).items() if name != "path"}
    options = {"gamma": args.gamma, "reward_scale": 1.0, "replay_capacity": args.buffer_size}
    with postgame.Recorder(args.path, config=config, **options) as recorder:
        train(recorder, args)
