"""Scripts use multiprocessing beside bagflow."""

import subprocess
import sys

from support.harness import PATIENCE_S

SCRIPT = """
import multiprocessing, time, bagflow

def attempt(action):
    try:
        action()
    except bagflow.Error as error:
        print("spawn" in str(error), flush=True)

def exit_code_of(action):
    child = multiprocessing.get_context("fork").Process(target=attempt, args=(action,))
    child.start()
    child.join()
    return child.exitcode

with bagflow.Executor() as pool, bagflow.Client() as client:
    pool.submit(abs, -1).result()
    assert [exit_code_of(lambda: time.sleep(0.05)) for _ in range(12)] == [0] * 12
    for action in (lambda: pool.submit(abs, -1), client.peers, bagflow.Executor, bagflow.Client):
        assert exit_code_of(action) == 0
    print(pool.submit(abs, -2).result())
"""


def test_a_forked_child_lives_is_told_that_it_cannot_use_bagflow_and_spares_its_parent(mesh):
    mesh.start()
    env = mesh.env | {"BAGFLOW_CONNECT": mesh.address}
    script = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(script, cwd=mesh.cwd, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 4 + ["2"]), done.stderr
