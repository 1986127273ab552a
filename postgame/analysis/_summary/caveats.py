"""The warnings that apply to a run's explanations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import polars as pl

from postgame.analysis._summary.history import METHOD_NAMES, PREFERRED, Finding, listed

TABLES = ("agreement", "off_data", "evidence", "warnings", "tasks")
_LOW_OVERLAP = 0.7
_LAST = pl.col("step") == pl.col("step").max()


def caveats(tables: Mapping[str, pl.DataFrame]) -> Iterator[Finding]:
    """Warnings from one run's rows of `TABLES` and of ``method_agreement``."""
    for name, check in (
        ("tasks", _failures),
        ("agreement", _wrong_head),
        ("off_data", _off_data),
        ("method_agreement", _disagreement),
        ("evidence", _deletion),
        ("warnings", _issued),
    ):
        if name in tables:
            for text, step in check(tables[name]):
                yield Finding("warning", text, step)


def _failures(tasks: pl.DataFrame) -> Iterator[tuple[str, int]]:
    failed = tasks.filter(status="failed").sort("step", maintain_order=True)
    if len(failed):
        first = failed.row(0, named=True)
        yield (
            f"{len(failed)} of {len(tasks)} tasks failed, first {first['method']} at step "
            f"{first['step']:,}: {first['message']}",
            first["step"],
        )


def _wrong_head(agreement: pl.DataFrame) -> Iterator[tuple[str, int]]:
    warned = agreement.drop_nulls("warning")
    if len(warned):
        step, warning = warned.select("step", "warning").row(-1)
        yield (
            f"At {len(warned)} of {len(agreement)} checkpoints, last at step {step:,}: {warning}",
            step,
        )


def _off_data(table: pl.DataFrame) -> Iterator[tuple[str, int]]:
    flagged = (
        table.filter(_LAST).filter("flagged").sort("share", descending=True, maintain_order=True)
    )
    if len(flagged):
        methods = sorted({METHOD_NAMES.get(name, name) for name in flagged["method"]})
        features = listed(flagged["feature"].unique(maintain_order=True))
        yield (
            f"Correlated features: varying {features} "
            f"alone gives states unlike the recorded ones (up to {flagged['share'][0]:.0%} of "
            f"them). {listed(methods)} can mislead there; ALE stays near the data.",
            flagged["step"][0],
        )


def _disagreement(table: pl.DataFrame) -> Iterator[tuple[str, int]]:
    known = table.filter(pl.col("method_a").is_in(PREFERRED), pl.col("method_b").is_in(PREFERRED))
    worst = known.filter(_LAST).filter(pl.col("overlap") < _LOW_OVERLAP).sort("overlap").head(1)
    for a, b, overlap, step in worst.select("method_a", "method_b", "overlap", "step").iter_rows():
        yield (
            f"{METHOD_NAMES[a]} and {METHOD_NAMES[b]} disagree at step {step:,}: they give only "
            f"{overlap:.0%} of the importance to the same features. Interactions, correlated "
            "features and rare extreme states all do this, so do not lean on one ranking.",
            step,
        )


def _deletion(evidence: pl.DataFrame) -> Iterator[tuple[str, int]]:
    leads = evidence.filter(measure="deletion_lead_low", method="shap").filter(_LAST)
    for step in leads.filter(pl.col("value") <= 0)["step"].head(1):
        yield (
            f"At step {step:,}, removing features in the order of their SHAP values does not "
            "clearly move the output faster than a random order, so that order says little.",
            step,
        )


def _issued(warnings: pl.DataFrame) -> Iterator[tuple[str, int]]:
    counted = warnings.with_columns(n=pl.col("step").n_unique().over("method"))
    latest = counted.filter(_LAST.over("method")).unique("message", maintain_order=True)
    for message, step, method, n in latest["message", "step", "method", "n"].rows():
        others = f" ({method} warned at {n} checkpoints)" if n > 1 else ""
        yield f"At step {step:,}{others}: {message}", step
