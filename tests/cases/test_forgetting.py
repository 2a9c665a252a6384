"""What `forget` takes away."""

import subprocess

import bagflow
from harness import wait_until


def test_an_executors_environment_goes_with_its_bag(mesh, monkeypatch):
    agents = [*mesh.start_many(3, slots=0), mesh.start("--no-listen")]
    monkeypatch.setenv("TOKEN", "not-for-keeps")
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        assert pool.submit(abs, -1).result() == 1

    def holders():
        search = ["grep", "-rqs", "not-for-keeps"]
        return {agent.name for agent in agents if subprocess.call([*search, agent.state_dir / "blobs"]) == 0}

    assert holders() >= {"a1", "a4"}
    mesh.run("forget", mesh.json("status")[0]["bag"])
    wait_until(lambda: not holders())
