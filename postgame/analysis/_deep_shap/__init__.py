"""Deep SHAP on a checkpoint's graph, the checks on it, and its tables."""

from postgame.analysis._deep_shap.explain import DeepSHAPResult, deep_shap

__all__ = ["DeepSHAPResult", "deep_shap"]
