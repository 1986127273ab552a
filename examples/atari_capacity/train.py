"""Train DCQL on one Atari game at one replay capacity, and record it.

python -m examples.atari_capacity.train runs/mspacman.zarr --game MsPacman --capacity 1000
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch

import postgame
from examples.atari_capacity import dcql

GAMES = (
    "AirRaid", "Asterix", "Asteroids", "Bowling", "Breakout", "DemonAttack", "Freeway", "Gravitar",
    "Jamesbond", "MontezumaRevenge", "MsPacman", "Pong", "PrivateEye", "Qbert", "Seaquest",
    "SpaceInvaders", "Venture", "WizardOfWor", "YarsRevenge", "Zaxxon",
)  # fmt: skip
CAPACITIES = (1_000_000, 500_000, 100_000, 50_000, 10_000, 5_000, 1_000, 500)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The paper's settings, but for ``updates_per_round``, which there grows with the capacity."""

    game: str = "MsPacman"
    capacity: int = 1_000
    seed: int = 0
    rounds: int = 200
    entries_per_round: int = 200
    updates_per_round: int = 6
    batch_size: int = 128
    held_out: int = 26
    n_step: int = 10
    gamma: float = 0.99
    learning_rate: float = 1e-3
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.game not in GAMES:
            raise ValueError(f"Unknown game {self.game!r}. Choose from: {', '.join(GAMES)}.")
        for name in ("rounds", "batch_size", "n_step", "updates_per_round", "seed", "held_out"):
            least = 0 if name in ("updates_per_round", "seed", "held_out") else 1
            if getattr(self, name) < least:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be at least {least}.")
        for name in ("capacity", "entries_per_round"):
            if getattr(self, name) < self.draw_size:
                raise ValueError(
                    f"{name} is {getattr(self, name)}, but each update draws {self.draw_size} "
                    "different entries. Raise it, or lower batch_size and held_out."
                )

    @property
    def draw_size(self) -> int:
        return self.batch_size + self.held_out


def make_env(game: str) -> gym.Env:
    """Whole games with their own rewards, seen as single 80×80 grey frames."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.make(f"ALE/{game}-v5", obs_type="grayscale")
    env = gym.wrappers.RecordEpisodeStatistics(env)
    return gym.wrappers.ResizeObservation(env, dcql.FRAME_SHAPE)


def play(
    env: gym.Env,
    network: dcql.QNetwork,
    rec: postgame.Recorder,
    settings: Settings,
    rng: np.random.Generator,
) -> Iterator[dcql.Entry]:
    """Play game after game, for as long as the caller asks for entries."""
    window = dcql.NStepWindow(settings.n_step, settings.gamma)
    frame, _ = env.reset(seed=settings.seed)
    while True:
        with torch.no_grad():
            q_values = network(torch.from_numpy(frame).float()[None])[0].numpy()
        action = dcql.softmax_action(q_values, settings.temperature, rng)
        next_frame, reward, terminated, truncated, _ = env.step(action)
        transition = dcql.Transition(int(rec.last_steps[0]), frame, action, float(reward))
        yield from window.add(transition, next_frame, terminated, truncated)
        frame = env.reset()[0] if terminated or truncated else next_frame


def train(path: str | Path, settings: Settings, *, checkpoint_every: int = 2_000) -> None:
    """Train one agent and record it as a new run at ``path``."""
    torch.manual_seed(settings.seed)
    rng = np.random.default_rng(settings.seed)
    held_out = np.arange(settings.draw_size) >= settings.batch_size
    memory = dcql.Memory(settings.capacity)
    with (
        make_env(settings.game) as env,
        postgame.Recorder(
            path,
            config=asdict(settings),
            action_names=env.unwrapped.get_action_meanings(),
            checkpoint_every=checkpoint_every,
            gamma=settings.gamma,
            n_step=settings.n_step,
            reward_scale=1.0,
            replay_capacity=settings.capacity,
        ) as rec,
    ):
        network = dcql.QNetwork(int(env.action_space.n))
        optimizer = torch.optim.Adam(network.parameters(), lr=settings.learning_rate)
        entries = play(rec.wrap(env), network, rec, settings, rng)
        rec.watch(q_values=network)
        for _ in range(settings.rounds):
            for _ in range(settings.entries_per_round):
                memory.add(next(entries))
            for _ in range(settings.updates_per_round):
                drawn = memory.draw(settings.draw_size, rng)
                errors = dcql.update(network, optimizer, drawn, settings.batch_size)
                rec.log_replay([entry.step for entry in drawn], td_errors=errors, held_out=held_out)
                rec.log(loss=np.mean(errors[~held_out] ** 2))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("path", help="where to record the run")
    for field in fields(Settings):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default, help=" ")
    parser.add_argument("--checkpoint-every", type=int, default=2_000, help="steps")
    options = vars(parser.parse_args(arguments))
    path, checkpoint_every = options.pop("path"), options.pop("checkpoint_every")
    try:
        settings = Settings(**options)
    except ValueError as error:
        parser.error(str(error))
    try:
        train(path, settings, checkpoint_every=checkpoint_every)
    except postgame.PostgameError as error:
        sys.exit(f"Error: {error}")
    print(f"Recorded {path}. Next: postgame analyze {path} -m deep-shap -m replay")


if __name__ == "__main__":
    main()
