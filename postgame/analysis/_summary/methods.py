"""How well methods agree on which features matter."""

from __future__ import annotations

import polars as pl


def method_agreement(importance: pl.DataFrame) -> pl.DataFrame:
    """For each checkpoint and two methods: Spearman's ``correlation``, and ``overlap``.

    Ranks also count the order of features that do not matter. Overlap does not: it is the part of
    the total importance that both methods give to the same features.
    """
    checkpoint = ["run", "step", "head"]
    a, b = (
        importance.select(
            *checkpoint, "feature", pl.col("method").alias(f"method_{side}"), **{side: "importance"}
        )
        for side in "ab"
    )
    pairs = a.join(b, on=[*checkpoint, "feature"]).filter(pl.col("method_a") < pl.col("method_b"))
    shares = (pl.col(side) / pl.col(side).sum() for side in "ab")
    return (
        pairs.group_by(*checkpoint, "method_a", "method_b")
        .agg(
            correlation=pl.corr("a", "b", method="spearman").fill_nan(None),
            overlap=pl.min_horizontal(shares).sum(),
            comparable=(pl.len() > 1) & (pl.col("a").sum() > 0) & (pl.col("b").sum() > 0),
        )
        .filter("comparable")
        .drop("comparable")
        .sort(*checkpoint, "method_a", "method_b")
    )
