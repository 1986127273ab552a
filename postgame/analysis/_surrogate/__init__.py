"""Trees that stand in for a policy."""

from postgame.analysis._surrogate.distil import surrogate

__all__ = ["surrogate"]
