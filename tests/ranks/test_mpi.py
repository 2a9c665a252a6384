"""MPICH and Open MPI, in a network of their own, since they listen on every interface."""

import os

import pytest

from isolation import isolated
from mpi_builds import EXAMPLE, MPIS, use_mpi


@pytest.mark.parametrize("name", MPIS)
@isolated(network=True)
def test_processes_keep_to_what_was_reserved(mesh, name):
    mpi = use_mpi(name, mesh.cwd)
    mesh.start(slots=2, env={"ROCR_VISIBLE_DEVICES": "4,6"})

    def run(*words, **keywords):
        return mesh.run("run", "--once", "--timeout", "60s", "--ranks", 2, *mpi, *words, **keywords)

    option = {"mpich": ["-launcher", "fork"], "openmpi": ["--mca", "btl", "self,vader"]}[name]
    assert run(EXAMPLE / "launch", *option, "./pi", 1000).stdout == "1000 strips on 2 processes: 3.141593\n"
    (mesh.cwd / "show").write_text("echo $ROCR_VISIBLE_DEVICES $(env -u OMP_NUM_THREADS nproc)")
    cores = len(os.sched_getaffinity(0))
    assert sorted(run("--gpus", 1, EXAMPLE / "launch", "sh", "show").stdout.splitlines()) == [
        f"4 {cores}",
        f"6 {cores}",
    ]
    assert "name no program" in run(EXAMPLE / "launch", "-v", "./missing", status=1).stderr
    run("--name", "failing", EXAMPLE / "launch", "sh", "-c", "exit 7", status=1)
    assert [row["exit_code"] for row in mesh.json("results", "failing")] == [7]

    # With `mpiexec` itself, a host that is listed once takes one process.
    line = '[ $BAGFLOW_RANK = 0 ] || exit 0; head -1 "$BAGFLOW_HOSTFILE" > one; mpiexec -hostfile one sh show'
    assert run(line).stdout == f"4,6 {cores}\n"
