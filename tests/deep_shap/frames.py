"""A run of noisy frames whose network reads one patch, and later another."""

import numpy as np
import torch

from postgame import Recorder

SHAPE = (20, 24)
ACTIONS = ["UP", "<b>DOWN</b>", "速度"]
CORNERS = {60: (2, 3), 120: (12, 15)}


def record_frames(path, *, uniform=False):
    rng, layer = np.random.default_rng(0), torch.nn.Linear(480, 3, bias=False).requires_grad_(False)
    frames = rng.integers(0, 256, (121, *SHAPE), np.uint8)
    with Recorder(path, action_names=ACTIONS, checkpoint_every=60, replay_capacity=50) as recorder:
        recorder.watch(q_values=lambda x: layer(x.flatten(1) / 255 - 0.5))
        for step in range(120):
            row, column = CORNERS[60 if step <= 60 else 120]
            weights = layer.weight.fill_(uniform).view(3, *SHAPE)
            if not uniform:
                weights[:2, row : row + 4, column : column + 4] = torch.tensor([1, -1])[
                    :, None, None
                ]
                weights[2, row : row + 4, column : column + 4] = 0.1
            action = int(layer(torch.tensor(frames[step].ravel() / 255 - 0.5).float()).argmax())
            recorder.add(frames[step], action, step % 7, frames[step + 1], step % 20 == 19, False)
            recorder.log_replay(
                rng.integers(max(0, step - 49), step + 1, 5), held_out=np.arange(5) == 4
            )
    return path
