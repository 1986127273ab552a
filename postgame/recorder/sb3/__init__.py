"""Record Stable-Baselines3 training with one callback."""

from postgame.recorder.sb3.callback import RecordCallback

__all__ = ["RecordCallback"]
