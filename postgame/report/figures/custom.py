"""The tables of users' own methods, each with the plot that its shape suggests."""

from __future__ import annotations

import altair as alt
import polars as pl
import polars.selectors as cs

from postgame.report import theme
from postgame.report.panel import TASK, Panel, Tables, slug
from postgame.report.theme import Chart

SECTION = "Your methods"
_SHARED = ("importance", "overall_importance", "evidence")
_MOST_ROWS = 2_000
_MOST_LINES = len(theme.PALETTE)
_MOST_COLUMNS = 30


def panels(tables: Tables) -> list[Panel]:
    """For each table a plot, if it has numbers, and its rows at each checkpoint."""
    if "tables" not in tables:
        return []
    found = []
    own = tables["tables"].filter(~pl.col("builtin"), ~pl.col("table").is_in(_SHARED))
    for number, (name, method, _) in enumerate(own["table", "method", "builtin"].rows(), 1):
        if name not in tables:
            continue
        table = tables[name].filter(method=method).drop("method")
        table = table.select(c for c in table.columns if c in TASK or table[c].count())
        title = name if name == method else f"{method}: {name}"
        found += _panels(_plain(table), f"own-{number}-{slug(name)}", title, method)
    return found


def _plain(table: pl.DataFrame) -> pl.DataFrame:
    """Columns that are not numbers, truth values or text become text."""
    table = table.with_columns(cs.decimal().cast(pl.Float64))
    other = table.select(~(cs.numeric() | cs.boolean() | cs.string()))
    return table.with_columns(
        pl.Series(s.name, [None if v is None else str(v)[:500] for v in s.to_list()], pl.String)
        for s in other.iter_columns()
    )


def _panels(table: pl.DataFrame, name: str, title: str, method: str) -> list[Panel]:
    shown = table.filter(pl.int_range(pl.len()).over(TASK) < _MOST_ROWS)
    caption = f"The first {_MOST_ROWS:,} rows of each task." if shown.height < table.height else ""
    plot = _plot(shown)
    rows = Panel(
        name=f"{name}-table",
        section=SECTION,
        title=f"{title}, at a checkpoint" if plot else title,
        caption=caption,
        table=shown,
        by=TASK,
        method=method,
    )
    if plot is None:
        return [rows]
    chart, points, by = plot
    data = {"points": points}
    return [
        Panel(
            name=name, section=SECTION, title=title, caption=caption, chart=chart, data=data, by=by
        ),
        rows,
    ]


def _plot(table: pl.DataFrame) -> tuple[Chart, pl.DataFrame, tuple[str, ...]] | None:
    """A few labelled rows a task are followed over training. Many are drawn a task at a time."""
    own = table.drop(TASK)
    numbers = own.select(cs.numeric()).columns[:_MOST_COLUMNS]
    labels = own.select(~cs.numeric()).columns
    if not numbers or table.is_empty():
        return None
    # A first column of whole numbers that tells a task's rows apart is an index, such as a layer.
    first = numbers[0]
    if len(numbers) > 1 and table[first].dtype.is_integer() and not _distinct(table, labels):
        indexed = [*labels, first]
        if _distinct(table, indexed) and table[indexed].n_unique() <= _MOST_LINES:
            labels, numbers = indexed, numbers[1:]
    texts = [pl.lit(table[name]).cast(pl.String).fill_null("") for name in labels]
    label = pl.concat_str(texts, separator=", ") if labels else pl.lit("")
    n_labels = table.select(label.n_unique()).item()
    if _distinct(table, labels):
        points = _long(table, numbers, label=label)
        if table["step"].n_unique() > 1 and n_labels <= _MOST_LINES:
            return _over_training(n_labels > 1), points, ("run", "head", "column")
        if n_labels <= 100:
            return _bars(), points, (*TASK, "column")
    x, across = pl.int_range(pl.len()).over(TASK), "row"
    if len(numbers) > 1:
        x, across, numbers = pl.lit(table[numbers[0]]), numbers[0], numbers[1:]
    points = _long(table, numbers, label=label, x=x.cast(pl.Float64))
    points = points.with_columns(title=pl.format("{} against {}", "column", pl.lit(across)))
    return _scatter(1 < n_labels <= _MOST_LINES), points, (*TASK, "column")


def _distinct(table: pl.DataFrame, labels: list[str]) -> bool:
    return table.select(cs.by_name(*TASK, *labels)).n_unique() == table.height


def _long(table: pl.DataFrame, numbers: list[str], **others: pl.Expr) -> pl.DataFrame:
    """Users' column names become cells, so that no chart has to refer to one."""
    return pl.concat(
        table.select(*TASK, **others, column=pl.lit(name), value=table[name].cast(pl.Float64))
        for name in numbers
    )


def _colour(labelled: bool) -> alt.Color | dict[str, str]:
    return alt.Color("label:N", title=None, sort=None) if labelled else {"value": theme.BLUE}


def _over_training(labelled: bool) -> Chart:
    line = theme.source("points").mark_line(point=True)
    line = line.encode(
        x=theme.step_axis(),
        y=alt.Y("value:Q", title=None),
        color=_colour(labelled),
        tooltip=[theme.STEP_TOOLTIP, *theme.tooltip("label", value="Value")],
    )
    return _sized(line + theme.checkpoint_rule(), "column")


def _bars() -> Chart:
    bars = theme.source("points").mark_bar(height={"band": 0.7})
    bars = bars.encode(
        x=theme.bar_axis("value", ""),
        y=alt.Y("label:N", title=None, sort=None),
        tooltip=theme.tooltip("label", value="Value"),
    )
    return _sized(bars, "column", alt.Step(20))


def _scatter(labelled: bool) -> Chart:
    dots = theme.source("points").mark_circle(size=24, opacity=0.7)
    dots = dots.encode(
        x=alt.X("x:Q", title=None, scale=alt.Scale(zero=False)),
        y=alt.Y("value:Q", title=None, scale=alt.Scale(zero=False)),
        color=_colour(labelled),
        tooltip=theme.tooltip("label", x="Across", value="Up"),
    )
    return _sized(dots, "title")


def _sized(chart: Chart, title: str, height: int | alt.Step = theme.HEIGHT) -> Chart:
    heading = theme.title_from("points", title)
    sized: Chart = chart.properties(width=theme.WIDE - 20, height=height, title=heading)
    return sized
