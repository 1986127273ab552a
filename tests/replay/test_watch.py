"""The logged draws are the transitions that the buffer really returned."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

import postgame
from postgame import PostgameWarning
from postgame.errors import InputError
from tests.builders import CounterEnv
from tests.sb3.envs import record, small, vector


class WithoutNormaliser(ReplayBuffer):
    """The signatures of CleanRL's copy, which has no ``env`` argument."""

    def sample(self, batch_size):
        return self._get_samples(np.random.randint(0, self.size(), batch_size))  # noqa: NPY002

    def _get_samples(self, batch_inds):
        return super()._get_samples(batch_inds)


def counter(label, as_dict):
    env = CounterEnv(3 + 2 * label, label=label)
    space = gym.spaces.Dict(x=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, space) if as_dict else env


def loop(path, make_buffer, *, n_envs=3, as_dict=False, mode="SameStep", watch=True, **options):
    """A CleanRL-style loop. Returns the run and the observations of every batch."""
    makers = [partial(counter, label, as_dict) for label in range(n_envs)]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = make_buffer(31, *spaces, device="cpu", n_envs=n_envs)
    np.random.seed(0)  # noqa: NPY002
    envs.action_space.seed(0)
    batches = []
    with postgame.Recorder(path, **options) as rec:
        envs = rec.wrap(envs)
        if watch:
            rec.watch_replay(buffer)
        observations, _ = envs.reset(seed=0)
        for t in range(50):
            actions = envs.action_space.sample()
            following, rewards, ended, _, _ = envs.step(actions)
            buffer.add(observations, following, actions, rewards, ended, [{}] * n_envs)
            observations = following
            if t >= 5:
                drawn = buffer.sample(7).observations
                batches.append((drawn["x"] if as_dict else drawn).numpy())
    return postgame.open_run(path), np.concatenate(batches)


LEAN = partial(ReplayBuffer, optimize_memory_usage=True, handle_timeout_termination=False)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    "buffer", [ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, LEAN, WithoutNormaliser]
)
def test_draws_name_the_transitions_in_each_batch(buffer, n_envs, tmp_path):
    options = {"n_envs": n_envs, "as_dict": buffer is DictReplayBuffer}
    run, batches = loop(tmp_path / "a.zarr", buffer, **options)
    recorded = run.observations[run.replay["sampled"].to_numpy()]
    np.testing.assert_array_equal(recorded["x"] if options["as_dict"] else recorded, batches)
    assert (run.n_updates, run.replay_capacity) == (45, 31 // n_envs * n_envs)
    assert run.n_step == (3 if buffer is NStepReplayBuffer else None)
    assert run.scalars.is_empty()
    _, unwatched = loop(tmp_path / "b.zarr", buffer, watch=False, **options)
    np.testing.assert_array_equal(batches, unwatched)


def test_slots_that_hold_a_reset_are_no_step(tmp_path):
    run, batches = loop(tmp_path / "a.zarr", ReplayBuffer, mode="NextStep")
    sampled = run.replay["sampled"].to_numpy()
    is_last_observation = batches[:, 2] == 3 + 2 * batches[:, 0]
    assert is_last_observation.any()
    np.testing.assert_array_equal(sampled == -1, is_last_observation)
    np.testing.assert_array_equal(run.observations[sampled[sampled >= 0]], batches[sampled >= 0])


def test_thinning_keeps_whole_updates(tmp_path):
    run, batches = loop(tmp_path / "a.zarr", ReplayBuffer, replay_every=10)
    kept = batches.reshape(45, 7, 3)[run.replay["update"].unique().sort()].reshape(-1, 3)
    assert (run.n_updates, len(kept)) == (45, 5 * 7)
    np.testing.assert_array_equal(run.observations[run.replay["sampled"].to_numpy()], kept)


class Reversed(ReplayBuffer):
    def _get_samples(self, batch_inds, env=None):
        return super()._get_samples(batch_inds[::-1], env)


class Direct(ReplayBuffer):
    def sample(self, batch_size):
        return ReplayBuffer._get_samples(self, np.zeros(batch_size, int))


@pytest.mark.parametrize("buffer", [Reversed, Direct])
def test_a_buffer_that_draws_in_its_own_way_is_not_guessed_at(buffer, tmp_path):
    with pytest.warns(PostgameWarning, match="not recorded.*log_replay") as caught:
        run, _ = loop(tmp_path / "a.zarr", buffer)
    assert len(caught) == 1
    assert run.replay.is_empty()


def test_hindsight_replay_through_the_callback(tmp_path):
    batches = []

    class Listening(HerReplayBuffer):
        def sample(self, batch_size, env=None):
            batches.append(super().sample(batch_size, env))
            return batches[-1]

    env = vector(*(BitFlippingEnv(9, max_steps=3) for _ in range(2)))
    model = small(DQN, env, "MultiInputPolicy", replay_buffer_class=Listening)
    run = record(model, tmp_path / "a.zarr", 48)
    expected = np.concatenate([batch.observations["observation"] for batch in batches])
    drawn = run.observations[run.replay["sampled"].to_numpy()]
    np.testing.assert_array_equal(drawn["observation"], expected)
    assert run.n_updates == model._n_updates


def test_entries_from_elsewhere_are_no_step_and_copies_are_not_watched(tmp_path):
    env = CounterEnv(5)
    buffer = ReplayBuffer(8, env.observation_space, env.action_space, device="cpu")
    row = (np.zeros(3), np.zeros(3), np.array(0), np.array(0), np.array(0), [{}])
    with postgame.Recorder(tmp_path / "a.zarr") as rec:
        env = rec.wrap(env)
        rec.watch_replay(buffer)
        env.reset()
        buffer.add(*row)
        env.step(0)
        buffer.add(np.ones(3), *row[1:])
        buffer.add(*row)
        real = buffer.sample(30).observations[:, 0].numpy() == 1
        copy.deepcopy(buffer).sample(5)
        with pytest.raises(InputError, match="watched already"):
            rec.watch_replay(buffer)
        with pytest.raises(InputError, match=r"list has no 'add'.*log_replay"):
            rec.watch_replay([])
    buffer.sample(5)
    sampled = postgame.open_run(tmp_path / "a.zarr").replay["sampled"]
    np.testing.assert_array_equal(sampled, np.where(real, 0, -1))
