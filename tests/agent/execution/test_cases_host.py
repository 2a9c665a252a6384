"""What an agent's machine allows, and files between machines, through the command line and real agents."""

import os
import shutil
import time

import pytest

from support.harness import PATIENCE_S, wait_until
from support.isolation import isolated, mount_tmpfs, require_namespaces, with_hidden

THREAD_VARIABLES = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"]


@pytest.fixture
def away(mesh):
    """Starts an agent that does not share the submitter's directory."""
    require_namespaces()
    return lambda: mesh.start(prefix=with_hidden(mesh.cwd, []))


def test_default_slots_are_what_the_agent_was_given(mesh):
    mesh.start(slots=None, prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    mesh.start(slots=None, env={"SLURM_CPUS_ON_NODE": "1"})
    assert [row["slots"] for row in mesh.json("peers")] == [1, 1]


def test_thread_variables_equal_the_tasks_cores_unless_the_user_set_them(standing_mesh):
    arguments = ["--cores", 2, "--env", "MKL_NUM_THREADS=7", "-k", "printenv", "{}", ":::", *THREAD_VARIABLES]
    expected = [os.environ.get(name, "2") if name != "MKL_NUM_THREADS" else "7" for name in THREAD_VARIABLES]
    assert standing_mesh.run("run", *arguments).stdout.split() == expected


def test_a_task_sees_none_of_the_settings_that_bagflow_makes_for_grpc(mesh):
    mesh.env = {name: value for name, value in mesh.env.items() if not name.startswith("GRPC_")}
    environment = mesh.run("run", "env # {}", ":::", 1).stdout
    assert "BAGFLOW_TASK=1\n" in environment
    assert "GRPC_" not in environment


def test_tasks_get_only_the_gpus_that_the_agent_was_given(mesh):
    mesh.start(slots=4, env={"CUDA_VISIBLE_DEVICES": "2,5"})
    line = "mkdir $CUDA_VISIBLE_DEVICES && sleep 0.2 && rmdir $CUDA_VISIBLE_DEVICES && echo $CUDA_VISIBLE_DEVICES # {}"
    assert set(mesh.run("run", "--gpus", 1, "--range", "1-6", line).stdout.split()) == {"2", "5"}


@pytest.mark.parametrize("limits", ["256:256", "256:"], ids=["hard", "soft"])
def test_more_slots_than_open_files(mesh, limits):
    arguments = ["-j", 400, "--range", "1-1000", "sleep 0.2; ulimit -n # {}"]
    done = mesh.run("run", *arguments, prefix=["prlimit", f"--nofile={limits}"])
    assert done.stdout == "256\n" * 1000
    assert ("ulimit -n" in done.stderr) == (limits == "256:256")


def test_away_from_home_the_program_is_shipped_and_its_files_come_back(mesh, away):
    away()
    (mesh.cwd / "model").write_text("#!/bin/sh\necho $1 > result.$1; ls\n")
    (mesh.cwd / "model").chmod(0o755)
    done = mesh.run("run", "-k", "./model", "{}", ":::", "a", "b")
    assert done.stdout.split() == ["model", "result.a", "model", "result.b"]
    assert [(mesh.cwd / f"result.{name}").read_text() for name in "ab"] == ["a\n", "b\n"]


def test_inputs_go_out_and_outputs_come_back(mesh, away):
    mesh.start(slots=0)
    away()
    (mesh.cwd / "data").mkdir()
    for name in "ab":
        (mesh.cwd / "data" / f"{name}.txt").write_text(name * 100_000)
    arguments = ["--input", "{}", "--output", "out/{/.}.up", "tr a-z A-Z < {} > out/{/.}.up"]
    mesh.run("run", *arguments, ":::", "data/a.txt", "data/b.txt")
    assert [(mesh.cwd / "out" / f"{name}.up").read_text() for name in "ab"] == ["A" * 100_000, "B" * 100_000]


def test_a_fixed_directory_draws_the_tasks_to_the_agent_that_has_it(mesh, away):
    away()
    home = mesh.start()
    (mesh.cwd / "data").mkdir()
    done = mesh.run("run", "--workdir", mesh.cwd / "data", "--range", "1-4", "echo $BAGFLOW_AGENT $PWD # {}")
    assert done.stdout == f"{home.name} {mesh.cwd / 'data'}\n" * 4


def test_a_missing_output_and_a_missing_input_are_named(standing_mesh, tmp_path):
    done = standing_mesh.run("run", "--output", "out{}.txt", "true", ":::", 1, cwd=tmp_path, status=1)
    assert "out1.txt" in done.stderr
    done = standing_mesh.run("run", "--input", "absent.txt", "true", ":::", 1, cwd=tmp_path, status=2)
    assert "absent.txt" in done.stderr


@isolated()
def test_tasks_avoid_an_agent_with_too_little_room_for_their_input(mesh):
    (mesh.cwd / "big").write_bytes(bytes(10_000_000))
    mesh.start(slots=0)
    mount_tmpfs(mesh.root / "a2.state", "16m")
    cramped = mesh.start()
    arguments = ["run", "--input", "big", "--range", "1-4", "test -s big && echo $BAGFLOW_AGENT # {}"]
    assert f"too little room for the inputs in {cramped.state_dir}" in mesh.run(*arguments, status=1).stderr
    roomy = mesh.start()
    assert mesh.run(*arguments).stdout.split() == [roomy.name] * 4


@isolated()
def test_an_output_arrives_whole_though_its_agent_is_killed_while_returning_it(mesh):
    size = 200_000_000
    keeper = mesh.start(slots=0)
    worker = mesh.start()
    run = mesh.spawn("run", "--output", "big", "head -c {} /dev/zero > big", ":::", size)
    arriving = keeper.state_dir / "blobs" / "partial"
    while not any(arriving.iterdir()):  # closely watched, since the transfer takes only a second
        assert run.poll() is None
        time.sleep(0.005)
    worker.kill()
    mesh.start()
    output = mesh.cwd / "big"
    assert wait_until(lambda: output.exists() and [output.stat().st_size]) == [size]
    assert run.wait(PATIENCE_S) == 0
    assert output.read_bytes() == bytes(size)
    mesh.close()
    shutil.rmtree(mesh.root)
