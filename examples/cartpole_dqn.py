"""A plain PyTorch DQN on CartPole. The three lines marked "postgame" record it.

python examples/cartpole_dqn.py runs/cartpole.zarr
postgame analyze runs/cartpole.zarr
"""

import argparse
import copy
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import postgame

FEATURES = ["cart position", "cart velocity", "pole angle", "pole angular velocity"]


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 120), nn.Linear(120, 84), nn.Linear(84, 2)

    def forward(self, x):
        return self.last(F.relu(self.second(F.relu(self.first(x)))))


def learn(network, target, optimizer, batch):
    columns = (torch.as_tensor(np.array(column)) for column in zip(*batch, strict=True))
    observations, actions, rewards, next_observations, terminated = columns
    with torch.no_grad():
        best = network(next_observations).argmax(1, keepdim=True)
        future = target(next_observations).gather(1, best)[:, 0]
        goal = rewards.float() + 0.99 * future * ~terminated
    loss = F.mse_loss(network(observations).gather(1, actions[:, None])[:, 0], goal)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(path, n_steps, seed):
    random.seed(seed)
    torch.manual_seed(seed)
    env, network = gym.make("CartPole-v1"), QNetwork()
    target, buffer = copy.deepcopy(network), deque(maxlen=20_000)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)

    rec = postgame.Recorder(path, config={"seed": seed}, feature_names=FEATURES)  # postgame
    env = rec.wrap(env)  # postgame
    rec.watch(q_values=network)  # postgame

    observation, _ = env.reset(seed=seed)
    for step in range(n_steps):
        if random.random() < max(0.05, 1 - step / (0.3 * n_steps)):
            action = random.randrange(2)
        else:
            with torch.no_grad():
                action = int(network(torch.as_tensor(observation)).argmax())
        next_observation, reward, terminated, truncated, _ = env.step(action)
        buffer.append((observation, action, reward, next_observation, terminated))
        observation = env.reset()[0] if terminated or truncated else next_observation
        if step >= 500 and step % 4 == 0:
            learn(network, target, optimizer, random.choices(buffer, k=128))
        if step % 250 == 0:
            target.load_state_dict(network.state_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="runs/cartpole.zarr")
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train(arguments.path, arguments.steps, arguments.seed)
