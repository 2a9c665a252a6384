import contextlib
import logging
import os
import time
from pathlib import Path

import pytest

import bagflow
from support.harness import Mesh
from support.isolation import require_namespaces, with_hidden


class Project:
    """A user's directory, from which bags of one name are submitted."""

    def __init__(self, client, directory, caplog):
        self.directory = directory
        self.name = os.urandom(6).hex()
        self.bag = None
        self.notes = []
        self._client, self._caplog = client, caplog

    def write(self, path, text):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)

    def run(self, command, values, **options):
        """Returns the values of the tasks that ran, and were not reused."""
        self._caplog.clear()
        began_unix_s = time.time()
        self.bag = self._client.submit(command, values, name=self.name, **options)
        self.notes = list(self._caplog.messages)
        status = self.bag.wait()
        assert status.succeeded == len(values), self.bag.output(stderr=True)
        self.bag.fetch()
        return [values[result.task - 1] for result in self.bag.results() if result.started > began_unix_s]

    @property
    def output(self):
        return self.bag.output().decode()

    @property
    def blamed(self):
        """The paths that the last submission gave as its reasons to run tasks again."""
        return next((note.rpartition(": ")[2] for note in self.notes if note.startswith("changed since")), "")


@pytest.fixture(scope="session")
def distant_mesh(tmp_path_factory):
    """Two agents that do not see `cwd`."""
    require_namespaces()
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("distant"))) as mesh:
        mesh.start_many(2, prefix=with_hidden(mesh.cwd, []))
        yield mesh


@pytest.fixture
def project_on(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "bagflow")
    with contextlib.ExitStack() as stack:

        def enter(mesh):
            directory = mesh.cwd / os.urandom(6).hex() / "project"
            directory.mkdir(parents=True)
            monkeypatch.chdir(directory)
            return Project(stack.enter_context(bagflow.Client(mesh.address, key_file=mesh.key_file)), directory, caplog)

        yield enter


@pytest.fixture(params=["standing_mesh", "distant_mesh"], ids=["shared", "mirrored"])
def project(request, project_on):
    return project_on(request.getfixturevalue(request.param))


@pytest.fixture
def shared_project(standing_mesh, project_on):
    return project_on(standing_mesh)
