"""`up slurm`, `up ray` and their pools, against the real servers in a network that has nothing else."""

import os
import platform
import sys

from support.deploy_commands import HELD_TASK, agents, ask, peers, up, wait_for_running, wait_for_slots
from support.deploy_servers import start_ray, start_slurm
from support.harness import wait_until
from support.isolation import GIB, isolated, require


def outcomes(mesh, bag):
    mesh.run("wait", bag)
    return [(row["state"], row["attempt"]) for row in mesh.json("results", bag)]


@isolated(network=True)
def test_jobs_that_are_preempted_or_out_of_time_fail_no_task(mesh):
    require(len(os.sched_getaffinity(0)) >= 2, "a job of two cores needs two real ones")
    slurm = start_slurm(mesh)
    up(mesh, "slurm", "--label", "job=short", "--", "--time", 1, "-w", "n1", "-J", "short", "--gres", "gpu:1")
    up(mesh, "slurm", "--", "--time", 60, "-w", "n1", "-J", "overdue")
    up(mesh, "slurm", "--", "--ntasks", 2, "-w", "n2", "-J", "preempted")
    wait_for_slots(mesh, 0, 1, 1, 2)
    on_gpus = mesh.run("run", "--gpus", 1, "echo $SLURM_JOB_NAME $CUDA_VISIBLE_DEVICES; : {}", ":::", 1, 2, 3, 4)
    assert on_gpus.stdout == "short 0\n" * 4
    bag = mesh.submit("--range", "1-8", HELD_TASK)
    wait_for_running(mesh, 4)

    # Slurm ends two of the jobs. The third agent knows its job's time limit, and is gone before that.
    slurm("scontrol", "update", f"job={slurm('squeue', '-ho%i', '-n', 'overdue').strip()}", "EndTime=now+1")
    slurm("sbatch", "-p", "urgent", "-w", "n2", "-c", 2, "-o", "/dev/null", "--wrap", "sleep 200")
    wait_for_slots(mesh, 0)
    ends = {"short": "COMPLETED", "overdue": "TIMEOUT", "preempted": "PENDING", "wrap": "RUNNING"}
    wait_until(lambda: dict(map(str.split, slurm("squeue", "-ho%j %T", "-tall").splitlines())) == ends, ends)
    assert [row["detail"][-19:] for row in mesh.json("doctor") if row["check"] == "launch"][-1] == "waits for a machine"

    (mesh.cwd / "go").touch()
    up(mesh, "slurm", "--", "-w", "n1")
    assert outcomes(mesh, bag) == [("succeeded", 1)] * 8
    up(mesh, "slurm", "--", "-w", "n1")  # and `down` meets it half started
    mesh.run("down")
    assert not agents()
    assert slurm("squeue", "-ho%j") == "wrap\n"


@isolated(network=True, memory_bytes=16 * GIB)
def test_a_bag_across_slurm_and_ray_survives_a_cancelled_job(mesh):
    free_cores = start_ray(mesh, 1, 3)
    slurm = start_slurm(mesh)
    assert "invalid partition" in mesh.run("up", "slurm", "--", "-p", "none", status=1).stderr.lower()
    assert not agents()
    for address, cause in (("127.0.0.1:9", "Connection refused"), ("local", "is no Ray address")):
        assert cause in mesh.run("up", "ray", "--address", address, status=1).stderr
    free_cores("python=3.9.23")
    assert f"-py3{sys.version_info.minor}" in mesh.run("up", "ray", status=1).stderr.partition("rayproject/ray:")[2]
    free_cores(f"python=3.{sys.version_info.minor}.99")
    up(mesh, "slurm", "--nodes", 2, "--", "--time", "10:00", "-J", "mine")
    up(mesh, "ray", "--address", "auto", "--slots", 2)
    free_cores(f"python={platform.python_version()}")  # or no node could be added
    wait_for_slots(mesh, 0, 1, 1, 1, 2)
    wait_until(lambda: free_cores() == 1, "Ray to count the reserved cores")

    bag = mesh.submit("--range", "1-40", f"[ -e ran-half ] || exec sh -c 'sleep 0.2; echo $0' {{}}; {HELD_TASK}")
    wait_until(lambda: ask(mesh, lambda client: client.status()[0].succeeded >= 10), "some results")
    (mesh.cwd / "ran-half").touch()
    wait_for_running(mesh, 5)
    slurm("scancel", "--name", "mine")
    wait_for_slots(mesh, 0, 1, 2)
    (mesh.cwd / "go").touch()
    assert outcomes(mesh, bag) == [("succeeded", 1)] * 40
    assert mesh.run("output", bag).stdout.split() == [str(number) for number in range(1, 41)]

    # A request for which there is no room is withdrawn with its bag, or an autoscaler would boot a node for it.
    (mesh.cwd / "pools.toml").write_text('[[pool]]\nprovider = "ray"\nlimit = 1\nslots = 4\nidle-exit = 3')
    burst = mesh.spawn("burst", "pools.toml")
    bag = mesh.submit("--cores", 4, "true", ":::", 1)
    assert "watching" in burst.stderr.readline() and "starting agent 1" in burst.stderr.readline()
    mesh.run("cancel", bag)
    assert "withdrew a request" in burst.stderr.readline()

    # No node has room for this pool's agent until one is added, as Ray's autoscaler would for a waiting actor.
    bag = mesh.submit("--cores", 4, "true", ":::", 1)
    assert "starting agent 1" in burst.stderr.readline()
    free_cores(4)
    assert outcomes(mesh, bag) == [("succeeded", 1)]
    wait_until(lambda: free_cores() == 5 and len(peers(mesh)) == 3, "the idle agent to give its cores back")

    mesh.run("down")
    assert not agents()
    wait_until(lambda: free_cores() == 8, "all of Ray's cores")


def test_a_missing_slurm_is_named_and_leaves_nothing(mesh):
    done = mesh.run("up", "slurm", "--listen", "127.0.0.1:0", env={"PATH": str(mesh.cwd)}, status=1)
    assert "sbatch is not on the PATH" in done.stderr and not done.stdout
    assert "nothing that `bagflow up` started" in mesh.run("down").stderr
