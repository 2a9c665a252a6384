"""An agent's state directory is full, and its tasks print more than fits in a message."""

import contextlib
import os
import subprocess
import sys

from support.harness import wait_until
from support.isolation import isolated

PRINTS = "head -c 200000 /dev/zero # {}"
CALLS = """
import bagflow
with bagflow.Executor() as pool:
    assert [len(value) for value in pool.map(bytes, [200_000] * 12)] == [200_000] * 12
"""


def start_on_full_disk(mesh, name, spare_bytes=0):
    state_dir = mesh.root / f"{name}.state"
    state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", state_dir], check=True)
    agent = mesh.start(name=name)
    with contextlib.suppress(OSError), (state_dir / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
    os.truncate(state_dir / "ballast", (state_dir / "ballast").stat().st_size - spare_bytes)
    return agent


@isolated()
def test_it_pauses_itself_and_all_succeed_elsewhere(mesh):
    mesh.start_many(2)
    full = start_on_full_disk(mesh, "full")
    assert len(mesh.run("run", "--range", "1-60", f"sleep 0.05; {PRINTS}").stdout) == 60 * 200_000
    assert "too little room" in full.log()
    mesh.run("run", "--range", "1-12", "--output", "out{}", "head -c 200000 /dev/zero > out{}")
    assert [path.stat().st_size for path in mesh.cwd.glob("out*")] == [200_000] * 12
    subprocess.run([sys.executable, "-c", CALLS], env=mesh.env | {"BAGFLOW_CONNECT": mesh.address}, check=True)


@isolated()
def test_a_lone_worker_says_why_it_waits_and_goes_on_once_there_is_room(mesh):
    mesh.start(slots=0)
    full = start_on_full_disk(mesh, "full")
    with (mesh.root / "said").open("w") as said:
        client = mesh.spawn("run", "--range", "1-3", PRINTS, stderr=said)
    wait_until(lambda: "too little room" in (mesh.root / "said").read_text(), "an explanation")
    (full.state_dir / "ballast").unlink()
    assert len(client.communicate()[0]) == 3 * 200_000
    assert client.returncode == 0


@isolated()
def test_a_file_that_was_cut_short_there_is_no_success(mesh):
    mesh.start()
    full = start_on_full_disk(mesh, "full", spare_bytes=500_000)
    line = "sleep 0.2; head -c 2000000 /dev/zero > p{} 2> /dev/null; echo done"
    mesh.run("run", "--range", "1-8", "--output", "p{}", line)
    assert [path.stat().st_size for path in mesh.cwd.glob("p*")] == [2_000_000] * 8
    assert "too little room" in full.log()
