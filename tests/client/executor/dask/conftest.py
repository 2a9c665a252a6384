import dask
import pytest


@pytest.fixture(scope="package")
def pool(connect):
    """Two workers at a time, and the same for all tests, as each takes seconds to import Dask and pandas."""
    with connect(max_workers=2) as pool:
        yield pool


@pytest.fixture
def on_the_mesh(pool):
    with dask.config.set(scheduler=pool.get):
        yield
