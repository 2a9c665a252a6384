"""Functions that these tests submit are local ones, which travel by value; scripts cover the rest."""

import contextlib
import subprocess
import sys
import textwrap

import pytest

import bagflow
from support.harness import PATIENCE_S


@pytest.fixture(scope="session")
def connect(standing_mesh):
    """Makes an Executor on the standing mesh, which has six slots."""
    return lambda **options: bagflow.Executor(standing_mesh.address, key_file=standing_mesh.key_file, **options)


@pytest.fixture(scope="module")
def pool(connect):
    with connect() as pool:
        yield pool


class Scripts:
    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def write(self, name, source):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def spawn(self, mesh, source, *arguments, env=None, python=sys.executable):
        """Starts a script, on the mesh if that has agents and otherwise on temporary ones."""
        self.write("script.py", source)
        self.processes.append(
            subprocess.Popen(
                [python, "script.py", *arguments],
                cwd=self.directory,
                env=mesh.env | ({"BAGFLOW_CONNECT": mesh.address} if mesh.address else {}) | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return self.processes[-1]

    def run(self, *arguments, **keywords):
        """Returns its standard output. It must succeed, and say nothing on standard error."""
        process = self.spawn(*arguments, **keywords)
        stdout, stderr = process.communicate(timeout=2 * PATIENCE_S)
        assert (process.returncode, stderr) == (0, ""), stderr
        return stdout

    def close(self):
        for process in self.processes:
            with process:
                process.kill()


@pytest.fixture
def scripts(tmp_path):
    (tmp_path / "project").mkdir()
    with contextlib.closing(Scripts(tmp_path / "project")) as scripts:
        yield scripts


class Gate:
    """`hold` is a call that says that it has started, and lasts until the gate opens."""

    def __init__(self, directory):
        self._directory = directory

        def hold(name):
            import os
            import time

            (directory / f"{name}.{os.environ['BAGFLOW_AGENT']}.{os.getpid()}.started").touch()
            while not (directory / "open").exists():
                time.sleep(0.02)
            return name

        self.hold = hold

    def started(self):
        """(name, agent, pid) of each start so far."""
        return [tuple(path.name.split(".")[:3]) for path in self._directory.glob("*.started")]

    def open(self):
        (self._directory / "open").touch()


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").mkdir()
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
