"""The tables of users' own methods, each with the plot that its shape suggests."""

from __future__ import annotations

from dataclasses import replace

import altair as alt
import polars as pl

from postgame.report import theme
from postgame.report.panel import TASK, Panel, Tables, slug
from postgame.report.theme import Chart

SECTION = "Your methods"
_SHARED = ("importance", "overall_importance", "evidence")
_MOST_ROWS = 2_000
_MOST_LINES = len(theme.PALETTE)
_MOST_COLUMNS = 30
_MOST_BARS = 60
_LONGEST_TEXT = 500


def panels(tables: Tables) -> list[Panel]:
    """For each table a plot, if it has numbers, and its rows at each checkpoint."""
    if "tables" not in tables:
        return []
    found = []
    own = tables["tables"].filter(~pl.col("builtin"), ~pl.col("table").is_in(_SHARED))
    for number, (name, method, _) in enumerate(own["table", "method", "builtin"].rows(), 1):
        if name not in tables:
            continue
        table = _plain(tables[name].filter(method=method).drop("method"))
        title = method if method.endswith(name) else f"{name}, from {method}"
        found += _panels(table, f"own-{number}-{slug(name)}", title, method)
    return found


def _plain(table: pl.DataFrame) -> pl.DataFrame:
    """The columns that hold anything, as numbers, truth values or else text."""
    columns = []
    for column in (c for c in table.iter_columns() if c.name in TASK or c.count()):
        if column.dtype.is_decimal():
            column = column.cast(pl.Float64)
        elif not column.dtype.is_numeric() and column.dtype not in (pl.Boolean, pl.String):
            texts = [None if v is None else str(v)[:_LONGEST_TEXT] for v in column.to_list()]
            column = pl.Series(column.name, texts, pl.String)
        columns.append(column)
    return pl.DataFrame(columns)


def _panels(table: pl.DataFrame, name: str, title: str, method: str) -> list[Panel]:
    shown = table.filter(pl.int_range(pl.len()).over(TASK) < _MOST_ROWS)
    caption = f"The first {_MOST_ROWS:,} rows of each task." if shown.height < table.height else ""
    rows = Panel(
        name=f"{name}-table",
        section=SECTION,
        title=title,
        caption=caption,
        table=shown,
        by=TASK,
        method=method,
    )
    own = [column for column in shown.iter_columns() if column.name not in TASK]
    numbers = [column for column in own if column.dtype.is_numeric()][:_MOST_COLUMNS]
    if not numbers:
        return [rows]
    labels = [column for column in own if not column.dtype.is_numeric()]
    chart, points, by = _plot(shown.select(TASK), labels, numbers)
    plot = replace(rows, name=name, chart=chart, data={"points": points}, by=by)
    return [replace(plot, table=None, method=None), replace(rows, title=f"{title}: table")]


def _plot(
    tasks: pl.DataFrame, labels: list[pl.Series], numbers: list[pl.Series]
) -> tuple[Chart, pl.DataFrame, tuple[str, ...]]:
    """A few labelled rows a task are followed over training. Many are drawn a task at a time.

    Users' columns are passed as series, and their names become cells: in an expression of polars
    or of Vega, a name could mean something else.
    """
    rows = _labelled(tasks, labels)
    # A first column of whole numbers that tells a task's rows apart is an index, such as a layer.
    if len(numbers) > 1 and numbers[0].dtype.is_integer() and rows.is_duplicated().any():
        indexed = _labelled(tasks, [*labels, numbers[0]])
        if indexed.is_unique().all() and indexed["label"].n_unique() <= _MOST_LINES:
            rows, numbers = indexed, numbers[1:]
    n_labels = rows["label"].n_unique()
    if rows.is_unique().all():
        if tasks["step"].n_unique() > 1 and n_labels <= _MOST_LINES:
            return _over_training(n_labels > 1), _long(rows, numbers), ("run", "head", "column")
        if n_labels <= _MOST_BARS:
            return _bars(), _long(rows, numbers), (*TASK, "column")
    rows, across = rows.with_columns(x=pl.int_range(pl.len()).over(TASK)), "row"
    if len(numbers) > 1:
        rows, across, numbers = (
            rows.with_columns(x=numbers[0].alias("x")),
            numbers[0].name,
            numbers[1:],
        )
    title = pl.format("{} against {}", "column", pl.lit(across))
    points = _long(rows, numbers).with_columns(title=title)
    return _scatter(1 < n_labels <= _MOST_LINES), points, (*TASK, "column")


def _labelled(tasks: pl.DataFrame, labels: list[pl.Series]) -> pl.DataFrame:
    texts = [pl.lit(label.alias("text").cast(pl.String).fill_null("")) for label in labels]
    return tasks.with_columns(label=pl.concat_str(texts, separator=", ") if texts else pl.lit(""))


def _long(rows: pl.DataFrame, numbers: list[pl.Series]) -> pl.DataFrame:
    return pl.concat(
        rows.with_columns(column=pl.lit(values.name), value=values.alias("value").cast(pl.Float64))
        for values in numbers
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
