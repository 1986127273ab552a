"""Episodes along time: outputs, rewards and attributions, and their key moments."""

from __future__ import annotations

import altair as alt
import polars as pl

from postgame.report import theme
from postgame.report.figures import features
from postgame.report.panel import TASK, Link, Panel, Tables, method_of
from postgame.report.theme import Chart

SECTION = "Episodes"
VIEW = "episode"
_EPISODE = (*TASK, "episode")
_FEATURES = 12
_ROW = 20
_WIDTH = 580
_KINDS = {
    "q_gap": "Large Q-value gap",
    "td_error": "Large TD error",
    "before_failure": "Before failure",
}


def panels(tables: Tables) -> list[Panel]:
    """The episode view, under the moments that link to it."""
    if "episode_view" not in tables:
        return []
    return [*([_moments(tables["moments"])] if "moments" in tables else []), _view(tables)]


def _moments(table: pl.DataFrame) -> Panel:
    rows = table.select(
        "run",
        "head",
        moment=pl.col("kind").replace(_KINDS),
        what="text",
        episode="episode",
        t="t",
        step="step",
    )
    return Panel(
        name="moments",
        section=SECTION,
        title="Key moments",
        caption="Choose one to see its step explained, under the checkpoint at this step.",
        table=rows.sort("step", descending=True, maintain_order=True),
        by=("run", "head"),
        link=Link(VIEW, ("step", "episode", "t")),
    )


def _view(tables: Tables) -> Panel:
    # A long episode is stored in stretches, and a line must not bridge the gaps between them.
    stretch = pl.col("t") - pl.col("t").rank("dense").over(_EPISODE)
    view = tables["episode_view"].with_columns(stretch=stretch)
    steps = view.select(*_EPISODE, "t", "reward", "stretch").unique(
        [*_EPISODE, "t"], maintain_order=True
    )
    data = {
        "cursor": view.select(*_EPISODE, "output", "t"),
        "outputs": view.select(*_EPISODE, "value", "stretch", time="t", name="output"),
        "rewards": steps.rename({"t": "time"}),
    }
    explained = "episode_shap" in tables
    chart: alt.VConcatChart | alt.HConcatChart = _over_time(view["output"].n_unique(), explained)
    caption = "The checkpoint's outputs and the recorded rewards along an episode."
    if explained:
        data["attributions"] = _attributions(tables["episode_shap"])
        chart = alt.hconcat(chart, _one_step())
        caption += (
            f" Below them, the SHAP values of up to {_FEATURES} features: red raises the output and "
            "blue lowers it. Click a step to see it explained on the right."
        )
    return Panel(
        name=VIEW,
        section=SECTION,
        title="Along an episode",
        caption=caption,
        chart=chart,
        data=data,
        by=(*_EPISODE, "output", "t"),
        picks="t",
        method=method_of(view),
    )


def _attributions(table: pl.DataFrame) -> pl.DataFrame:
    sizes = table.group_by(*_EPISODE, "feature", maintain_order=True).agg(
        pl.col("value").abs().max()
    )
    rank = pl.col("value").fill_null(0).rank("ordinal", descending=True).over(_EPISODE)
    ranked = sizes.select(*_EPISODE, "feature", rank=rank).filter(pl.col("rank") <= _FEATURES)
    rows = table.join(ranked, [*_EPISODE, "feature"], maintain_order="left")
    return rows.select(*_EPISODE, "output", "feature", "rank", "x", "value", time="t")


def _time(field: str = "time", *, labelled: bool = False) -> alt.X:
    axis = alt.Axis(labels=labelled, ticks=labelled, format=",d", tickMinStep=1, tickCount=8)
    title = "Step in episode" if labelled else None
    return alt.X(f"{field}:Q", title=title, axis=axis, scale=alt.Scale(nice=False, zero=False))


def _cursor(*, labelled: bool = False) -> alt.Chart:
    rule: alt.Chart = theme.source("cursor").mark_rule(color=theme.INK, strokeDash=[4, 3])
    return rule.encode(x=_time("t", labelled=labelled))


def _over_time(n_outputs: int, explained: bool) -> alt.VConcatChart:
    legend = alt.Legend(title=None, orient="top", columns=6) if n_outputs > 1 else None
    outputs = theme.source("outputs").encode(
        x=_time(),
        y=alt.Y("value:Q", title="Output", scale=alt.Scale(zero=False)),
        color=alt.Color("name:N", sort=None, legend=legend),
        detail="stretch:N",
    )
    rewards = theme.source("rewards").mark_area(
        interpolate="step", color=theme.FAINT, line={"color": theme.MUTED, "strokeWidth": 1}
    )
    reward = alt.Y("reward:Q", title="Reward", axis=alt.Axis(tickCount=2))
    rewards = rewards.encode(x=_time(labelled=not explained), y=reward, detail="stretch:N")
    width = _WIDTH if explained else theme.WIDE
    plots = [
        (outputs.mark_line(strokeWidth=1.5) + _cursor()).properties(width=width, height=120),
        (rewards + _cursor(labelled=not explained)).properties(width=width, height=44),
        *([_heatmap()] if explained else []),
    ]
    stacked: alt.VConcatChart = alt.vconcat(*plots, spacing=10).resolve_scale(x="shared")
    return stacked


def _heatmap() -> Chart:
    cells = theme.source("attributions").transform_joinaggregate(
        top="max(value)", bottom="min(value)"
    )
    cells = cells.transform_calculate(
        start="datum.time - 0.5",
        end="datum.time + 0.5",
        shade="datum.value / (max(datum.top, -datum.bottom) || 1)",
    )
    scale = alt.Scale(domain=[-1, 0, 1], range=list(theme.DIVERGING), interpolate="rgb")
    rects = cells.mark_rect(aria=False, strokeWidth=0.5).encode(
        x=_time("start", labelled=True),
        x2="end:Q",
        y=features.feature_axis(),
        fill=alt.Fill("shade:Q", scale=scale, legend=None),
        stroke=alt.Stroke("shade:Q", scale=scale, legend=None),
        tooltip=theme.tooltip("feature", time="Step in episode", x="Value", value="SHAP value"),
    )
    chart: Chart = (rects + _cursor(labelled=True)).properties(width=_WIDTH, height=alt.Step(_ROW))
    return chart


def _one_step() -> Chart:
    at_cursor = alt.LookupData(alt.NamedData(name="cursor"), key="t", fields=["t"])
    rows = theme.source("attributions").transform_lookup(lookup="time", from_=at_cursor)
    rows = rows.transform_filter("isValid(datum.t)").transform_calculate(
        label="datum.feature + ' = ' + format(datum.x, '.3~g')"
    )
    colour = alt.when("datum.value > 0").then(alt.value(theme.RED)).otherwise(alt.value(theme.BLUE))
    bars = rows.mark_bar(height={"band": 0.7}).encode(
        x=theme.bar_axis("value", "SHAP value"),
        y=alt.Y("label:N", title=None, sort=features.BY_RANK, axis=alt.Axis(labelLimit=170)),
        color=colour,
        tooltip=theme.tooltip("feature", x="Value", value="SHAP value"),
    )
    title = "length(data('cursor')) ? 'Step ' + data('cursor')[0].t + ' explained' : ''"
    chart: Chart = bars.properties(
        width=130, height=alt.Step(26), title=alt.Title(alt.ExprRef(title))
    )
    return chart
