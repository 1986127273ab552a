"""Runs that differ only in their seed, seen together."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Any

import polars as pl

_SEED = re.compile(r"(\w+_)?seed", re.IGNORECASE)
_LABELS = frozenset({"run_name", "run_id", "tensorboard_log"})
"""Keys that name a run, often with its seed or the time in them, and do not shape it."""


def with_groups(runs: pl.DataFrame) -> pl.DataFrame:
    """Add ``group``, a label that the seeds of one config share. A run without a seed is alone."""
    settings: dict[str, dict[str, str]] = {}
    for name, env, text in runs.select("run", "env", "config").iter_rows():
        config: dict[str, Any] = json.loads(text)
        if any(_SEED.fullmatch(key) for key in config):
            kept = (key for key in config if not _SEED.fullmatch(key) and key not in _LABELS)
            settings[name] = {"": env or "seeds"} | {
                key: f"{key}={json.dumps(config[key], ensure_ascii=False)}" for key in kept
            }
    peers = defaultdict(list)
    for own in settings.values():
        peers[own[""]].append(set(own.values()))
    common = {env: set.intersection(*sets) - {env} for env, sets in peers.items()}
    labels = {
        name: ", ".join(part for part in own.values() if part not in common[own[""]])
        for name, own in settings.items()
    }
    return runs.with_columns(group=pl.Series([labels.get(run, run) for run in runs["run"]]))


def seed_tables(importance: pl.DataFrame, runs: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """The mean and range of importance over seeds, and Kendall's W of their rankings."""
    moment = ["group", "head", "method", "step"]
    value = pl.col("importance")
    features = (
        importance.join(runs.select("run", "group"), on="run", maintain_order="left")
        .with_columns(rank=value.rank().over("run", *moment))
        .with_columns(rank=pl.col("rank") - pl.col("rank").mean().over("run", *moment))
        .group_by(*moment, "feature", maintain_order=True)
        .agg(
            mean=value.mean(),
            low=value.min(),
            high=value.max(),
            n_runs=pl.len().cast(pl.Int64),
            between=pl.col("rank").sum() ** 2 / pl.len(),
            total=(pl.col("rank") ** 2).sum(),
        )
        .filter(pl.col("n_runs") > 1)
    )
    agreement = features.group_by(moment, maintain_order=True).agg(
        concordance=(pl.col("between").sum() / pl.col("total").sum()).fill_nan(None),
        n_runs=pl.col("n_runs").max(),
    )
    return {"seed_importance": features.drop("between", "total"), "seed_agreement": agreement}
