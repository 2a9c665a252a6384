import json
import os
import subprocess
import sys
import textwrap

import pytest

from support.harness import PATIENCE_S

# `stamp` returns something new each time that it runs, so a result that is as before was reused.
PRELUDE = """\
import json, os, sys, bagflow
def stamp():
    return os.urandom(8).hex()
def show(results):
    print("results:", json.dumps(results), flush=True)
"""


class Study:
    """A user's directory with a script that is run, edited and run again under one name."""

    def __init__(self, mesh):
        self.mesh = mesh
        self.name = os.urandom(6).hex()
        self.directory = mesh.cwd / self.name
        self.directory.mkdir()
        self.env = mesh.env | ({"BAGFLOW_CONNECT": mesh.address} if mesh.address else {})
        self.results = {}
        self.stdout = self.stderr = ""
        self._processes = []

    def write(self, path, text):
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / path).write_text(textwrap.dedent(text))

    def install(self, package, files, version="1"):
        site = f"../{self.name}-lib/site-packages"
        for name, text in files.items():
            self.write(f"{site}/{package}/{name}", text)
        self.write(f"{site}/{package}.dist-info/METADATA", f"Name: {package}\nVersion: {version}\n")
        self.write(f"{site}/{package}.dist-info/RECORD", "".join(f"{package}/{name},,\n" for name in files))
        self.env["PYTHONPATH"] = str((self.directory / site).resolve())

    def write_script(self, text):
        self.write("script.py", f"{PRELUDE}NAME = {self.name!r}\n{textwrap.dedent(text)}")

    def edit(self, path, old, new):
        text = (self.directory / path).read_text()
        assert old in text
        (self.directory / path).write_text(text.replace(old, new))

    def spawn(self, *arguments, **env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "script.py", *arguments]
        for compiled in self.directory.parent.glob(f"{self.name}*/**/*.pyc"):
            compiled.unlink()  # Python would miss an edit that kept a file's size and second
        self._processes.append(subprocess.Popen(command, cwd=self.directory, env=self.env | env, text=True, **pipes))
        return self._processes[-1]

    def run(self, *arguments, status=0, **env):
        """Returns the keys of the results that differ from the last run's."""
        process = self.spawn(*arguments, **env)
        self.stdout, self.stderr = process.communicate(timeout=3 * PATIENCE_S)
        assert process.returncode == status, self.stderr
        before, self.results = self.results, json.loads(self.stdout.partition("results:")[2] or "{}")
        return {key for key, value in self.results.items() if before.get(key) != value}

    def close(self):
        for process in self._processes:
            with process:
                process.kill()


@pytest.fixture
def study_on():
    studies = []
    yield lambda mesh: studies.append(Study(mesh)) or studies[-1]
    for study in studies:
        study.close()


@pytest.fixture
def study(study_on, standing_mesh):
    return study_on(standing_mesh)


@pytest.fixture(params=["standing_mesh", "distant_mesh"], ids=["shared", "mirrored"])
def any_study(study_on, request):
    return study_on(request.getfixturevalue(request.param))
