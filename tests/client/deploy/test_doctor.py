"""`doctor` names each problem, and what to do about it."""

import importlib.metadata

from bagflow.deploy.doctor import _versions
from bagflow_common.security.keys import write_new_key
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.client_pb2 import Peer
from support.deploy_commands import agents, up, wait_for_slots
from support.harness import free_port
from support.isolation import isolated, mount_tmpfs


def faults(mesh, *options, **keywords):
    rows = [row for row in mesh.json("doctor", *options, **keywords) if row["state"] != "ok"]
    return {row["check"]: f"{row['state']}: {row['detail']}; {row['advice']}" for row in rows}


def test_a_wrong_key_a_closed_port_and_a_missing_key(mesh):
    assert faults(mesh, "--key-file", "none", status=1)["key"].startswith("problem")
    mesh.start()
    write_new_key(other := mesh.root / "other.key")
    assert "different mesh key" in faults(mesh, "--key-file", other, status=3)["key"]
    assert "start an agent there" in faults(mesh, "--connect", f"127.0.0.1:{free_port()}", status=3)["mesh"]
    assert "To do: copy the key file" in mesh.run("doctor", "--key-file", "none", status=3).stdout


@isolated(network=True)
def test_a_healthy_mesh_and_then_a_troubled_one(mesh):
    for variable in ("XDG_STATE_HOME", "TMPDIR"):
        mount_tmpfs(mesh.env[variable], "2g")
    up(mesh, "local", 2, "--slots", 1)
    rows = mesh.json("doctor")
    assert {(row["check"], row["state"]) for row in rows} == {
        (check, "ok") for check in ("key", "disk", "limits", "mesh", "versions")
    }

    max(agents(), key=lambda agent: agent.pid).kill()
    mesh.start("--join", mesh.env["BAGFLOW_CONNECT"], "--advertise", "127.0.0.1:9", slots=2)
    wait_for_slots(mesh, 1, 2)
    mesh.key_file.chmod(0o644)
    mount_tmpfs(mesh.env["TMPDIR"], "1m")
    found = faults(mesh, prefix=["prlimit", "--nproc=100"], status=1)
    assert "chmod 600" in found["key"]
    assert found["disk"].startswith("problem") and "set TMPDIR" in found["disk"]
    assert "ulimit -u" in found["limits"]
    assert "a1: cannot connect to 127.0.0.1:9" in found["reach"]
    assert "has ended" in found["launch"]


def test_other_versions():
    odd = Peer(agent=AgentInfo(name="old", slots=1, version="0.0.1", python="cpython-3.0"))
    release, python = _versions([odd])
    assert f"this is {importlib.metadata.version('bagflow')}, but old has 0.0.1" == release.detail
    assert python.state == "warning" and "old can run commands, but no functions" in python.detail
