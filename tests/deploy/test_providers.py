"""`up`, `down`, `burst` and `doctor`, against real servers in a network that has nothing else."""

import subprocess
import sys

import psutil

from deploy_servers import start_ray, start_slurm, start_sshd
from harness import wait_until
from isolation import isolated


def up(mesh, *arguments, **keywords):
    done = mesh.run("up", *arguments, **keywords)
    mesh.env["BAGFLOW_CONNECT"] = done.stdout.strip()
    return done


def command_lines():
    return [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]


def agents():
    return [line for line in command_lines() if "-m bagflow agent" in line]


@isolated(network=True)
def test_down_keeps_bags_and_spares_other_agents(mesh):
    up(mesh, "local", 3)
    assert len(mesh.json("peers")) == 3
    assert {row["check"] for row in mesh.json("doctor")} >= {"key", "disk", "limits", "mesh", "versions"}
    mesh.run("run", "--name", "n", "echo", ":::", "kept")
    assert "kept in" in mesh.run("down").stderr
    assert not agents()
    assert "connection refused" in mesh.run("doctor", status=3).stdout

    del mesh.env["BAGFLOW_CONNECT"]
    up(mesh, "local")
    assert mesh.run("output", "n").stdout == "kept\n"
    mesh.start("--join", mesh.env["BAGFLOW_CONNECT"])
    mesh.run("down")
    assert len(agents()) == 1
    assert mesh.run("output", "n").stdout == "kept\n"


@isolated(network=True)
def test_ssh_installs_tunnels_and_reports_by_host(mesh):
    home = start_sshd(mesh)
    # The mesh listens only on loopback, which no host can be told to dial. This Python has no bagflow.
    told = up(mesh, "ssh", "lab1", "broken", "--python", sys._base_executable, status=1).stderr
    assert "lab1: installed bagflow" in told and "tunnel" in told
    assert "broken: ssh: connect to host" in told
    assert str(home) in mesh.run("run", "echo $HOME {}", ":::", "1").stdout
    assert not any(mesh.key.hex() in line for line in command_lines())
    assert "installed" not in up(mesh, "ssh", "lab2", "--python", sys._base_executable).stderr
    assert len(mesh.json("peers")) == 3
    mesh.run("down")
    assert not agents()
    assert not any("ExitOnForwardFailure" in line for line in command_lines())


@isolated(network=True, memory_bytes=16 * 1024**3)
def test_a_bag_across_slurm_and_ray_survives_a_cancelled_job(mesh):
    ray = start_ray(mesh, cores=2)
    slurm = start_slurm(mesh)
    assert "invalid partition" in mesh.run("up", "slurm", "--", "-p", "none", status=1).stderr.lower()
    assert not agents()
    up(mesh, "slurm", "--nodes", 2, "--", "--time", "10:00", "--cpus-per-task", 2, "-J", "mine")
    up(mesh, "ray", "--address", ray)
    mesh.wait_for_peers(4)
    assert sorted(peer["slots"] for peer in mesh.json("peers")) == [0, 2, 2, 2]
    free = f"import ray; ray.init({ray!r}); print(ray.available_resources().get('CPU', 0))"
    assert float(subprocess.run([sys.executable, "-c", free], env=mesh.env, capture_output=True).stdout) == 0

    # The second half cannot finish before the job is cancelled.
    bag = mesh.submit("--range", "1-40", "sleep 0.3; until [ {} -le 20 -o -e go ]; do sleep 0.1; done; echo {}")
    wait_until(lambda: (row := mesh.json("status", bag)[0])["succeeded"] and row["running"] == 6, "busy slots")
    slurm("scancel", "--name", "mine")
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout.split() == [str(number) for number in range(1, 41)]
    up(mesh, "slurm")
    mesh.wait_for_peers(3)
    mesh.run("down")
    assert not agents()
    assert not slurm("squeue", "--noheader")


@isolated(network=True)
def test_burst_passes_a_blocked_queue_and_keeps_its_limits_across_a_restart(mesh):
    slurm = start_slurm(mesh)
    slurm("scontrol", "update", "partition=main", "state=down")
    (mesh.cwd / "pools.toml").write_text(
        '[[pool]]\nprovider = "slurm"\nlimit = 2\nstart-up = 1\n'
        '[[pool]]\nprovider = "local"\nlimit = 1\nstart-up = 1\nidle-exit = 4\n'
    )
    mesh.start()
    mesh.submit("--cores", 64, "true", ":::", 1)
    bag = mesh.submit("--range", "1-20", "until [ -e go ]; do sleep 0.1; done; : {}")
    first = mesh.spawn("burst", "pools.toml")
    mesh.wait_for_peers(2)
    wait_until(lambda: len(slurm("squeue", "--noheader").splitlines()) == 2, "two queued jobs")
    assert "another `bagflow burst`" in mesh.run("burst", "pools.toml", status=2).stderr
    first.kill()
    first.wait()

    second = mesh.spawn("burst", "pools.toml")
    assert "watching" in second.stderr.readline() and "has joined" in second.stderr.readline()
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    wait_until(lambda: not slurm("squeue", "--noheader"), "the jobs to be withdrawn")
    mesh.wait_for_peers(1)
    second.terminate()
    assert "starting" not in second.stderr.read()
    assert second.wait() == 0
