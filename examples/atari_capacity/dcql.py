"""Deep convolutional Q-learning (DCQL): the network, exploration, replay memory and update."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

FRAME_SHAPE = (80, 80)
# A whole batch of first-layer activations is 95 MB. Small tiles stay in a CPU's cache.
TILE = 16


class QNetwork(nn.Module):
    """One grey frame, with values from 0 to 255, in; one Q-value per action out."""

    def __init__(self, n_actions: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            [nn.Conv2d(1, 32, 5), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 64, 2)]
        )
        self.hidden = nn.Linear(64 * 7 * 7, 40)
        self.output = nn.Linear(40, n_actions)
        self.to(memory_format=torch.channels_last)  # Max-pooling is several times faster so.

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        x = frames.unsqueeze(1) / 255
        for convolution in self.convolutions:
            x = functional.relu(functional.max_pool2d(convolution(x), 3, stride=2))
        return self.output(functional.relu(self.hidden(x.flatten(1))))


def softmax_action(q_values: np.ndarray, temperature: float, rng: np.random.Generator) -> int:
    """Draw an action with probability proportional to ``exp(Q) ** temperature``.

    This is the paper's equation 9, in which a higher temperature explores less.
    """
    return int(np.argmax(temperature * q_values + rng.gumbel(size=len(q_values))))


class Transition(NamedTuple):
    """One step of a game. ``step`` is its row in the recorded run."""

    step: int
    frame: np.ndarray
    action: int
    reward: float


class Entry(NamedTuple):
    """What the memory holds. Its target is ``reward + discount * max Q(later_frame)``."""

    step: int
    frame: np.ndarray
    action: int
    reward: float
    later_frame: np.ndarray
    discount: float


class NStepWindow:
    """Makes one entry of each transition, from the rewards of up to ``n_step`` steps."""

    def __init__(self, n_step: int, gamma: float) -> None:
        self.n_step, self.gamma = n_step, gamma
        self.waiting: deque[Transition] = deque()

    def add(
        self, transition: Transition, next_frame: np.ndarray, terminated: bool, truncated: bool
    ) -> list[Entry]:
        """The entries that this transition completes. None reaches past the end of a game."""
        self.waiting.append(transition)
        entries = []
        while self.waiting and (terminated or truncated or len(self.waiting) == self.n_step):
            reward = sum(self.gamma**k * later.reward for k, later in enumerate(self.waiting))
            discount = 0.0 if terminated else self.gamma ** len(self.waiting)
            step, frame, action, _ = self.waiting.popleft()
            entries.append(Entry(step, frame, action, reward, next_frame, discount))
        return entries


class Memory:
    """The latest ``capacity`` entries. Entries share their frames, and space is taken as needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: list[Entry] = []
        self.n_added = 0

    def add(self, entry: Entry) -> None:
        if len(self.entries) < self.capacity:
            self.entries.append(entry)
        else:
            self.entries[self.n_added % self.capacity] = entry
        self.n_added += 1

    def draw(self, size: int, rng: np.random.Generator) -> list[Entry]:
        """``size`` different entries, in random order."""
        return [self.entries[i] for i in rng.choice(len(self.entries), size, replace=False)]


def td_errors(network: nn.Module, entries: list[Entry]) -> torch.Tensor:
    """Each entry's target less its Q-value. There is no target network."""
    _, frames, actions, rewards, later_frames, discounts = zip(*entries, strict=True)
    with torch.no_grad():
        later = network(torch.from_numpy(np.stack(later_frames)).float()).amax(dim=1)
    targets = torch.tensor(rewards) + torch.tensor(discounts) * later
    q_values = network(torch.from_numpy(np.stack(frames)).float())
    return targets - q_values[torch.arange(len(entries)), torch.tensor(actions)]


def update(
    network: nn.Module, optimizer: torch.optim.Optimizer, entries: list[Entry], n_train: int
) -> np.ndarray:
    """Take one step on the mean squared TD error of the first ``n_train`` entries.

    Returns the TD errors of all the entries, as they were before the step.
    """
    optimizer.zero_grad()
    errors = []
    for start in range(0, n_train, TILE):
        tile = td_errors(network, entries[start : min(start + TILE, n_train)])
        (tile.square().sum() / n_train).backward()
        errors.append(tile.detach())
    with torch.no_grad():
        for start in range(n_train, len(entries), TILE):
            errors.append(td_errors(network, entries[start : start + TILE]))
    optimizer.step()
    return torch.cat(errors).numpy()
