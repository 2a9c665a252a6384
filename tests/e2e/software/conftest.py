"""A user whose environment, project and editable packages no agent can see, and agents that have only bagflow."""

import contextlib
import os
import subprocess
import textwrap

import pytest

from support.environments import NATIVE_TAG, VirtualEnvironment, compiled_package, write_files
from support.harness import PATIENCE_S, Mesh
from support.isolation import require_namespaces, with_hidden
from support.machines import WITHOUT_NAMESPACES

FINDER = """\
import importlib.util, sys
MAPPING = {{'hooked': '{path}'}}
class Finder:
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py')
def install():
    sys.meta_path.append(Finder)
"""


class Lab:
    """Agents `far`, with user namespaces, and `poor`, without. Theirs has another version of the package `tiny`."""

    def __init__(self, mesh):
        self.mesh = mesh
        self.top = mesh.root / "user"
        mesh.cwd = self.top / "project"
        mesh.cwd.mkdir(parents=True)
        self.user = VirtualEnvironment(mesh.cwd / ".venv").with_bagflow()
        self.bare = VirtualEnvironment(mesh.root / "bare").with_bagflow()
        self.bare.install("tiny", "0.1", {"tiny/__init__.py": "VERSION = 'the agents'\n"})
        self.bare.install("agents_only", "1", {"agents_only.py": ""})
        self._install()

    def start(self, name, wrapper=(), **keywords):
        prefix = with_hidden(self.top, [*wrapper, *self.bare.as_python()])
        return self.mesh.start("--label", f"name={name}", name=name, prefix=prefix, **keywords)

    def python(self, script, *arguments, environment=None):
        """Runs a script at home, where `pool(agent)` makes an Executor for that agent."""
        preamble = "import bagflow\ndef pool(agent, **more): return bagflow.Executor(require={'name': agent}, **more)\n"
        (self.mesh.cwd / "script.py").write_text(preamble + textwrap.dedent(script))
        done = subprocess.run(
            [(environment or self.user).python, "script.py", *arguments],
            cwd=self.mesh.cwd,
            env=self.mesh.env | {"BAGFLOW_CONNECT": self.mesh.address},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, done.stderr
        return done

    def run(self, command, agent, *arguments, environment=None, **keywords):
        """`bagflow run` or `submit` on one agent, with an environment active."""
        variables = (environment or self.user).activated(self.mesh.env)
        return self.mesh.run(command, "--require", f"name={agent}", *arguments, env=variables, **keywords)

    def stored(self, agent):
        """The paths of the files in an agent's packages, each with its inode."""
        packages = self.mesh.agent(agent).state_dir / "software" / "packages"
        files = (os.path.join(folder, name) for folder, _, names in os.walk(packages) for name in names)
        return {path: os.stat(path).st_ino for path in files}

    def files_with_the_secret(self):
        """The agents' files that hold `hunter2`. Ledgers keep command lines, so no test may spell it in one."""
        found, read = [], set()  # every replica links to the same files
        for agent in self.mesh.agents:
            for folder, _, names in os.walk(agent.state_dir):
                for path in (os.path.join(folder, name) for name in names if "/work/" not in folder):
                    if os.path.isfile(path) and not os.path.islink(path):
                        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                            inode = os.fstat(file.fileno()).st_ino
                            if inode not in read and b"hunter2" in file.read():
                                found.append(path)
                            read.add(inode)
        return found

    def _install(self):
        user = self.user
        script = f"#!{user.python}\nimport tiny\ntiny.main()\n"
        tiny = "VERSION = 'the users'\ndef main(): print('tiny', VERSION)\n"
        files = {"tiny/__init__.py": tiny, "../../../bin/tiny": script}
        user.install("tiny", "2.0", files, entry_points="[console_scripts]\ntiny = tiny:main\n")
        user.install("fast", "1.0", compiled_package("fast", 42), tag=NATIVE_TAG)
        user.install("plugin", "1.0", {"plugin.py": "NAME = 'plugged'\n"}, entry_points="[lab]\nfirst = plugin:NAME\n")
        user.install("space_a", "1.0", {"space/a.py": "A = 1\n"})
        user.install("space_b", "1.0", {"space/b.py": "B = 2\n"})
        user.install("tables", "1.0", {"../../../share/tables/t.txt": "a table"})
        user.install("early", "1.0", {"early.pth": "import early\n", "early.py": ""})
        write_files(self.top, {"lib/src/mine/__init__.py": "WORD = 'first'\n", "lib/src/mine/data.txt": "my data"})
        user.install("mine", "0", {"__editable__.mine.pth": f"{self.top}/lib/src\n"})
        write_files(self.top, {"other/hooked/__init__.py": "WORD = 'hooked'\n"})
        hook = {
            "__editable___hooked_finder.py": FINDER.format(path=self.top / "other" / "hooked"),
            "__editable__.hooked.pth": "import __editable___hooked_finder; __editable___hooked_finder.install()\n",
        }
        user.install("hooked", "0", hook)
        secrets = ["pip.conf", "bin/postactivate", user.site / "mine-0.dist-info" / "direct_url.json"]
        write_files(user.prefix, dict.fromkeys(secrets, "https://me:hunter2@example.invalid"))


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    require_namespaces()
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("lab"))) as mesh:
        lab = Lab(mesh)
        lab.start("far")
        lab.start("poor", WITHOUT_NAMESPACES)
        yield lab
