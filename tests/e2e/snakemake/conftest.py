"""A user who has Snakemake, and agents that have neither that nor the user's files."""

import contextlib
import itertools
import subprocess
import textwrap

import pytest

from support.environments import VirtualEnvironment
from support.harness import PATIENCE_S, Mesh
from support.isolation import require_namespaces, with_hidden


class User:
    def __init__(self, mesh):
        self.mesh = mesh
        self.top = mesh.root / "user"
        self.environment = VirtualEnvironment(self.top / "venv").with_bagflow().with_packages("snakemake", "pytest")
        self._bare = VirtualEnvironment(mesh.root / "bare").with_bagflow()
        self._numbers = itertools.count()
        self._processes = []

    def start_agent(self, name, *options, wrapper=(), **keywords):
        require_namespaces()
        prefix = with_hidden(self.top, [*wrapper, *self._bare.as_python()])
        return self.mesh.start("--label", f"name={name}", *options, name=name, prefix=prefix, **keywords)

    def new_folder(self, snakefile=None):
        folder = self.top / f"folder {next(self._numbers)}"
        folder.mkdir()
        if snakefile:
            (folder / "Snakefile").write_text(textwrap.dedent(snakefile))
        return folder

    def on(self, agent):
        """Snakemake's options for running on that agent."""
        mesh = ["--bagflow-connect", self.mesh.address, "--bagflow-require", f"name={agent}"]
        return ["--executor", "bagflow", "--jobs", "8", *mesh]

    def spawn(self, folder, *arguments, env=None):
        """Starts Snakemake, with its standard error in `folder`.stderr."""
        with folder.with_suffix(".stderr").open("w") as stderr:
            self._processes.append(
                subprocess.Popen(
                    [self.environment.python, "-P", "-m", "snakemake", "--scheduler", "greedy", *arguments],
                    cwd=folder,
                    env=self.mesh.env | (env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    text=True,
                )
            )
        return self._processes[-1]

    def stderr(self, folder):
        return folder.with_suffix(".stderr").read_text()

    def run(self, folder, *arguments, status=0, env=None):
        process = self.spawn(folder, *arguments, env=env)
        stdout, _ = process.communicate(timeout=2 * PATIENCE_S)
        assert process.returncode == status, self.stderr(folder)
        return subprocess.CompletedProcess(process.args, status, stdout, self.stderr(folder))

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
        self.mesh.close()


@pytest.fixture(scope="session")
def user(tmp_path_factory):
    """Their mesh has one agent, `far`, with two slots and a GPU. Tests that add an agent stop it again."""
    with contextlib.closing(User(Mesh(tmp_path_factory.mktemp("snakemake")))) as user:
        user.start_agent("far", slots=2, env={"CUDA_VISIBLE_DEVICES": "7"})
        yield user
