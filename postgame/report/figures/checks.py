"""Checks on the explanations: is this the policy that acted, and do the rankings hold up?"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import altair as alt
import polars as pl

from postgame.report import theme
from postgame.report.figures import features
from postgame.report.panel import METHOD_NAMES, TASK, Panel, Tables, capitalised, method_of

SECTION = "Checks"
DELETION_LEAD = "deletion_lead"
_BARS = 12


def panels(tables: Tables) -> list[Panel]:
    """A panel for each check that was run."""
    makers: dict[str, Callable[[pl.DataFrame], Panel]] = {
        "agreement": _agreement,
        "method_agreement": _method_agreement,
        "deletion": partial(_deletion, evidence=tables.get("evidence")),
        "off_data": _off_data,
        "blinding": _blinding,
    }
    return [make(tables[name]) for name, make in makers.items() if name in tables]


def _agreement(table: pl.DataFrame) -> Panel:
    rows = table.select(
        *TASK,
        *("value", "n_states"),
        measure=capitalised(pl.col("measure")),
        warned=pl.col("warning").is_not_null(),
    )
    base = theme.source("agreement").encode(x=theme.step_axis(), y=alt.Y("value:Q", title=None))
    points = base.mark_point(size=36, opacity=1).encode(
        color=alt.when("datum.warned").then(alt.value(theme.RED)).otherwise(alt.value(theme.BLUE)),
        tooltip=[theme.STEP_TOOLTIP, *theme.tooltip(value="Value", n_states="States")],
    )
    chart = alt.layer(base.mark_line(), points, theme.checkpoint_rule())
    warned = table.drop_nulls("warning").group_by("run", "head", maintain_order=True)
    text = pl.format(
        "Red checkpoints: {}. At step {}: {}", pl.len(), pl.last("step"), pl.last("warning")
    )
    return Panel(
        name="agreement",
        section=SECTION,
        title="Is this the policy that acted?",
        caption="Each checkpoint against the actions recorded just after it. Exploration opens a "
        "gap; a red point marks one that exploration cannot explain.",
        chart=chart.properties(
            width=440, height=190, title=theme.title_from("agreement", "measure")
        ),
        data={"agreement": rows},
        notes=warned.agg(text=text, tone=pl.lit("warning")),
        by=("run", "head"),
        half=True,
    )


def _method_agreement(table: pl.DataFrame) -> Panel:
    names = (pl.col(f"method_{side}").replace(METHOD_NAMES) for side in "ab")
    rows = table.select(*TASK, "overlap", "correlation", pair=pl.format("{} and {}", *names))
    line = theme.source("pairs").transform_calculate(value="datum[judged_by]")
    line = line.mark_line(point=alt.OverlayMarkDef(size=24))
    line = line.encode(
        x=theme.step_axis(),
        y=alt.Y("value:Q", title="Agreement", scale=alt.Scale(domainMax=1)),
        color=alt.Color("pair:N", legend=alt.Legend(title=None, orient="top", columns=3)),
        tooltip=[
            theme.STEP_TOOLTIP,
            *theme.tooltip("pair", overlap="Overlap", correlation="Rank correlation"),
        ],
    )
    return Panel(
        name="method-agreement",
        section=SECTION,
        title="Do the methods agree?",
        caption="Overlap is the share of importance that two methods give to the same features. "
        "Where it is far below 1, no single ranking tells the story.",
        chart=(line + theme.checkpoint_rule()).properties(width=440, height=150),
        data={"pairs": rows},
        switches={"judged_by": ("overlap", "correlation")},
        by=("run", "head"),
        half=True,
    )


def _deletion(table: pl.DataFrame, evidence: pl.DataFrame | None) -> Panel:
    scale = alt.Scale(domain=["attribution", "random"], range=[theme.BLUE, theme.MUTED])
    title = "Change in the output, of the whole"
    base = theme.source("deletion").encode(
        x=alt.X("share:Q", title="Features replaced", axis=alt.Axis(format=".0%", tickCount=5)),
        y=alt.Y("effect:Q", title=title),
        color=alt.Color(
            "order:N", scale=scale, legend=alt.Legend(title=None, orient="top", symbolOpacity=1)
        ),
    )
    band = base.mark_area(opacity=0.16, aria=False).encode(
        y=alt.Y("low:Q", title=title), y2="high:Q"
    )
    line = base.mark_line(point=alt.OverlayMarkDef(size=24))
    line = line.encode(tooltip=theme.tooltip("order", effect="Change", **theme.INTERVAL))
    return Panel(
        name="deletion",
        section=SECTION,
        title="Deletion test",
        caption="Features are replaced in order of attribution, or at random. If the attributions "
        "are right, their curve rises first.",
        chart=(band + line).properties(width=440, height=190),
        data={"deletion": table.select(*TASK, "order", "share", "effect", "low", "high")},
        notes=None if evidence is None else _deletion_notes(evidence),
        by=TASK,
        half=True,
    )


def _deletion_notes(evidence: pl.DataFrame) -> pl.DataFrame:
    ends = {
        end or "lead": "_".join(filter(None, [DELETION_LEAD, end])) for end in ("", "low", "high")
    }
    value = pl.col("value").round(2)
    leads = evidence.group_by(TASK, maintain_order=True).agg(
        **{end: value.filter(pl.col("measure") == measure).first() for end, measure in ends.items()}
    )
    interval = pl.format(" (95% interval {} to {})", "low", "high").fill_null("")
    text = pl.format("Mean lead over a random order: {}{}.", "lead", interval)
    return leads.drop_nulls("lead").select(*TASK, text=text)


def _largest(table: pl.DataFrame, size: pl.Expr) -> pl.DataFrame:
    rank = size.fill_null(0).rank("ordinal", descending=True).over(TASK)
    return table.with_columns(rank=rank).filter(pl.col("rank") <= _BARS).drop("method")


def _off_data(table: pl.DataFrame) -> Panel:
    axis = alt.Axis(format=".0%", grid=True, tickCount=5)
    colour = alt.when("datum.flagged").then(alt.value(theme.ORANGE))
    bars = theme.source("off_data").mark_bar(height={"band": 0.7}, cornerRadiusEnd=2)
    bars = bars.encode(
        x=alt.X("share:Q", title="Varied states off the data", axis=axis, scale={"domain": [0, 1]}),
        y=features.feature_axis(),
        color=colour.otherwise(alt.value(theme.FAINT)),
        tooltip=theme.tooltip("feature", "partner", share="Share", correlation="Correlation"),
    )
    return Panel(
        name="off-data",
        section=SECTION,
        title="Do PDP and SHAP leave the data?",
        caption="They vary one feature apart from the rest. For an orange feature that often makes "
        "states unlike any recorded, so prefer its ALE.",
        chart=bars.properties(width=340, height=alt.Step(26)),
        data={
            "off_data": _largest(
                table.unique([*TASK, "feature"], keep="first", maintain_order=True), pl.col("share")
            )
        },
        by=TASK,
        half=True,
    )


def _blinding(table: pl.DataFrame) -> Panel:
    share = [
        pl.col(c).abs() / pl.col(c).abs().max().over(TASK) for c in ("return_lost", "importance")
    ]
    rows = _largest(table, pl.max_horizontal(part.fill_nan(0) for part in share))
    rows = rows.with_columns(
        rank=pl.col("importance").fill_null(0).rank("ordinal", descending=True).over(TASK)
    )
    base = theme.source("blinding").encode(y=features.feature_axis())
    bars = base.mark_bar(height={"band": 0.7}, cornerRadiusEnd=2).encode(
        tooltip=theme.tooltip(
            "feature",
            importance="Importance",
            return_lost="Return lost",
            **theme.INTERVAL,
            baseline="Return when not blinded",
        )
    )
    lost = bars.encode(
        x=theme.bar_axis("return_lost", "Return lost"), color=alt.value(theme.ORANGE)
    )
    lost_with_interval = (lost + theme.interval(base, "Return lost")).encode(
        y=features.feature_axis()
    )
    size = {"width": 340, "height": alt.Step(26)}
    return Panel(
        name="blinding",
        section=SECTION,
        title="What does blinding cost?",
        caption="The return lost in the environment when the agent cannot see a feature, with its "
        "95% interval, beside that feature's importance. A feature can move the output and still "
        "not matter for the return.",
        chart=alt.hconcat(
            bars.encode(x=theme.bar_axis("importance", "Importance")).properties(**size),
            lost_with_interval.properties(**size),
        ),
        data={"blinding": rows},
        method=method_of(table),
        by=TASK,
    )
