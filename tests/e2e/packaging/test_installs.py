"""bagflow works once installed, away from its checkout. This environment lends the dependencies, not an index."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.isolation import require

REPOSITORY = Path(__file__).parents[3]
OFFLINE = ["--quiet", "--no-index", "--no-build-isolation"]
CALL = "import bagflow; print(bagflow.Executor().submit(lambda: bagflow.__file__).result())"


class Installation:
    def __init__(self, mesh):
        self.root = mesh.root / "venv"
        self._mesh = mesh
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.root], check=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.root}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "bagflow" not in entry.name and entry.name != "__pycache__" and not entry.name.startswith("pip"):
                (packages / entry.name).symlink_to(entry)
        # The pip that comes with Python runs from its wheel. Debian keeps that elsewhere.
        places = [Path(sysconfig.get_path("stdlib")) / "ensurepip" / "_bundled", Path("/usr/share/python-wheels")]
        wheels = [wheel for place in places for wheel in place.glob("pip-*.whl")]
        require(wheels, "this Python comes without pip")
        self._pip = wheels[0] / "pip"

    def run(self, program, *arguments):
        command = [self.root / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=self._mesh.cwd, env=self._mesh.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pip(self, verb, *arguments):
        self.run("python", self._pip, "--isolated", verb, *OFFLINE, *arguments)


@pytest.fixture
def checkout(tmp_path):
    """A repository with the files that git would commit here, so that one which it ignores is missed."""
    require(shutil.which("git") and (REPOSITORY / ".git").exists(), "this is not a git checkout")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "--quiet", tmp_path], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--message", "test"]):
        subprocess.run([*git, f"--git-dir={tmp_path}/.git", "--work-tree=.", *command], cwd=REPOSITORY, check=True)
    subprocess.run([*git, "reset", "--quiet", "--hard"], cwd=tmp_path, check=True)
    return tmp_path


@pytest.mark.parametrize("form", ["wheel", "git URL"])
def test_an_installation_gives_the_output_of_a_serial_loop(form, checkout, mesh):
    installed = Installation(mesh)
    if form == "wheel":
        installed.pip("wheel", "--no-deps", "--wheel-dir", mesh.root, checkout)
        installed.pip("install", "--no-compile", *mesh.root.glob("bagflow-*-py3-none-any.whl"))
    else:
        installed.pip("install", "--no-compile", f"git+{checkout.as_uri()}")
    pages = sorted(shutil.copytree(checkout / "docs", mesh.cwd / "docs").glob("*.md"))
    shutil.rmtree(checkout)

    # A task ends only once tasks have started on all three agents.
    task = "touch $BAGFLOW_AGENT; until [ $(ls -d local-* | wc -l) = 3 ]; do sleep 0.05; done; cksum {}"
    output = installed.run("bagflow", "run", "--local", "3", "-j", "1", "-k", task, ":::", *pages)
    assert output == "".join(subprocess.check_output(["cksum", page], text=True) for page in pages)
    package = Path(installed.run("python", "-c", CALL).strip()).parent
    assert package.is_relative_to(installed.root)
    assert (package / "py.typed").exists()
