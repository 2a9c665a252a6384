"""A laptop's agent that shares the user's directory, and two workstations that do not."""

import contextlib
import os
from pathlib import Path

import pytest

import bagflow
from support.harness import PATIENCE_S, Mesh, wait_until
from support.machines import start_away


class User:
    """Each call opens a client of its own, so that no client serves files in between."""

    def __init__(self, mesh, name):
        self.mesh = mesh
        self.directory = mesh.cwd / name
        self._gate = mesh.root / "gates" / name
        self.directory.mkdir()
        self._gate.parent.mkdir(exist_ok=True)
        # A task that starts with this waits for `open_gate`.
        self.gated = f"until test -e {self._gate}; do sleep 0.02; done; "

    def open_gate(self):
        self._gate.touch()

    def write(self, files):
        for path, text in files.items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)

    def files(self, directory="."):
        paths = (path for path in Path(directory).rglob("*") if path.is_file())
        return {str(path.relative_to(directory)): path.read_text() for path in paths}

    @contextlib.contextmanager
    def bag(self, bag):
        with bagflow.Client(self.mesh.address) as client:
            yield client.bag(bag)

    def submit(self, command, values=None, *, on="away", name=None, **options):
        with bagflow.Client(self.mesh.address) as client:
            name = name and f"{self.directory.name}-{name}"
            return client.submit(command, values, name=name, require={"place": on}, **options).id

    def wait(self, bag):
        with self.bag(bag) as found:
            return found.wait(PATIENCE_S)

    def ended(self, bag):
        """Its results. Unlike `wait`, this neither serves nor brings any file."""
        with self.bag(bag) as found:
            wait_until(lambda: found.status().state != "running", f"the end of {bag}")
            return list(found.results())

    def output(self, bag):
        results = self.ended(bag)
        with self.bag(bag) as found:
            assert all(result.state == "succeeded" for result in results), (results, found.output(stderr=True))
            return found.output().decode()

    def reused(self, bag):
        results = self.ended(bag)
        with self.bag(bag) as found:
            have_run = {timing.task for timing in found.trace()}
        return [result.task not in have_run for result in results]


@contextlib.contextmanager
def _user_of(mesh, name):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
            patch.setitem(os.environ, variable, mesh.env[variable])
        user = User(mesh, name)
        patch.chdir(user.directory)
        yield user


@pytest.fixture(scope="session")
def workstations(tmp_path_factory):
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("workstations"))) as mesh:
        start_away(mesh, 2, "--label", "place=away", slots=2)
        yield mesh


@pytest.fixture(scope="session")
def mixed_mesh(tmp_path_factory):
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("mixed"))) as mesh:
        start_away(mesh, 1, "--label", "place=away", slots=2)
        mesh.start("--label", "place=laptop", name="laptop", slots=2)
        yield mesh


@pytest.fixture
def away(workstations, request):
    """A user whose directory no agent sees."""
    with _user_of(workstations, request.node.name.replace("[", "-").rstrip("]")[:100]) as user:
        yield user


@pytest.fixture
def mixed(mixed_mesh, request):
    with _user_of(mixed_mesh, request.node.name.replace("[", "-").rstrip("]")[:100]) as user:
        yield user


@pytest.fixture
def user(mesh):
    """The user of a mesh that the test starts itself."""
    with _user_of(mesh, "work") as user:
        yield user
