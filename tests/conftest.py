"""Fixtures for tests that use real agents. A failing test shows the logs of its agents."""

import contextlib
import signal

import pytest

from support.harness import Mesh

_LOG_TAIL_CHARACTERS = 6000


def pytest_configure():
    # A script's background job ignores SIGINT, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def mesh(tmp_path_factory):
    """A key and a home directory, with no agents yet."""
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("mesh"))) as mesh:
        yield mesh


@pytest.fixture(scope="session")
def standing_mesh(tmp_path_factory):
    """Three agents, a1 to a3, of two slots each. Tests share them, so leave them alive and idle."""
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("standing"))) as mesh:
        mesh.start_many(3, slots=2)
        yield mesh


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for fixture in getattr(item, "funcargs", {}).values():
            for agent in fixture.agents if isinstance(fixture, Mesh) else ():
                report.sections.append((f"log of agent {agent.name}", agent.log()[-_LOG_TAIL_CHARACTERS:]))
    return report
