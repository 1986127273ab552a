"""Record Stable-Baselines3's PPO on Pendulum, under VecNormalize.

python -m examples.sb3_ppo_normalized runs/pendulum.zarr
"""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from postgame.recorder.sb3 import RecordCallback


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="where to record the run")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    env = VecNormalize(make_vec_env("Pendulum-v1", n_envs=4, seed=options.seed), gamma=0.9)
    model = PPO("MlpPolicy", env, n_steps=256, gamma=0.9, learning_rate=1e-3, seed=options.seed)
    # The run holds raw observations, and each checkpoint the normaliser's statistics of its moment.
    record = RecordCallback(
        options.path,
        feature_names=["cos angle", "sin angle", "angular velocity"],
        action_names=["torque"],
        checkpoint_every=max(options.steps // 10, 1),
    )
    model.learn(options.steps, callback=record)
    print(f"Next: postgame analyze {record.recorder.path}")


if __name__ == "__main__":
    main()
