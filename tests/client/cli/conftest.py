import copy

import pytest


@pytest.fixture
def shared(standing_mesh, tmp_path):
    """The standing mesh, with commands running in a directory of this test's own."""
    view = copy.copy(standing_mesh)
    view.cwd = tmp_path
    return view
