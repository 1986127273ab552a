"""Figures of a sweep: intervals, boxes, densities, learning curves and the matrix of p-values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import altair as alt
import polars as pl

from postgame.errors import unknown
from postgame.report import theme
from postgame.report.panel import Panel
from postgame.report.sweep_text import DisplayTable, display_tables, p_text

if TYPE_CHECKING:
    from postgame.analysis._sweep.result import SweepResult

_ALL_GAMES = "All games"
_ORDER = alt.EncodingSortField("rank", op="min")
_STATUS_COLOURS = {
    "adequate": theme.GREEN,
    "undecided": theme.ORANGE,
    "worse": theme.RED,
    "not reached": theme.MUTED,
}


def plot_result(
    result: SweepResult,
    *,
    kind: str = "intervals",
    game: str | None = None,
    scores: str | None = None,
) -> theme.Chart:
    """One figure of a sweep, over all games or one, of the ``scores`` of "runs" or "episodes"."""
    charts = {panel.name: panel for panel in sweep_panels(result) if panel.chart is not None}
    if kind not in charts:
        raise unknown("kind of figure", kind, charts)
    panel = charts[kind]
    wanted = {name: value for name, value in {"game": game, "scores": scores}.items() if value}
    for name, value in wanted.items():
        options = list(dict.fromkeys(panel.choices[name])) if name in panel.by else []
        if value not in options:
            raise unknown(name, value, options)
    return panel.figure(**wanted)


def sweep_panels(result: SweepResult) -> list[Panel]:
    """The cards of the report, less those that have nothing to show."""
    figures = _Figures(result)
    tables = {table.name: [_table_panel(table)] for table in display_tables(result)}
    panels = [
        *(figures.intervals(), figures.losses(), *tables["levels"], *tables.get("bounds", [])),
        *(figures.boxes(), figures.densities(), figures.curves(), figures.p_values()),
        Panel(
            name="runs",
            section="Runs",
            title="Every run",
            table=result.runs.select(c for c in result.runs if c.null_count() < len(c)),
        ),
    ]
    return [panel for panel in panels if next(iter(panel.frames.values())).height]


def _table_panel(table: DisplayTable) -> Panel:
    frame = pl.DataFrame(table.rows, ["Level", *table.columns[1:]], orient="row")
    return Panel(name=f"{table.name}-table", section="Estimates", title=table.title, table=frame)


class _Figures:
    def __init__(self, result: SweepResult) -> None:
        self.result = result
        self.ranks = {level: i for i, level in enumerate(result.levels["level"])}
        self.by = ("game",) if result.normalised else ()
        self.confidence = f"{100 * (1 - result.alpha):g}%"
        self.level = alt.Y("level:N", title=result.factor, sort=_ORDER)
        self.size = {"width": theme.HALF, "height": max(120, 26 * len(self.ranks))}
        self.scale = "Share of each game's range" if result.normalised else result.metric

    def _ranked(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(
            rank=pl.col("level").replace_strict(self.ranks, return_dtype=pl.Int32)
        )

    def _chosen(self, frame: pl.DataFrame) -> pl.DataFrame:
        """With the selectors' columns, and the units of each choice. The unit tested is first."""
        of = pl.col("of") if "of" in frame else pl.lit("runs")
        scaled = pl.col("block").is_null() & (of == "runs") & self.result.normalised
        frame = self._ranked(frame).with_columns(
            game=pl.col("block").fill_null(_ALL_GAMES),
            scores=of,
            units=pl.when(scaled).then(pl.lit(self.scale)).otherwise(pl.lit(self.result.metric)),
        )
        later = pl.col("scores") != f"{self.result.unit}s"
        frame = frame.sort(pl.col("block").is_not_null(), later, maintain_order=True)
        return frame.drop("block", "of", *(() if self.by else ("game",)), strict=False)

    def _colour(self, orient: Any = "right") -> alt.Color:
        scale = alt.Scale(scheme=alt.SchemeParams("turbo", extent=[0.95, 0.03]))
        legend = alt.Legend(
            orient=orient, symbolOpacity=1, symbolType="stroke", symbolStrokeWidth=3
        )
        return alt.Color(
            "level:O", title=self.result.factor, sort=_ORDER, scale=scale, legend=legend
        )

    def intervals(self) -> Panel:
        result = self.result
        x = alt.X("iqm:Q", title=self.scale, scale=alt.Scale(zero=False))
        tooltip = theme.tooltip("level", iqm="IQM", iqm_low="Low", iqm_high="High", mean="Mean")
        levels = theme.source("levels").encode(y=self.level, tooltip=tooltip)
        dots = theme.source("runs").mark_point(color=theme.MUTED, opacity=0.45, size=22, yOffset=8)
        chart = (
            dots.encode(x=x, y=self.level, tooltip=theme.tooltip("run", iqm="Score"))
            + levels.mark_rule(color=theme.BLUE, strokeWidth=3).encode(x="iqm_low:Q", x2="iqm_high")
            + levels.mark_point(size=70, opacity=1).encode(x=x)
        )
        runs = result.runs.select(
            "run", "level", iqm="normalised" if result.normalised else "score"
        )
        shown = result.levels.select("level", "mean", "iqm", "iqm_low", "iqm_high")
        return Panel(
            name="intervals",
            section="Estimates",
            title="Interquartile mean",
            caption=f"With its {self.confidence} bootstrap interval. Grey dots are runs. With "
            "few runs the interval is too narrow: go by the bounds on the loss.",
            chart=chart.properties(**self.size),
            data={
                "levels": self._ranked(shown.drop_nulls("iqm")),
                "runs": self._ranked(runs.drop_nulls()),
            },
            half=True,
        )

    def losses(self) -> Panel:
        result = self.result
        tooltip = theme.tooltip("level", loss="Loss", at_least="At least", at_most="At most")
        bounds = theme.source("bounds").encode(y=self.level, tooltip=tooltip)
        if result.margin is not None:
            scale = alt.Scale(domain=list(_STATUS_COLOURS), range=list(_STATUS_COLOURS.values()))
            legend = alt.Legend(orient="bottom", title=None)
            bounds = bounds.encode(color=alt.Color("status:N", scale=scale, legend=legend))
        units = self.scale.lower() if result.normalised else self.scale
        x = alt.X("loss:Q", title=f"Loss ({units})", axis=alt.Axis(tickCount=6))
        marks = theme.source("marks").encode(x=x)
        chart = (
            marks.transform_filter("!datum.margin").mark_rule(color=theme.FAINT)
            + marks.transform_filter("datum.margin").mark_rule(color=theme.INK, strokeDash=[4, 3])
            + bounds.mark_rule(color=theme.BLUE, strokeWidth=3).encode(x="at_least:Q", x2="at_most")
            + bounds.mark_point(size=70, opacity=1).encode(x=x)
        )
        lines = pl.DataFrame({"loss": [0.0, result.margin], "margin": [False, True]}, strict=False)
        rule = " A level is adequate if its whole line is left of the dashed margin."
        return Panel(
            name="losses",
            section="Estimates",
            title=f"Loss against {result.baseline}",
            caption=f"Each end of a line is a one-sided {self.confidence} bound."
            + ("" if result.margin is None else rule),
            chart=chart.properties(**self.size),
            data={"bounds": self._ranked(result.bounds), "marks": lines.drop_nulls()},
            half=True,
        )

    def boxes(self) -> Panel:
        numbers = {name: name.capitalize() for name in ("minimum", "q1", "median", "q3", "maximum")}
        base = theme.source("boxes").encode(
            y=self.level, tooltip=theme.tooltip("level", "n", **numbers)
        )
        x = alt.X("low:Q", title=None, scale=alt.Scale(zero=False))
        chart = (
            base.mark_rule().encode(x=x, x2="high")
            + base.mark_bar(size=14, color=theme.PALETTE[10]).encode(x="q1:Q", x2="q3")
            + base.mark_tick(color=theme.INK, size=14, thickness=2, opacity=1).encode(x="median:Q")
        )
        return Panel(
            name="boxes",
            section="Distributions",
            title="Box plot",
            caption="Whiskers end at the last score within 1.5 box lengths. Point at a box for "
            "the extremes beyond them.",
            chart=chart.properties(**self.size, title=theme.title_from("boxes", "units")),
            data={"boxes": self._chosen(self.result.boxes)},
            by=(*self.by, "scores"),
            half=True,
        )

    def densities(self) -> Panel:
        chart = (
            theme.source("densities")
            .mark_line()
            .encode(
                x=alt.X("x:Q", title=None, scale=alt.Scale(zero=False, nice=False)),
                y=alt.Y("density:Q", title="Density", axis=alt.Axis(format="~g")),
                color=self._colour(),
                tooltip=theme.tooltip("level", x="Score"),
            )
        )
        size = self.size | {"width": theme.HALF - 50}
        return Panel(
            name="densities",
            section="Distributions",
            title="Density",
            caption="A level whose scores are all equal has no curve.",
            chart=chart.properties(**size, title=theme.title_from("densities", "units")),
            data={"densities": self._chosen(self.result.densities)},
            by=(*self.by, "scores"),
            half=True,
        )

    def curves(self) -> Panel:
        result = self.result
        title = "Training step" if result.axis == "step" else "Episode"
        if result.normalised:
            title += " (for all games: share of training)"
        axis = alt.Axis(format=",~f" if result.normalised else "~s", tickCount=8)
        base = theme.source("curves").encode(
            x=alt.X("x:Q", title=title, axis=axis, scale=alt.Scale(nice=False)),
            color=self._colour(),
        )
        band = base.mark_area(opacity=0.08).encode(y="low:Q", y2="high")
        line = base.mark_line(point=result.curves["x"].n_unique() == 1).encode(
            y=alt.Y("value:Q", title=None, scale=alt.Scale(zero=False)),
            tooltip=theme.tooltip("level", x="At", value="Mean", low="Q1", high="Q3"),
        )
        return Panel(
            name="curves",
            section="Learning curves",
            title="Learning curves",
            caption="The mean of each level. Its band holds the middle half of the runs"
            + (", or of the games." if result.normalised else "."),
            chart=(band + line).properties(
                width=theme.WIDE, height=300, title=theme.title_from("curves", "units")
            ),
            data={"curves": self._chosen(result.curves).drop("scores")},
            by=self.by,
        )

    def p_values(self) -> Panel:
        result = self.result
        pairs = result.pairs.drop_nulls("p").rename({"b": "level"})
        pairs = self._ranked(pairs).with_columns(
            first=pl.col("a").replace_strict(self.ranks, return_dtype=pl.Int32),
            text=pl.Series([p_text(p) for p in pairs["p"]], dtype=pl.String),
            significant=pl.col("p") < result.alpha,
        )
        columns = alt.EncodingSortField("first", op="min")
        numbers = {"p": "p", "difference": "A less level", "hedges_g": "Hedges' g"}
        base = theme.source("pairs").encode(
            x=alt.X("a:N", title=None, sort=columns, axis=alt.Axis(labelAngle=0, labelLimit=62)),
            y=self.level,
            tooltip=theme.tooltip("a", "level", **numbers),
        )

        def shade(significant: str, other: str) -> Any:
            return alt.condition("datum.significant", alt.value(significant), alt.value(other))

        cells = base.mark_rect(stroke="white").encode(color=shade(theme.BLUE, "#eef1f5"))
        labels = base.mark_text().encode(text="text:N", color=shade("white", theme.INK))
        return Panel(
            name="p-values",
            section="Tests",
            title=f"p-values of pairs ({result.omnibus.post_hoc})",
            caption=f"Blue is below {result.alpha:g}. A large p-value does not show that two "
            "levels are equal.",
            chart=(cells + labels).properties(width=alt.Step(66), height=alt.Step(30)),
            data={"pairs": pairs},
        )
