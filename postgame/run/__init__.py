"""Read a recorded run."""
