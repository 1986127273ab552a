"""The learning curve."""

from __future__ import annotations

import altair as alt
import polars as pl

from postgame.report import theme
from postgame.report.panel import Panel, Tables, capitalised

SECTION = "Training"
LEARNING_CURVE = "learning-curve"
_KINDS = ("score", "return", "evaluation")
_POINTS_OF_ALL_RUNS = 12_000


def panels(tables: Tables) -> list[Panel]:
    """The chosen run's learning curve, over those of the other runs."""
    if "learning_curve" not in tables:
        return []
    labels = tables["runs"].select("run", "return_label", "score_label")
    label = pl.when(kind="return").then("return_label").when(kind="score").then("score_label")
    curves = (
        tables["learning_curve"]
        .join(labels, "run", maintain_order="left")
        .sort(pl.col("kind").replace_strict(_KINDS, range(3), default=3), maintain_order=True)
        .select(
            *("run", "step", "value", "low", "high"),
            measure="kind",
            label=capitalised(label.otherwise(pl.lit("return of evaluation episodes"))),
        )
    )
    envs = tables["runs"].select("run", environment=pl.col("env").fill_null(""))
    several = curves["run"].n_unique() > 1
    caption = "The mean of consecutive episodes, with its 95% interval."
    caption += " Grey lines are the other runs of this environment." * several
    curves = curves.join(envs, "run", maintain_order="left")
    panel = Panel(
        name=LEARNING_CURVE,
        section=SECTION,
        title="Learning curve",
        caption=f"{caption} Click the plot to go to a checkpoint.",
        chart=_chart(),
        data={"curve": curves, "others": _backdrop(curves if several else curves.clear())},
        by=("run", "environment", "measure"),
    )
    return [panel]


def _backdrop(curves: pl.DataFrame) -> pl.DataFrame:
    """Every run's curve, in fewer points the more runs there are."""
    n_points = max(12, _POINTS_OF_ALL_RUNS // max(1, curves["run"].n_unique()))
    place = pl.int_range(pl.len())
    kept = (place * n_points % pl.len() < n_points) | (place == pl.len() - 1)
    rows = curves.filter(kept.over("run", "measure"))
    return rows.select("environment", "measure", "step", "value", name="run")


def _chart() -> theme.Chart:
    x, scale = theme.step_axis(), alt.Scale(zero=False)
    y = alt.Y("value:Q", title=None, scale=scale)
    others = theme.source("others").mark_line(color=theme.FAINT, strokeWidth=1, aria=False)
    curve = theme.source("curve").encode(x=x, y=y)
    band = curve.mark_area(opacity=0.16, aria=False)
    numbers = {"value": "Mean", **theme.INTERVAL}
    chart: theme.Chart = alt.layer(
        others.encode(x=x, y=y, detail="name:N", tooltip=alt.Tooltip("name:N", title="Run")),
        band.encode(y=alt.Y("low:Q", title=None, scale=scale), y2="high:Q"),
        curve.mark_line(),
        theme.hover_points(curve, [theme.STEP_TOOLTIP, *theme.tooltip(**numbers)]),
        theme.checkpoint_rule(),
    )
    return chart.properties(width=1010, height=150, title=theme.title_from("curve", "label"))
