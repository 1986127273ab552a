import warnings

import pytest

from postgame import PostgameWarning


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", PostgameWarning)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.zarr"
