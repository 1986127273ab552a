"""How often a sweep is wrong, on simulated runs whose truth is known.

python -m benchmarks.sweep_errors [--sweeps N]

Each run has 200 episodes. Seeds differ by 1 standard deviation, and a run's episodes by 2.
"""

import argparse

import numpy as np

from postgame.analysis._sweep.compare import omnibus_test
from postgame.analysis._sweep.design import arrange
from postgame.analysis._sweep.log import Log
from postgame.analysis._sweep.options import Procedure
from postgame.analysis._sweep.scores import score_runs, tabulate
from postgame.analysis._sweep.verdict import decide

SEED_EFFECTS = {
    "normal": lambda rng: rng.normal(),
    "skewed": lambda rng: 1 - rng.exponential(),
    "bimodal": lambda rng: (0.3 - (rng.random() < 0.3)) / 0.21**0.5,
}


def simulate(rng, means, *, n_seeds=5, n_games=1, seeds="normal", **options):
    """One sweep over levels 0, 1, ... with these true means: its p-value and its smallest level."""
    logs = [
        Log(
            name=f"{game} {level} {seed}",
            level=str(level),
            number=level,
            block=str(game),
            origin="",
            metric="score",
            values=10.0**game * (mean + SEED_EFFECTS[seeds](rng) + 2 * rng.normal(size=200)),
        )
        for game in range(n_games)
        for level, mean in enumerate(means)
        for seed in range(n_seeds)
    ]
    procedure = Procedure(**options)
    design = arrange(logs, "level", None, False, [])
    scores = score_runs(design, procedure, [])
    cells = tabulate(design, scores.values, [])
    if procedure.margin is None:
        return omnibus_test(design, scores, cells, procedure)[0].p
    return decide(design, cells, procedure).smallest_adequate


def false_differences(n_sweeps, **options):
    """The share of sweeps over 4 equal levels in which the test finds a difference."""
    rng = np.random.default_rng(1)
    return np.mean([simulate(rng, [0, 0, 0, 0], **options) < 0.05 for _ in range(n_sweeps)])


def false_passes(n_sweeps, **options):
    """The share of sweeps that pass one of three levels, each of which loses just the margin."""
    rng = np.random.default_rng(2)
    if options.get("n_games", 1) > 1:
        # The margin is then a share of a range that is itself random, so only 0 is known exactly.
        means, margin = [0, 0, 0, 0], 0
    else:
        means, margin = [-2, -2, -2, 0], 2
    answers = [simulate(rng, means, margin=margin, **options) for _ in range(n_sweeps)]
    return np.mean([answer in ("0", "1", "2") for answer in answers])


def thresholds_found(n_sweeps, **options):
    """The share of sweeps that stop exactly where the score drops by twice the margin."""
    rng = np.random.default_rng(3)
    margin = 0.4 if options.get("n_games", 1) > 1 else 3
    means = [-6, -6, 0, 0, 0]
    return np.mean([simulate(rng, means, margin=margin, **options) == "2" for _ in range(n_sweeps)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweeps", type=int, default=2_000)
    n = parser.parse_args().sweeps
    print("| Design | False difference | False pass | Threshold found |\n|---|--:|--:|--:|")
    for name, options in {
        "5 seeds": {},
        "3 seeds": {"n_seeds": 3},
        "5 seeds, skewed": {"seeds": "skewed"},
        "5 seeds, 30% of runs fail": {"seeds": "bimodal"},
        "10 games, 1 seed": {"n_games": 10, "n_seeds": 1},
    }.items():
        rates = (rate(n, **options) for rate in (false_differences, false_passes, thresholds_found))
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
    print(f"| 5 seeds, `--unit episode` | {false_differences(n, unit='episode'):.1%} | | |")


if __name__ == "__main__":
    main()
