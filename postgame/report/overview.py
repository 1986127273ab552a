"""The words of the report: its heading, its findings, and what each task said."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from postgame.report.figures import checks, deep_shap, importance, provenance, surrogate, training
from postgame.report.panel import Tables

_FINDINGS = {
    "relies": ("Relies on", None, importance.RANKING),
    "ignores": ("Ignores", None, importance.RANKING),
    "constant": ("Constant", None, importance.RANKING),
    "takeover": ("Took over", None, importance.OVER_TRAINING),
    "faded": ("Faded", None, importance.OVER_TRAINING),
    "stable": ("Stable", "good", importance.OVER_TRAINING),
    "drift": ("Drift", None, importance.CHANGE),
    "collapse": ("Collapse", "failed", training.LEARNING_CURVE),
    "leak": ("Leak", "warning", importance.RANKING),
    "chooses": ("Chooses", None, deep_shap.SECTION),
    "surrogate": ("Surrogate", None, surrogate.SECTION),
    "warning": ("Warning", "warning", None),
}
_MEASURES = {
    "n_states": "States",
    "n_evaluated": "States evaluated",
    "n_background": "Background states",
    "n_updates": "Updates",
    "n_draws": "Draws",
}
_FINDING = {"run": str, "text": str, "step": int, "label": str, "tone": str, "panel": str}
_TASK = ("run", "method", "head", "step")


def title(runs: pl.DataFrame) -> str:
    """The run's name, or how many there are."""
    return str(runs["run"][0]) if runs.height == 1 else f"{runs.height:,} runs"


def facts(tables: Tables) -> pl.DataFrame:
    """A few figures for each run."""
    rows = []
    for run in tables["runs"].iter_rows(named=True):
        values = {
            "Run": run["run"] if tables["runs"].height > 1 else None,
            "Environment": run["env"],
            "Steps": f"{run['n_steps']:,}",
            "Episodes": f"{run['n_episodes']:,}",
            "Training": "finished" if run["finished"] else "not finished",
        }
        rows += [(run["run"], label, value) for label, value in values.items() if value]
    return pl.DataFrame(rows, {"run": str, "label": str, "value": str}, orient="row")


def findings(tables: Tables, summarised: Sequence[str]) -> pl.DataFrame:
    """The stored findings, each with where it links to, and then what the report lacks."""
    rows = []
    said = pl.concat(tables[n]["run", "message"] for n in ("tasks", "warnings") if n in tables)
    messages = dict(said.drop_nulls().unique().group_by("run").agg("message").rows())
    stored = tables["findings"].iter_rows(named=True) if "findings" in tables else ()
    for found in stored:
        label, tone, panel = _FINDINGS.get(found["kind"], (found["kind"].capitalize(), None, None))
        if found["kind"] == "warning":
            of_task = any(message in found["text"] for message in messages.get(found["run"], ()))
            panel = provenance.PROBLEMS if of_task else checks.SECTION
        rows.append((found["run"], found["text"], found["step"], label, tone, panel))
    for run in summarised:
        text = (
            "There are too many runs to show each in detail. For all figures of this one, use "
            "postgame report DIR --run NAME."
        )
        rows.append((run, text, None, "Summary", None, None))
    return pl.DataFrame(rows, _FINDING, orient="row")


def remarks(tables: Tables) -> pl.DataFrame:
    """Evidence, warnings and failures, to stand beside the figures of their task."""
    stopped = tables["tasks"].filter(pl.col("status") != "done")
    why = pl.format(
        "{} {} at step {}: {}",
        "method",
        pl.when(status="failed").then(pl.lit("failed")).otherwise(pl.lit("was skipped")),
        "step",
        pl.col("message").fill_null(""),
    )
    parts = [stopped.select(*_TASK, tone="status", text=why)]
    if "warnings" in tables:
        parts.append(tables["warnings"].select(*_TASK, tone=pl.lit("warning"), text="message"))
    if "evidence" in tables:
        evidence = tables["evidence"].drop_nulls(["measure", "value"])
        evidence = evidence.filter(~pl.col("measure").str.starts_with(checks.DELETION_LEAD))
        texts = [_evidence(*row) for row in evidence["measure", "value"].rows()]
        parts.append(
            evidence.select(*_TASK, tone=pl.lit("evidence"), text=pl.Series(texts, dtype=pl.String))
        )
    return pl.concat(parts, how="vertical_relaxed")


def _evidence(measure: str, value: float) -> str:
    label = _MEASURES.get(measure, measure.removeprefix("n_").replace("_", " ").capitalize())
    if measure == "sampling_error":
        return (
            f"Sampling error: {value:.1%} of the largest effect" if value else "No sampling error"
        )
    whole = float(value).is_integer() or abs(value) >= 1000
    return f"{label}: {value:,.0f}" if whole else f"{label}: {value:.3g}"
