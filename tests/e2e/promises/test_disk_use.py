"""What an agent's disk holds once every bag is forgotten."""

import hashlib
import random
import subprocess

import bagflow
from support.harness import wait_until
from support.isolation import require_namespaces, with_hidden

LEDGER_BYTES = 1_000_000  # an empty one, with its reserve


def files_of(agent):
    return [path for path in agent.state_dir.rglob("*") if path.is_file()]


def blobs_of(agent):
    return {path.name for path in (agent.state_dir / "blobs").rglob("*") if path.is_file()}


def test_only_the_files_that_commands_read_stay(mesh, monkeypatch):
    monkeypatch.chdir(mesh.cwd)
    require_namespaces()
    ledgers = mesh.start_many(3, slots=0)
    worker = mesh.start("--no-listen", prefix=with_hidden(mesh.cwd, []))
    model = random.Random(0).randbytes(300_000)
    (mesh.cwd / "model").write_bytes(model)
    line = "head -c 200000 /dev/urandom | tee out{#} | base64; echo {}"
    mesh.run("run", "--input", "model", "--output", "out{#}", line, ":::", "private-value-1", "private-value-2")
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        arguments = [b"private-argument" * count for count in (1, 20_000, 200_000)]
        assert list(pool.map(bytes.upper, arguments)) == [argument.upper() for argument in arguments]
    cache = {hashlib.sha256(model).hexdigest()}
    assert all(blobs_of(agent) > cache for agent in (ledgers[0], worker))

    # They lose what they knew of their blobs.
    ledgers[1].restart()
    worker.restart()
    mesh.wait_for_peers(4)
    (mesh.cwd / "unread").write_bytes(b"private-file" * 10_000)
    mesh.run("run", "cat mod* mod* > twice{#}; echo {} > note", ":::", "private-value")
    for bag in mesh.json("status"):
        mesh.run("forget", bag["bag"])

    for agent in mesh.agents:
        wait_until(lambda agent=agent: blobs_of(agent) <= cache, f"{agent.name} to hold only its cache")
        wait_until(lambda agent=agent: not traces(agent), f"{agent.name} to lose every value and argument")
        assert sum(path.stat().st_size for path in files_of(agent)) < len(model) + LEDGER_BYTES
    assert blobs_of(ledgers[0]) == blobs_of(worker) == cache


def traces(agent):
    return subprocess.run(["grep", "-rlis", "private-", agent.state_dir], capture_output=True).stdout
