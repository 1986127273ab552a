"""What the final policy does: the actions that it takes, and whether a tree can stand for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import polars as pl

from postgame.analysis._summary.history import Finding, listed

TABLES = ("deep_shap_outputs", "choices", "surrogate_tree")
_ONE_ACTION, _RARE = 0.98, 0.05
_TREES = {"linear": "linear model tree", "cart": "CART tree"}
_LAST = pl.col("step") == pl.col("step").max()


def behaviour(tables: Mapping[str, pl.DataFrame]) -> Iterator[Finding]:
    """Findings from one run's rows of `TABLES`."""
    for name in [name for name in ("choices", "deep_shap_outputs") if name in tables][:1]:
        yield from _choices(tables[name].drop_nulls("chosen").filter(_LAST))
    if "surrogate_tree" in tables:
        trees = tables["surrogate_tree"].filter(_LAST).unique("kind", maintain_order=True)
        for kind, n_leaves, verdict, step in trees["kind", "n_leaves", "verdict", "step"].rows():
            size = f"{n_leaves} {'leaf' if n_leaves == 1 else 'leaves'}"
            yield Finding("surrogate", f"The {_TREES[kind]}, with {size}, is {verdict}.", step)


def _choices(outputs: pl.DataFrame) -> Iterator[Finding]:
    ranked = outputs.unique("output", maintain_order=True)
    ranked = ranked.sort("chosen", descending=True, maintain_order=True)
    if not len(ranked):
        return
    action, share, step = ranked["output", "chosen", "step"].row(0)
    common = ranked.filter(pl.col("chosen") >= min(_RARE, share))["output", "chosen"].rows()
    named = listed(f"{name} ({part:.0%})" for name, part in common)
    yield Finding("chooses", f"At step {step:,} the greedy policy chooses {named}.", step)
    if share >= _ONE_ACTION:
        yield Finding(
            "warning",
            f"At step {step:,} {action} is the best action in {share:.0%} of sampled states. The "
            "attributions show what moves the outputs, but not what makes the agent choose.",
            step,
        )
