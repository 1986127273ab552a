import pytest

from tests.builders import record_run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder of two runs, each with checkpoints at 0, 200, 400 and 600."""
    folder = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate("ab"):
        record_run(folder / f"{name}.zarr", seed=seed)
    return folder
