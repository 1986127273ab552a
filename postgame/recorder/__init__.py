"""Record a training run."""
