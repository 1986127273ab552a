"""The most that a run may hold or claim. docs/format.md lists the same figures."""

MAX_METADATA_BYTES = 16 << 20
MAX_NESTING = 32
MAX_CHUNK_BYTES = 64 << 20
MAX_CHECKPOINT_BYTES = 1 << 30
MAX_AXES = 8
MAX_LEAVES = 1024
MAX_OBSERVATION_SIZE = 1 << 23
MAX_ACTIONS = 1 << 20
MAX_ENVS = 1 << 20
MAX_ROWS = 1 << 40
MAX_EPISODES = 1 << 27
MAX_CHECKPOINTS = 1 << 20
MAX_TENSORS = 1 << 16
