"""MPICH and Open MPI, in a network of their own, since they listen on every interface."""

import contextlib
import os
import socket
import subprocess

import pytest

from bagflow_agent.core.effects import Rank
from bagflow_agent.execution.mpi.ranks import rank_environment
from support.deploy_servers import FAR, NEAR, link_far
from support.isolation import isolated, mount_tmpfs
from support.mpi_builds import EXAMPLE, MPIS, use_mpi


@pytest.mark.parametrize("name", MPIS)
@isolated(network=True, seconds=100)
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


@pytest.mark.parametrize("name", MPIS)
@isolated(network=True, seconds=100)
def test_ranks_may_alternate_between_hosts_and_strangers_are_ignored(mesh, name):
    environment = mesh.env | dict(setting.split("=", 1) for setting in use_mpi(name, mesh.cwd)[1::2])
    mount_tmpfs("/run")
    link_far(mesh)
    hosts = [NEAR, FAR, NEAR, FAR]
    (work_dir := mesh.root / "with space").mkdir()
    with contextlib.ExitStack() as stack:

        def start(number, secret=1):
            variables = stack.enter_context(rank_environment(Rank(number, hosts, 20_000, secret), work_dir))
            (directory := mesh.root / hosts[number]).mkdir(exist_ok=True)
            there = ["nsenter", "--net=/run/netns/far"] * (hosts[number] == FAR)
            line = 'echo ${PMI_RANK:-$OMPI_COMM_WORLD_RANK} $BAGFLOW_RANK $(hostname -I) "${PWD##*/}"'
            argv = [*there, EXAMPLE / "launch", "sh", "-c", line]
            return subprocess.Popen(argv, cwd=directory, env=environment | variables, stdout=subprocess.PIPE, text=True)

        leader = start(0)
        assert start(1, secret=2).wait() == 1
        stack.enter_context(socket.create_connection((NEAR, 20_000)))  # and it says nothing
        assert [rank.wait() for rank in [start(1), start(2), start(3)]] == [0, 0, 0]
        printed = sorted(leader.communicate()[0].splitlines())
        assert printed == [f"{number} {number} {host} {host}" for number, host in enumerate(hosts)]


@isolated(network=True, seconds=100)
def test_the_tasks_of_an_agent_that_mpiexec_started_are_no_ranks_of_it(mesh):
    mpi = use_mpi("mpich", mesh.cwd)
    mesh.start(prefix=["mpiexec.mpich", "-n", "1"])
    printed = mesh.run("run", "--once", *mpi, "env | grep ^PMI_; ./pi 10").stdout
    assert printed == "10 strips on 1 processes: 3.142426\n"
