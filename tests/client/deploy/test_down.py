"""`up local` and `down`. No bag may lose its last copy."""

import re
import shlex

import psutil

from bagflow_agent.execution.allowance import detect_allowance
from support.announcement import first_message
from support.deploy_commands import agents, peers, up
from support.deploy_servers import shell
from support.isolation import isolated


@isolated(network=True)
def test_bags_outlast_their_mesh_and_other_agents_are_spared(mesh):
    up(mesh, "local", 4)
    *_, last = everyone = sorted(peers(mesh), key=lambda peer: peer.address)
    assert len(everyone) == 4
    mesh.run("run", "--connect", last.address, "--name", "n", "echo", ":::", "kept")
    fleeting = mesh.start("--join", last.address, "--idle-exit", "1h")
    assert "kept in" in mesh.run("down").stderr
    assert [agent.pid for agent in agents()] == [fleeting.pid]
    fleeting.kill()
    assert "unset BAGFLOW_CONNECT" in mesh.run("up", "local", status=3).stderr

    del mesh.env["BAGFLOW_CONNECT"]
    up(mesh, "local")
    assert mesh.run("output", "n").stdout == "kept\n"
    lasting = mesh.start("--join", mesh.env["BAGFLOW_CONNECT"])
    mesh.run("down")
    assert [agent.pid for agent in agents()] == [lasting.pid]
    assert mesh.run("output", "n").stdout == "kept\n"


@isolated(network=True)
def test_the_last_copy_is_spared_when_its_agent_cannot_be_asked_or_is_dead(mesh):
    first = mesh.start(slots=0)
    up(mesh, "local")
    first.kill()
    (alone,) = agents()
    port = next(each.laddr.port for each in alone.net_connections() if each.status == psutil.CONN_LISTEN)
    mesh.env["BAGFLOW_CONNECT"] = f"127.0.0.1:{port}"
    mesh.run("run", "--name", "n", "echo", ":::", "kept")
    del mesh.env["BAGFLOW_CONNECT"]

    mesh.key_file.rename(hidden := mesh.root / "hidden")
    assert "cannot check that every bag" in mesh.run("down", status=1).stderr
    assert alone.is_running()
    hidden.rename(mesh.key_file)

    alone.kill()
    alone.wait()
    (advice,) = re.findall(r"`bagflow agent (.*)`", mesh.run("down").stderr)
    mesh.start(*shlex.split(advice))
    assert mesh.run("output", "n").stdout == "kept\n"


@isolated(network=True)
def test_a_dead_mesh_is_known_by_the_address_that_was_printed(mesh):
    shell(mesh, "ip link add near type veth peer name far; ip address add 10.9.9.1/32 dev near")
    shell(mesh, "ip link set far up; ip link set near up")
    assert up(mesh, "local").stdout.startswith("10.9.9.1:")
    (only,) = agents()
    only.kill()
    only.wait()
    assert "go on" not in mesh.run("down").stderr
    assert not list(mesh.root.glob("xdg_state_home/bagflow/launches/*.json"))


@isolated(network=True)
def test_only_the_named_mesh_is_stopped(mesh):
    one, other = (mesh.run("up", "local").stdout.strip() for _ in range(2))
    assert "those go on" in mesh.run("down", "--connect", one).stderr
    assert len(agents()) == 1
    assert len(mesh.json("peers", "--connect", other)) == 1
    mesh.run("down", "--force")
    assert not agents()


@isolated(network=True)
def test_local_agents_divide_the_gpus_and_the_memory(mesh):
    mesh.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    line = ["--gpus", 1, "--ranks", 2, "--once", "echo $CUDA_VISIBLE_DEVICES"]
    assert sorted(mesh.run("run", "--local", 2, "-j", 1, *line).stdout.split()) == ["0", "1"]
    up(mesh, "local", 2, "--slots", 1)
    assert sorted(mesh.run("run", *line).stdout.split()) == ["0", "1"]
    too_much = mesh.spawn("run", "--once", "--memory", detect_allowance().memory_bytes * 3 // 4, "true")
    assert "memory" in first_message(too_much)
    mesh.run("down")
