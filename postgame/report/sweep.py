"""Write a sweep's tables and its report."""

from __future__ import annotations

import io
from os import PathLike
from typing import TYPE_CHECKING

import polars as pl

from postgame.analysis._locations import Folder
from postgame.errors import InputError
from postgame.report.export import save_figures
from postgame.report.figures.sweep import sweep_panels
from postgame.report.page import Page, render

if TYPE_CHECKING:
    from postgame.analysis._sweep.result import SweepResult

_REPORT = "report.html"


def write_sweep(result: SweepResult, out: str | PathLike[str], figures: str | None = None) -> str:
    """Write the tables and the page into ``out``, and return the page's location."""
    folder = Folder.at(out)
    if folder.exists("zarr.json"):
        raise InputError(f"{out} is a run. Choose another folder for the results.")
    if folder.exists(_REPORT) and not folder.exists("sweep_runs.parquet"):
        raise InputError(
            f"{out} holds another {_REPORT}, which would be lost. Choose another folder."
        )
    page = _page(result)
    files = {}
    for name, table in result.tables().items():
        table.write_parquet(buffer := io.BytesIO())
        files[f"{name}.parquet"] = buffer.getvalue()
    files |= {"sweep.md": result.to_markdown().encode(), "sweep.tex": result.to_latex().encode()}
    files[_REPORT] = render(page).encode()
    if figures:
        save_figures(page.panels, str(folder / "figures"), figures, each=("game", "scores"))
    return [folder.write(name, content) for name, content in files.items()][-1]


def _page(result: SweepResult) -> Page:
    settled = result.smallest_adequate is not None
    findings = [
        ("Verdict", result.verdict, "good" if settled else "plain"),
        ("Test", result.finding, "plain"),
        *(("Warning", warning, "warning") for warning in result.warnings),
    ]
    return Page(
        title=f"Sweep over {result.factor}",
        subtitle=result.method,
        findings=pl.DataFrame(findings, ["label", "text", "tone"], orient="row"),
        panels=sweep_panels(result),
    )
