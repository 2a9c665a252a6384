import contextlib
import itertools

import pytest

from support.harness import Mesh
from support.isolation import require_namespaces, with_hidden
from support.machines import UNPRIVILEGED, WITHOUT_NAMESPACES

_numbers = itertools.count()


def _far_mesh(tmp_path_factory, *prefixes):
    """Agents that see nothing under `mesh.away`."""
    require_namespaces()
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("far"))) as mesh:
        mesh.away = mesh.cwd
        for prefix in prefixes:
            mesh.start(prefix=with_hidden(mesh.away, prefix))
        yield mesh


def _in_new_directory(mesh):
    mesh.cwd = mesh.away / str(next(_numbers)) / "project"
    mesh.cwd.mkdir(parents=True)
    return mesh


@pytest.fixture(scope="session")
def far_agents(tmp_path_factory):
    yield from _far_mesh(tmp_path_factory, [], UNPRIVILEGED)


@pytest.fixture(scope="session")
def bare_agent(tmp_path_factory):
    yield from _far_mesh(tmp_path_factory, WITHOUT_NAMESPACES)


@pytest.fixture
def far(far_agents):
    """Two agents of one slot, one of them an ordinary user's, that see neither a new directory nor its parent."""
    return _in_new_directory(far_agents)


@pytest.fixture
def bare(bare_agent):
    """One such agent, on a machine that allows no namespaces."""
    return _in_new_directory(bare_agent)


@pytest.fixture(params=["far", "bare"])
def anywhere(request):
    return request.getfixturevalue(request.param)
