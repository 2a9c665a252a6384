"""Tasks that record their own starts and wait at a gate that the test opens, so that no test depends on timing."""

from collections import Counter

from support.harness import wait_until

# All but the first {0} tasks to start wait until the file `open` exists. By number, gated ones could fill every slot.
GATED = (
    "echo {{}} >> starts; turn=$(grep -nxm1 $BAGFLOW_TASK starts | cut -d: -f1); "
    "while [ $turn -gt {0} ] && [ ! -e open ]; do sleep 0.1; done; echo out{{}}"
)


def starts(mesh):
    path = mesh.cwd / "starts"
    return Counter(map(int, path.read_text().split())) if path.exists() else Counter()


def open_gate(mesh):
    (mesh.cwd / "open").touch()


def status(mesh, bag, **keywords):
    return mesh.json("status", bag, **keywords)[0]


def outputs(count):
    return "".join(f"out{task}\n" for task in range(1, count + 1))


def written(mesh, name):
    path = mesh.cwd / name
    return wait_until(lambda: path.exists() and path.read_text().strip(), f"the file {name}")
