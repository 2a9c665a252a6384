"""Two workstations that share nothing with the user, and a laptop's agent that sees some of the directories."""

import contextlib
import fcntl
import os
from pathlib import Path

import pytest

import bagflow
from support.harness import PATIENCE_S, Mesh, wait_until
from support.isolation import with_hidden
from support.machines import start_away


class User:
    """Each call opens a client of its own, so that no client serves files in between."""

    def __init__(self, mesh, directory):
        self.mesh = mesh
        self.directory = directory
        directory.mkdir()
        (mesh.root / "gates").mkdir(exist_ok=True)
        self._gate = (mesh.root / "gates" / directory.name).open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        # A task that starts with this waits for `open_gate`.
        self.gated = f"flock -s 9 9< {self._gate.name}; "

    def open_gate(self):
        self._gate.close()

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
def _user_in(mesh, folder, test):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"):
            patch.setitem(os.environ, variable, mesh.env[variable])
        user = User(mesh, folder / test.name.replace("[", "-").rstrip("]")[:100])
        patch.chdir(user.directory)
        yield user
        user.open_gate()


@pytest.fixture(scope="session")
def machines(tmp_path_factory):
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("machines"))) as mesh:
        (mesh.cwd / "away").mkdir()
        start_away(mesh, 2, "--label", "place=away", slots=2)
        mesh.start("--label", "place=laptop", name="laptop", slots=2, prefix=with_hidden(mesh.cwd / "away", []))
        yield mesh


@pytest.fixture
def away(machines, request):
    """A user whose directory no agent sees."""
    with _user_in(machines, machines.cwd / "away", request.node) as user:
        yield user


@pytest.fixture
def mixed(machines, request):
    """A user whose directory the laptop's agent sees."""
    with _user_in(machines, machines.cwd, request.node) as user:
        yield user
