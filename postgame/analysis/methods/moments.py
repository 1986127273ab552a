"""``-m moments``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from postgame.analysis._arguments import check_count
from postgame.analysis._features import has_tabular_states
from postgame.analysis._method import method
from postgame.analysis._recorded import recorded_features, sample_rows
from postgame.analysis._tidy import tidy

if TYPE_CHECKING:
    from postgame import Policy, Run


@method(version=1, scope="final", suits=has_tabular_states)
def moments(
    policy: Policy,
    run: Run,
    step: int,
    *,
    n_each: int = 2,
    n_steps: int = 80,
    n_background: int = 24,
    seed: int = 0,
) -> dict[str, pl.DataFrame]:
    """Key moments, and their episodes step by step with outputs and SHAP values."""
    from postgame.analysis._engine import Engine
    from postgame.analysis._moments import key_moments, moments_table, stretches
    from postgame.analysis._shap import shapley

    check_count("n_each", n_each, 0, 100)
    check_count("n_steps", n_steps, 1, 10_000)
    window = run.window(step)
    background = recorded_features(policy, run, sample_rows(window, n_background, seed))
    found = key_moments(policy, run, step, n_each, seed)
    typical = int(sample_rows(window, 1, seed)[0])
    shown = stretches(run, [typical, *(moment.state for moment in found)], n_steps, window.stop)
    rows = shown["state"].to_numpy()
    states = recorded_features(policy, run, rows)
    result = shapley(Engine(policy), states, background, None, seed=seed)
    rewards = run.rewards[rows].astype(np.float64)[:, None]
    view = tidy(
        {"state": rows, "output": result.output_names}, reward=rewards, value=result.outputs
    )
    return {
        "moments": moments_table(found, shown),
        "episode_view": shown.join(view, on="state", maintain_order="right"),
        "episode_shap": shown.join(result.table, on="state", maintain_order="right"),
    }
