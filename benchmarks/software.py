"""How long a call that needs NumPy, SciPy and pandas takes on an agent that has only bagflow, beside `pip install`.

    python -m pip download --dest wheels numpy scipy pandas
    python benchmarks/software.py wheels

Each round has pip install the wheels into a new environment, which is then the client's. A time is that of a whole
script, from its start to its exit. The prepared agent sees that environment, and so copies nothing.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from measuring import fresh_mesh, summary, with_hidden
from support.environments import VirtualEnvironment

PACKAGES = ("numpy", "scipy", "pandas")
SCRIPT = """
import sys, bagflow, model
with bagflow.Executor(require={"kind": sys.argv[1]}) as pool:
    print(pool.submit(model.work).result())
"""
MODULE = """
def work():
    import numpy, pandas, scipy.linalg
    return float(pandas.Series(numpy.diag(scipy.linalg.inv(numpy.eye(3)))).sum()) + {}
"""


def seconds_of(command, **keywords):
    began = time.monotonic()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **keywords).stdout
    return time.monotonic() - began, output


def measure(wheels):
    """Yields a figure's name and its value."""
    with fresh_mesh() as mesh:
        user = VirtualEnvironment(mesh.cwd / ".venv")
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", user.python, "install", "--quiet", "--no-index"]
        yield "pip install from local wheels, s", seconds_of([*pip, "--find-links", wheels, *PACKAGES])[0]
        user.with_bagflow()
        bare = VirtualEnvironment(mesh.root / "bare").with_bagflow()
        agent = mesh.start("--label", "kind=bare", prefix=with_hidden(mesh.cwd, bare.as_python()))
        mesh.start("--label", "kind=prepared", prefix=user.as_python())
        (mesh.cwd / "script.py").write_text(SCRIPT)
        (mesh.cwd / "model.py").write_text(MODULE.format(0))

        def call(kind, expected):
            environment = mesh.env | {"BAGFLOW_CONNECT": agent.address}
            seconds, output = seconds_of([user.python, "script.py", kind], cwd=mesh.cwd, env=environment)
            assert float(output) == expected, output
            return seconds

        def stored():
            return {(path, path.stat().st_ino) for path in (agent.state_dir / "software" / "packages").iterdir()}

        call("prepared", 3)  # so that the client's own bytecode is compiled
        yield "on a prepared agent, s", call("prepared", 3)
        yield "first call on a bare agent, s", call("bare", 3)
        first = stored()
        yield "the same again, s", call("bare", 3)
        (mesh.cwd / "model.py").write_text(MODULE.format(10))
        yield "after editing the user's module, s", call("bare", 13)
        yield "packages that moved after the first call", len(stored() - first)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path, help="a directory with those wheels and their dependencies")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    figures = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, value in measure(arguments.wheels.absolute()):
            figures[name].append(value)
    for name, values in figures.items():
        print(f"{name:45}{summary(values)}")


if __name__ == "__main__":
    main()
