"""Run many methods on many checkpoints of many runs, computing nothing twice."""
