"""Record Stable-Baselines3's DQN on an Atari game, with its replay draws and true scores.

python -m examples.sb3_dqn_atari "runs/{env}_{buffer_size}_{seed}.zarr" --game Breakout
"""

import argparse

import ale_py
import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from postgame.recorder.sb3 import RecordCallback


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="where to record the run; may name hyperparameters in braces")
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--buffer-size", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    gym.register_envs(ale_py)
    # make_atari_env skips frames itself, so it needs the ids that do not.
    env = make_atari_env(f"{options.game}NoFrameskip-v4", seed=options.seed)
    model = DQN(
        "CnnPolicy",
        VecFrameStack(env, 4),
        buffer_size=options.buffer_size,
        learning_starts=options.steps // 10,
        target_update_interval=1_000,
        exploration_final_eps=0.01,
        seed=options.seed,
    )
    record = RecordCallback(options.path, checkpoint_every=max(options.steps // 10, 1))
    model.learn(options.steps, callback=record)
    print(f"Next: postgame analyze {record.recorder.path}")


if __name__ == "__main__":
    main()
