"""What agents and their tasks get of a real Slurm job."""

from bagflow_agent.execution.blame import HOLD_S
from support.deploy_commands import up, wait_for_slots
from support.deploy_servers import FAR, NEAR, start_slurm
from support.harness import wait_until
from support.isolation import isolated
from support.mpi_builds import EXAMPLE, MPIS, use_mpi

WHERE = (
    "echo $BAGFLOW_RANK $BAGFLOW_AGENT $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $(grep Cpus_allowed: /proc/self/status)"
)


@isolated(network=True)
def test_tasks_are_no_ranks_of_the_step_and_can_start_their_own(mesh):
    start_slurm(mesh, far_name="n2")
    up(mesh, "slurm", "--nodes", 2, "--", "--ntasks-per-node", 2, "--gpus-per-task", 1)
    wait_for_slots(mesh, 0, 2, 2)

    def on_ranks(count, *words):
        options = ["--once", "--workdir", mesh.cwd, "--timeout", "60s", "--ranks", count]
        return mesh.run("run", *options, *words).stdout.splitlines()

    assert on_ranks(2, "--cores", 2, "echo $CUDA_VISIBLE_DEVICES") == ["0,1"] * 2
    line = "echo $SLURMD_NODENAME $SLURM_JOB_ID $SLURM_PROCID$SLURM_NTASKS$SLURM_STEP_ID $(srun -n 2 hostname -I)"
    assert sorted(on_ranks(2, "--cores", 2, line)) == [f"n1 1 {NEAR} {NEAR}", f"n2 1 {FAR} {FAR}"]

    reserved = sorted(on_ranks(3, "--gpus", 1, WHERE))
    assert len({tuple(line.split()[2:4]) for line in reserved}) == 3
    for name in MPIS:
        mpi = use_mpi(name, mesh.cwd)
        assert on_ranks(3, *mpi, EXAMPLE / "launch", "./pi", 1000) == ["1000 strips on 3 processes: 3.141593"]
        (mesh.cwd / "where").write_text(WHERE)
        lines = on_ranks(3, *mpi, "--gpus", 1, f"sh where; {EXAMPLE}/launch sh where")
        assert sorted(lines[1:4]) == [lines[0], *lines[4:]], name
        # As the only process, and under an `mpiexec` of the task's own, on each node.
        printed = on_ranks(2, *mpi, "--cores", 2, "./pi 10; mpiexec -n 1 ./pi 10")
        assert printed == ["10 strips on 1 processes: 3.142426"] * 4, name
    mesh.run("down")


@isolated(network=True)
def test_an_agent_gets_all_of_its_jobs_gpus_and_leaves_in_order_when_warned(mesh):
    slurm = start_slurm(mesh)
    up(mesh, "slurm", "--", "-J", "step", "--gpus", 2, "--ntasks-per-gpu", 1)
    up(mesh, "slurm", "--", "-J", "batch", "--ntasks", 2, "--gpus-per-task", 1)
    wait_for_slots(mesh, 0, 2, 2)
    printed = mesh.run("run", "--once", "--ranks", 2, "--cores", 2, "echo $CUDA_VISIBLE_DEVICES").stdout
    assert printed == "0,1\n" * 2

    # A result that comes within HOLD_S of the signal does not count, since the signal may have cut its task short.
    task = f"trap '' USR1; touch {{}}; until [ -e go ]; do sleep 0.3; done; sleep {HOLD_S}"
    bag = mesh.submit("--range", "1-4", "--at-most-once", task)
    wait_until(lambda: len(list(mesh.cwd.iterdir())) == 4, "the tasks to start")
    # These are the signals of sbatch's --signal=USR1@60 and --signal=B:USR1@60, without the wait.
    slurm("scancel", "--signal=USR1", "--name=step")
    slurm("scancel", "--signal=USR1", "--name=batch", "--batch")
    logs = list(mesh.root.glob("xdg_state_home/bagflow/launches/*/job.sh"))
    wait_until(lambda: all("leaving: SIGUSR1" in log.with_name("log").read_text() for log in logs), "both to leave")
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    wait_until(lambda: slurm("squeue", "-ho%T", "-tall").split() == ["COMPLETED"] * 2, "the jobs to end well")
    assert not list((mesh.root / "tmpdir").glob("tmp.*"))
    mesh.run("down")
