"""A small real analysis, of a policy that switches features and whose names invite trouble."""

import warnings

import gymnasium as gym
import numpy as np
import polars as pl
import torch

from postgame import PostgameWarning, Recorder, analysis

FEATURES = ["</script>", "a.b[0]", "速度", 'it\'s "q" \\ <img src=x>', "__proto__"]
ACTIONS = ["<b>left</b>", "=SUM(1)", "constructor"]
RUNS = ["seed 0", "<i>种子 & 1"]
STEPS = [0, 300, 600, 900]
SWITCH = 600
EPISODE_LENGTH = 15


class Planted(gym.Env):
    """Pays for following the sign of the second feature. The last feature copies the fourth."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def observe(self):
        self.state = self.np_random.standard_normal(5, np.float32)
        self.state[4] = self.state[3]
        return self.state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = float(action == (0 if self.state[1] > 0 else 1))
        return self.observe(), reward, self.t == EPISODE_LENGTH, False, {}


gym.register("Planted-v0", Planted)


def record(path, seed):
    network = torch.nn.Linear(5, 3, bias=False).requires_grad_(False)

    def rely_on(feature):
        network.weight.zero_()
        network.weight[:, feature] = torch.tensor([2.0, -2.0, 0.0])
        network.weight[2, 3] = 0.5

    rely_on(0)
    options = {"feature_names": FEATURES, "action_names": ACTIONS, "gamma": 0.9, "reward_scale": 1}
    config = {"seed": seed, "note": "</script><!-- {{ 1 + 1 }}"}
    with Recorder(path, config=config, checkpoint_every=300, **options) as recorder:
        env = recorder.wrap(gym.make("Planted-v0"))
        recorder.watch(q_values=network)
        state, _ = env.reset(seed=seed)
        for step in range(1, STEPS[-1] + 1):
            action = int(network(torch.from_numpy(state)).argmax())
            if step == SWITCH:
                rely_on(1)
            state, _, done, _, _ = env.step(action)
            state = env.reset()[0] if done else state
    return path


def spread(policy, states, step):
    """A user's own method, which fails at one checkpoint and warns at another."""
    if step == STEPS[1]:
        raise RuntimeError("planted <u>failure</u>")
    if step == STEPS[-1]:
        warnings.warn("planted <s>warning</s>", PostgameWarning, stacklevel=1)
    return pl.DataFrame({"a.b[0]": ACTIONS, "^速度$": policy(states).std(axis=0)})


def analyse(folder):
    runs = [record(folder / f"{name}.zarr", seed) for seed, name in enumerate(RUNS)]
    methods = [
        "pdp",
        "ale",
        "shap",
        "fixed-states",
        "change",
        "moments",
        "pdp-pair",
        "blinding",
        "surrogate",
    ]
    settings = {
        "shap": {"n_states": 40},
        "fixed-states": {"n_states": 100},
        "change": {"n_states": 200},
        "blinding": {"n_episodes": 5},
        "surrogate": {"max_leaves": 2, "depths": [2], "n_rounds": 0, "n_episodes": 5},
    }
    out = folder / "results"
    analysis.analyze(runs, out=out, methods=[*methods, spread], settings=settings, env="Planted-v0")
    return out
