"""Compare runs across the levels of one setting."""

from postgame.analysis._sweep.compare import sweep

__all__ = ["sweep"]
