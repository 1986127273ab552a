"""A sweep's tables as people read them: in the terminal, in Markdown and in LaTeX."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import polars as pl

from postgame.analysis._sweep.summary import size

if TYPE_CHECKING:
    from postgame.analysis._sweep.result import SweepResult

Row: TypeAlias = Mapping[str, Any]

_LATEX = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}"},
        **{"χ": r"$\chi$", "η": r"$\eta$", "ε": r"$\varepsilon$", "²": r"\textsuperscript{2}"},
    }
)


@dataclass(frozen=True)
class DisplayTable:
    """A table whose cells are text."""

    name: str
    title: str
    columns: list[str]
    rows: list[list[str]]


def display_tables(result: SweepResult) -> list[DisplayTable]:
    """The levels, the losses against the baseline, and the p-values, where there are any."""
    tables = [_levels(result), _bounds(result), _p_values(result)]
    return [table for table in tables if table.rows]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value + 0.0:.4g}"


def p_text(p: float) -> str:
    """A p-value to three decimals."""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def _plain(column: str, show: Callable[[Any], str] = _number) -> Callable[[Row], str]:
    return lambda row: "" if row[column] is None else show(row[column])


def _with_interval(column: str, show: Callable[[float], str] = _number) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        low, high = row[f"{column}_low"], row[f"{column}_high"]
        return _plain(column, show)(row) + ("" if low is None else f" [{show(low)}, {show(high)}]")

    return cell


def _count(n: int) -> str:
    return f"{n:,}" if n else ""


def _table(
    name: str,
    title: str,
    frame: pl.DataFrame,
    factor: str,
    cells: Mapping[str, Callable[[Row], str]],
) -> DisplayTable:
    """A row per level, without the columns that are empty throughout."""
    columns = {heading: list(map(cell, frame.to_dicts())) for heading, cell in cells.items()}
    shown = {heading: column for heading, column in columns.items() if any(column)}
    rows = [list(row) for row in zip(frame["level"], *shown.values(), strict=True)]
    return DisplayTable(name, title, [factor, *shown], rows)


def _levels(result: SweepResult) -> DisplayTable:
    cells = {
        "Runs": _plain("n_runs", str),
        "Left out": _plain("n_left_out", _count),
        "Empty cells": _plain("n_empty", _count),
        "Mean": _plain("mean"),
        "SD": _plain("sd"),
        f"IQM [{100 * (1 - result.alpha):g}% interval]": _with_interval("iqm"),
        "Updates": _plain("n_updates", _count),
        "Filled": _plain("filled", "{:.0%}".format),
        "Memory": _plain("memory_bytes", size),
        "Saved": _plain("saved_bytes", lambda n: size(n) if n > 0 else ""),
    }
    title = "Run scores, normalised within each game" if result.normalised else "Run scores"
    return _table("levels", title, result.levels, result.factor, cells)


def _bounds(result: SweepResult) -> DisplayTable:
    pairs = result.pairs
    effects = dict(pairs.filter(b=result.baseline).select("a", "hedges_g").rows())
    effects |= dict(pairs.filter(a=result.baseline).select("b", -pl.col("hedges_g")).rows())
    cells = {
        "Loss": _plain("loss"),
        "At least": _plain("at_least"),
        "At most": _plain("at_most"),
        "Hedges' g": lambda row: _plain(row["level"], "{:.2f}".format)(effects),
        "P(improvement)": _with_interval("improvement", "{:.2f}".format),
        "Verdict": _plain("status", str),
        "Seeds needed": _plain("n_seeds_needed", _count),
        "Games needed": _plain("n_games_needed", _count),
    }
    title = f"Loss against {result.baseline}, with one-sided {100 * (1 - result.alpha):g}% bounds"
    return _table("bounds", title, result.bounds, result.factor, cells)


def _p_values(result: SweepResult) -> DisplayTable:
    tested = result.pairs.drop_nulls("p")
    p = {(a, b): p_text(value) for a, b, value in tested.select("a", "b", "p").rows()}
    lower, higher = (tested[side].unique(maintain_order=True).to_list() for side in "ab")
    rows = [[b, *(p.get((a, b), "") for a in lower)] for b in higher]
    title = f"p-values of pairs ({result.omnibus.post_hoc})"
    return DisplayTable("pairs", title, [result.factor, *lower], rows)


def markdown(result: SweepResult) -> str:
    """The verdict, the test, the warnings and the tables."""

    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$@]|:(?=//))", r"\\\1", " ".join(text.split()))

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(escape, cells))} |"

    parts = [f"**Verdict.** {escape(result.verdict)}", f"**Test.** {escape(result.finding)}"]
    parts += [f"**Method.** {escape(result.method)}"]
    parts += [f"**Warning.** {escape(warning)}" for warning in result.warnings]
    for table in display_tables(result):
        rule = "|---|" + "--:|" * (len(table.columns) - 1)
        lines = [line(table.columns), rule, *map(line, table.rows)]
        parts += [f"**{escape(table.title)}**", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def latex(result: SweepResult) -> str:
    """One ``table`` environment per table, with the sentence that belongs to it as its caption."""

    def escape(text: str) -> str:
        return " ".join(text.split()).translate(_LATEX)

    def line(cells: list[str]) -> str:
        return " & ".join(map(escape, cells)) + r" \\"

    captions = {"levels": result.method, "bounds": result.verdict, "pairs": result.finding}
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% Warning: {escape(w)}" for w in result.warnings),
    ]
    for table in display_tables(result):
        lines += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(f'{table.title}. {captions[table.name]}')}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
            *(r"\toprule", line(table.columns), r"\midrule", *map(line, table.rows)),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
    return "\n".join(lines) + "\n"
