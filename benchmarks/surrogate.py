"""A linear model tree beside scikit-learn's CART, and iPDP: ``python -m benchmarks.surrogate``."""

import sys
import tempfile
from pathlib import Path

from sklearn.tree import DecisionTreeRegressor

from benchmarks.measure import machine, race, verdict
from benchmarks.runs import thesis_run
from postgame import analysis, open_run


def main(folder):
    print(machine())
    run = open_run(thesis_run(folder / "run.zarr"))
    policy, states = run.policy(), run.states()
    cart = DecisionTreeRegressor(max_leaf_nodes=16)
    contenders = {
        "linear": lambda: analysis.surrogate(policy, states, max_leaves=16),
        "cart": lambda: cart.fit(states, policy(states)).score(states, policy(states)),
        "ipdp": lambda: analysis.ipdp(run),
    }
    seconds, answers = race(contenders, repeats=1)
    tree = answers["linear"]
    fit = (
        f"{seconds['linear']:.1f} s, {tree.table['n_leaves'].max()} leaves, R² {tree.fidelity:.2f}"
        f" (CART: {seconds['cart']:.1f} s, R² {answers['cart']:.2f})"
    )
    stream = f"{seconds['ipdp']:.1f} s, evaluating {answers['ipdp'].n_evaluated:,} steps"
    return all(
        [
            verdict("Tree on 100,000 states", fit, "10 s", seconds["linear"] < 10),
            verdict("iPDP over 4 million steps", stream, "30 s", seconds["ipdp"] < 30),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
