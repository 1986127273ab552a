import itertools
import random

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from postgame import Recorder, analysis, open_run
from postgame.recorder.checkpointer import next_checkpoint
from postgame.run.agreement import agreement
from postgame.run.verify import verify
from tests.commands import ROOT, python, succeeds


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_own_vector_environment(mode, tmp_path):
    envs = ale_py.AtariVectorEnv("breakout", 2, max_num_frames_per_episode=120, autoreset_mode=mode)
    with Recorder(tmp_path / "run") as recorder:
        envs = recorder.wrap(envs)
        observations, _ = envs.reset(seed=0)
        seen = {}
        for _ in range(70):
            following, *_ = envs.step(np.array([1, 2]))
            seen |= {
                step: observations[env] for env, step in enumerate(recorder.last_steps) if step >= 0
            }
            observations = following
        envs.close()
    run = open_run(tmp_path / "run")
    np.testing.assert_array_equal(run.observations[:], [seen[step] for step in range(len(run))])
    # A stack moves on by one frame at each step, so this fails for a row that links two episodes.
    np.testing.assert_array_equal(run.next_observations[:][:, :-1], run.observations[:][:, 1:])
    assert run.episodes["complete"].sum() >= 4
    assert run.units.rewards == ("possibly clipped",)  # ALE does not say whether it clips.


def train(recorder):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    optimizer, env, states = torch.optim.Adam(network.parameters()), gym.make("CartPole-v1"), []
    if recorder:
        env = recorder.wrap(env)
        recorder.watch(logits=network)
    states = [env.reset(seed=0)[0]] * 2
    for _ in range(120):
        logits = network(torch.tensor(np.array(states[-8:])))
        action = torch.distributions.Categorical(logits=logits[-1]).sample()
        optimizer.zero_grad()
        logits.square().mean().backward()
        optimizer.step()
        state, _, done, _, _ = env.step(int(action))
        states.append(env.reset()[0] if done else state)
    draws = random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002
    return network, draws


def test_capturing_and_probing_leave_training_bit_identical(tmp_path):
    plain, plain_draws = train(None)
    with Recorder(tmp_path / "run", checkpoint_every=50) as recorder:
        recorded, draws = train(recorder)
    assert draws == plain_draws
    assert recorded.training
    torch.testing.assert_close(recorded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    run = open_run(tmp_path / "run")
    assert run.checkpoint_steps == [0, 50, 100, 120]
    assert (run.window(100), run.window(0), run.policy(99).step) == (range(50, 100), range(50), 50)
    expected = recorded.eval()(torch.from_numpy(run.states())).detach()
    np.testing.assert_allclose(run.policy()(run.states()), expected, atol=1e-5)


@pytest.mark.parametrize("watches_the_actor", [True, False])
def test_watching_the_wrong_network_is_noticed(watches_the_actor, tmp_path):
    actor, other = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    actor.weight.data, other.weight.data = torch.eye(3), torch.eye(3).roll(1, 0)
    states = np.random.default_rng(0).normal(size=(601, 3)).astype(np.float32)
    with Recorder(tmp_path / "run", checkpoint_every=300) as recorder:
        recorder.watch(q_values=actor if watches_the_actor else other)
        for state, following in itertools.pairwise(states):
            recorder.add(state, state.argmax(), 0, following, False, False)
    found = agreement(open_run(tmp_path / "run"), 300)
    assert (found.value, found.warning is None) == (watches_the_actor, watches_the_actor)


def test_checkpoints_thin_out_in_a_long_run():
    steps = [0]
    while steps[-1] < 10**8:
        steps.append(next_checkpoint(steps[-1], None))
    assert steps[:3] == [0, 5_000, 10_000]
    assert len(steps) < 80


def test_the_cartpole_example_is_analysed_where_its_class_does_not_exist(tmp_path):
    example = ROOT / "examples/cartpole_dqn.py"
    assert example.read_text().count("# postgame") == 3
    python(example, tmp_path / "run.zarr", "--steps", 1500)
    said = succeeds("analyze", tmp_path / "run.zarr", "-m", "shap", "--out", tmp_path / "out")
    assert "At step 1,500 the policy relies most on" in said
    assert analysis.load_results(tmp_path / "out")["importance"]["feature"].n_unique() == 4


def test_the_vector_loop_example(tmp_path):
    python(ROOT / "examples/vector_loop.py", tmp_path / "run.zarr", "--steps", 2000)
    run = open_run(tmp_path / "run.zarr")
    assert verify(run).problems == []
    assert run.finished
    assert run.episodes["env"].n_unique() > 1
