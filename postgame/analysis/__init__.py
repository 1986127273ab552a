"""Explain recorded policies, and compare runs."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from postgame.analysis._ale import ale
    from postgame.analysis._batch.analyze import analyze
    from postgame.analysis._batch.results import load_results
    from postgame.analysis._deep_shap import deep_shap
    from postgame.analysis._diff import diff
    from postgame.analysis._importance import importance_curves
    from postgame.analysis._ipdp import ipdp
    from postgame.analysis._method import method
    from postgame.analysis._pdp import pdp
    from postgame.analysis._pdp_pair import pdp_pair
    from postgame.analysis._shap import shap
    from postgame.analysis._surrogate import surrogate
    from postgame.analysis._sweep import sweep

__all__ = [
    "ale",
    "analyze",
    "deep_shap",
    "diff",
    "importance_curves",
    "ipdp",
    "load_results",
    "method",
    "pdp",
    "pdp_pair",
    "shap",
    "surrogate",
    "sweep",
]

# A name loads on first use, from the private module of the same name unless it is listed here.
_HOMES = {
    "analyze": "_batch.analyze",
    "importance_curves": "_importance",
    "load_results": "_batch.results",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, f'_{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
