"""`burst`, with real agents."""

import itertools

from support.deploy_commands import HELD_TASK, agents, wait_for_running, wait_for_slots
from support.deploy_servers import start_slurm
from support.harness import wait_until
from support.isolation import isolated

LOCAL = '[[pool]]\nprovider = "local"\nlimit = 1\nstart-up = 1\nidle-exit = 3\n'


def told_until(process, text):
    """Its lines before the first that has the text."""
    return "".join(itertools.takewhile(lambda line: text not in line, process.stderr))


@isolated(network=True)
def test_it_passes_a_blocked_queue_and_keeps_its_limits_across_a_restart(mesh):
    slurm = start_slurm(mesh)
    slurm("scontrol", "update", "partition=main", "state=down")
    (mesh.cwd / "pools.toml").write_text(f'[[pool]]\nprovider = "slurm"\nlimit = 2\nstart-up = 1\n{LOCAL}')
    mesh.start()
    bag = mesh.submit("--range", "1-20", HELD_TASK)
    first = mesh.spawn("burst", "pools.toml")
    assert "slurm: starting agent 1" in told_until(first, "local: starting")
    wait_for_running(mesh, 2)
    wait_until(lambda: len(slurm("squeue", "--noheader").splitlines()) == 2, "two queued jobs")
    assert "another `bagflow burst`" in mesh.run("burst", "pools.toml", status=2).stderr
    first.kill()
    first.wait()

    second = mesh.spawn("burst", "pools.toml")
    told = told_until(second, "has joined")
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    wait_until(lambda: not slurm("squeue", "--noheader"), "the jobs to be withdrawn")
    wait_for_slots(mesh, 1)
    second.terminate()
    assert "starting" not in told + second.stderr.read()
    assert second.wait() == 0


@isolated(network=True)
def test_it_backs_off_skips_unfit_pools_and_leaves_no_agent_when_it_dies(mesh):
    # With no `ssh` to be found, that pool fails at once.
    broken = '[[pool]]\nprovider = "ssh"\nhosts = ["lab1"]\nlimit = 1\nstart-up = 0\nlabel = "site=a"\n'
    (mesh.cwd / "pools.toml").write_text(f'{LOCAL}name = "unfit"\n{broken}{LOCAL}label = "site=a"\n')
    mesh.start(slots=0)
    mesh.submit("--gpus", 1, "true", ":::", 1)
    bag = mesh.submit("--require", "site=a", "--range", "1-20", f"PATH=/usr/bin:/bin; {HELD_TASK}")
    burst = mesh.spawn("burst", "pools.toml", env={"PATH": str(mesh.cwd)})
    told = told_until(burst, "trying again in 10 s")
    assert told.count("ssh: starting") == 2 and "cannot run ssh: No such file or directory; trying again in 5 s" in told
    assert "unfit" not in told
    wait_for_running(mesh, 1)
    burst.kill()
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    wait_until(lambda: len(agents()) == 1, "its agent to leave")

    # What has left meanwhile neither fills the pool nor passes for a failure.
    (mesh.cwd / "pools.toml").write_text(LOCAL)
    mesh.submit("true", ":::", 1)
    assert "trying again" not in told_until(again := mesh.spawn("burst", "pools.toml"), "local: starting agent 1")
    assert again.poll() is None
