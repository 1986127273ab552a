"""Our equivalents of the thesis's tables, as Markdown."""

from __future__ import annotations

from collections.abc import Mapping

import polars as pl

Tables = Mapping[str, pl.DataFrame]


def markdown(tables: Tables, training_seconds: Mapping[str, float]) -> str:
    parts = {
        "Table 5.1: seconds for training, and for each method over all checkpoints": runtimes(
            tables, training_seconds
        ),
        "Table 5.2: CART by depth, as the mean over seeds": cart_errors(tables),
        "Gates passed by the agent and by the chosen trees": gates(tables),
        "Share of importance at the last checkpoint, as the mean over seeds": shares(tables),
    }
    with pl.Config(
        tbl_formatting="MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=200,
        fmt_str_lengths=60,
        float_precision=3,
    ):
        return "\n".join(f"## {title}\n\n{table}\n" for title, table in parts.items())


def runtimes(tables: Tables, training_seconds: Mapping[str, float]) -> pl.DataFrame:
    tasks = tables["tasks"].filter(pl.col("method") != "overview")
    by_method = tasks.pivot("method", index="run", values="seconds", aggregate_function="sum")
    training = pl.DataFrame(list(training_seconds.items()), ["run", "training"], orient="row")
    return training.join(by_method, "run").sort("run")


def cart_errors(tables: Tables) -> pl.DataFrame:
    rows = tables["surrogate"].filter(pl.col("role") != "agent", kind="cart")
    errors = pl.col("train_mse", "test_mse", "train_mae", "test_mae").mean()
    return rows.group_by("model", maintain_order=True).agg(errors, r2=pl.col("fidelity").mean())


def gates(tables: Tables) -> pl.DataFrame:
    """A gate pays 100 and a miss costs 100."""
    rows = tables["surrogate"].with_columns(gates=(pl.col("return") + 100) / 200)
    agents = rows.filter(role="agent").select("run", "kind", agent="gates")
    verdicts = tables["surrogate_tree"].select("run", "kind", "verdict")
    chosen = (
        rows.filter(role="chosen").join(agents, ["run", "kind"]).join(verdicts, ["run", "kind"])
    )
    return chosen.sort("kind", "run").select(
        *("run", "kind", "n_leaves"),
        r2="fidelity",
        agent="agent",
        tree="gates",
        ratio=pl.col("gates") / pl.col("agent"),
        verdict="verdict",
    )


def shares(tables: Tables) -> pl.DataFrame:
    rows = tables["overall_importance"].filter(pl.col("step") == pl.col("step").max())
    share = pl.col("importance") / pl.col("importance").sum().over("run", "method")
    rows = rows.with_columns(share=share)
    wide = rows.pivot("method", index="feature", values="share", aggregate_function="mean")
    return wide.sort("shap", descending=True)
