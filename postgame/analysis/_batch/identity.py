"""Digests that say whether a run still holds the data that a result came from."""

from __future__ import annotations

import hashlib
import json

from postgame.run.run import Run


def digest(*parts: object) -> str:
    """A short name for JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def lineage(run: Run) -> str:
    """Stays the same while a run only grows."""
    return digest(run.id, [resume.id for resume in run.store.commit.resumes])


def extent(run: Run) -> str:
    """Changes with anything that is added to a run."""
    checkpoints = run.fingerprint() if run.checkpoints else None
    return digest(lineage(run), checkpoints, sorted(run.store.commit.rows.items()), run.finished)


def fingerprints(run: Run) -> dict[int | None, str]:
    """The data behind each checkpoint by its step, and under None all of the run."""
    return {step: run.fingerprint(step) for step in run.checkpoint_steps} | {None: extent(run)}
