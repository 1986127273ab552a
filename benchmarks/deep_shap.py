"""Deep SHAP beside shap's DeepExplainer: ``python -m benchmarks.deep_shap``.

Both explain all 9 actions of a Nature CNN on 8 MsPacman states, against 100 others.
"""

import copy
import sys

import ale_py
import gymnasium as gym
import numpy as np
import torch

from benchmarks.measure import machine, peak_megabytes, race, verdict
from benchmarks.runs import nature_cnn
from postgame import analysis
from postgame.policy.policy import as_policy


def stacks(n_states):
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("MsPacmanNoFrameskip-v4"))
    env = gym.wrappers.FrameStackObservation(env, 4)
    env.reset(seed=0)
    env.action_space.seed(0)
    played = [env.step(env.action_space.sample())[0] for _ in range(70 + 3 * n_states)]
    return np.random.default_rng(0).permutation(played[70::3]).astype(np.float32) / 255


def explain_many(n_states, n_background):
    frames = stacks(8)
    arrays = (np.resize(frames, (n, *frames.shape[1:])) for n in (n_states, n_background))
    analysis.deep_shap(nature_cnn(), *arrays, outputs=[0])


def main():
    import shap

    print(machine())
    network, (states, background) = nature_cnn(), np.split(stacks(108), [8])
    policy = as_policy(network, states)

    def peer():
        explainer = shap.DeepExplainer(copy.deepcopy(network), torch.from_numpy(background))
        return explainer.shap_values(torch.from_numpy(states), check_additivity=False)

    contenders = {
        "ours": lambda: analysis.deep_shap(policy, states, background).values,
        "peer": peer,
    }
    seconds, values = race(contenders)
    ratio = seconds["peer"] / seconds["ours"]
    gap = np.abs(values["ours"] - values["peer"]).max() / np.abs(values["peer"]).max()
    small, large = peak_megabytes(explain_many, 100, 100), peak_megabytes(explain_many, 250, 400)
    # The states, the background and the answer grow whatever the method does.
    data = (2 * 150 + 300) * states[0].nbytes / 2**20
    memory = f"{small:.0f} MB, and {large:.0f} MB for ten times the pairs ({data:.0f} MB more data)"
    figure = f"{seconds['ours']:.2f} s, shap {seconds['peer']:.2f} s: {ratio:.1f}×"
    return all(
        [
            verdict("Deep SHAP", figure, "5×", ratio >= 5),
            verdict("Largest difference", f"{gap:.1e} of the largest value", 1e-3, gap < 1e-3),
            verdict("Peak memory", memory, "bounded", large - data < 1.25 * small),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
