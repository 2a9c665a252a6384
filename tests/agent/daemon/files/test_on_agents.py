"""Real agents that lack the submitter's directory get what tasks read, and nothing else."""

import os
import random

import psutil

from support.harness import wait_until
from support.isolation import isolated, mount_tmpfs, require_namespaces, with_hidden
from support.machines import start_away

MB = 10**6


def state_files(mesh):
    """Those that last: the ledger and the content store."""
    found = [path for agent in mesh.agents for pattern in ("*", "blobs/*") for path in agent.state_dir.glob(pattern)]
    return [path for path in found if path.is_file()]


def is_stored(mesh, content):
    return any(content in path.read_bytes() for path in state_files(mesh))


def fetched_bytes(mesh):
    return {peer["name"]: peer["fetched_bytes"] for peer in mesh.json("peers")}


def wait_for_state(mesh, bag, state="finished"):
    """Unlike `bagflow wait`, this serves no files."""
    return wait_until(lambda: next((row for row in mesh.json("status", bag) if row["state"] == state), None))


@isolated()
def test_a_huge_home_and_its_secrets_stay_where_they_are(mesh):
    mount_tmpfs(mesh.cwd, "400m")
    (mesh.cwd / "many").mkdir()
    for number in range(50_001):
        os.mknod(f"{mesh.cwd}/many/{number}")
    with (mesh.cwd / "archive").open("wb") as archive:
        archive.truncate(400 * MB)
    for name, text in {".env": "hidden-secret", "keys": "ignored-secret", ".gitignore": "keys", "many/7": "7"}.items():
        (mesh.cwd / name).write_text(text)
    (mesh.cwd / "s.sh").write_text('cat many/"$1"; test ! -e many/absent')
    start_away(mesh, 2)
    assert mesh.run("run", "sh", "s.sh", ":::", 7, 8).stdout == "7"
    mesh.submit("--cores", 2, "true", ":::", 1)  # it cannot start, so its snapshot is made
    assert is_stored(mesh, b"many/absent")
    assert sum(path.stat().st_blocks * 512 for path in state_files(mesh)) < 10 * MB
    assert not is_stored(mesh, b"-secret")


def test_where_all_share_the_directory_nothing_is_sent_and_a_latecomer_still_reads(mesh):
    first = mesh.start()
    (mesh.cwd / "a").write_text("private words\n")
    (mesh.cwd / "big").write_bytes(bytes(MB))
    bag = mesh.submit("--require", "late=yes", "cat {}; wc -c < big", ":::", "a")
    assert not is_stored(mesh, b"private words")
    assert not [path for path in (first.state_dir / "blobs").iterdir() if path.is_file()]
    start_away(mesh, 1, "--label", "late=yes")
    wait_for_state(mesh, bag)
    assert mesh.run("output", bag).stdout == f"private words\n{MB}\n"


def test_a_bag_goes_on_without_its_laptop_and_waits_visibly_for_what_was_not_sent(mesh):
    start_away(mesh, 1, slots=0)
    (mesh.cwd / "conf").mkdir()
    files = {
        "s.sh": 'cat conf/"$1" conf/empty; wc -c < conf/big; cat "$2"',
        "conf/k": "k",
        "conf/.k": "late",
        ".named": "n",
    }
    for name, text in (files | {"conf/big": "x" * MB, "conf/empty": ""}).items():
        (mesh.cwd / name).write_text(text)
    bag = mesh.submit("sh", "s.sh", "{}", ".named", ":::", "k", ".k")
    (worker,) = start_away(mesh, 1, slots=2)
    assert wait_until(lambda: mesh.run("output", bag).stdout) == f"k{MB}\nn"
    wait_until(lambda: f"{mesh.cwd}/conf/.k (on {worker.name})" in mesh.run("explain", bag).stdout)
    assert f"bagflow wait {bag}" in mesh.run("explain", bag).stdout
    mesh.run("wait", bag)
    assert mesh.run("output", bag, 2).stdout == f"late{MB}\nn"


def test_a_retry_uses_repaired_files_on_every_agent_without_its_client(mesh):
    start_away(mesh, 2)
    for name, text in {"s.sh": "cat helper .model; exit 1", "helper": "old", ".model": "old", ".big": "o" * MB}.items():
        (mesh.cwd / name).write_text(text)
    bag = mesh.submit("sh s.sh .model .big {}", ":::", *range(8))
    mesh.run("wait", bag, status=1)
    script = "sleep 0.2; cat helper .model; tail -c 1 .big; echo"
    for name, text in {"s.sh": script, "helper": "new", ".model": "NEW", ".big": "n" * MB}.items():
        (mesh.cwd / name).write_text(text)
    mesh.run("retry", bag)
    assert wait_for_state(mesh, bag)["succeeded"] == 8
    assert mesh.run("output", bag).stdout == "newNEWn\n" * 8


def test_a_file_that_no_word_names_crosses_to_a_site_once(mesh):
    """The client's agent is alone at its site, so what it reads from its disk is what crosses."""
    (mesh.root / "rtt.csv").write_text(",lab,cloud\nlab,0.2,200\ncloud,200,0.2\n")
    emulation = ("--emulate-rtt", mesh.root / "rtt.csv", "--label")
    (near,) = start_away(mesh, 1, *emulation, "site=lab", slots=0)
    start_away(mesh, 2, *emulation, "site=cloud")
    wait_until(lambda: any(link["rtt_ms"] < 50 for link in mesh.json("overlay")))
    (mesh.cwd / ".index").write_bytes(random.Random(1).randbytes(8 * MB))
    read_before = psutil.Process(near.pid).io_counters().read_chars
    mesh.run("run", "--range", "1-8", f"sleep 0.5; test $(cat .ind?x | wc -c) = {8 * MB} # {{}}")
    assert {name: size_bytes // MB for name, size_bytes in fetched_bytes(mesh).items()} == {"a1": 0, "a2": 8, "a3": 8}
    assert 8 * MB <= psutil.Process(near.pid).io_counters().read_chars - read_before < 12 * MB


def test_a_client_goes_on_serving_through_another_agent(mesh):
    first, _ = start_away(mesh, 2, slots=0)
    (mesh.cwd / ".late").write_text("served")
    run = mesh.spawn("run", "cat .lat? # {}", ":::", 1)
    wait_until(lambda: [row for row in mesh.json("status") if row["total"] and row["copies"]])
    first.kill()
    start_away(mesh, 1)
    assert run.communicate()[0] == "served"


@isolated()
def test_files_that_the_mesh_has_no_room_to_keep_are_served_as_tasks_open_them(mesh):
    mount_tmpfs(mesh.root / "a1.state", "32m")
    start_away(mesh, 1, slots=0)
    start_away(mesh, 1)
    for name in "abcdef":
        (mesh.cwd / name).write_bytes(name.encode() * 8 * MB)
    run = mesh.run("run", "-k", "tail -c 1 {}", ":::", *"abcdef")
    assert run.stdout == "abcdef"
    assert "no room" in run.stderr


def test_an_agent_that_shares_only_the_bags_directory_is_sent_what_lies_outside(mesh):
    require_namespaces()
    data = mesh.root / "data"
    data.mkdir()
    (data / "a").write_text("outside ")
    (data / "a.idx").write_text("index ")
    (mesh.cwd / "s.sh").write_text('cat "$1" "$1.idx" own')
    (mesh.cwd / "own").write_text("shared")
    mesh.start(prefix=with_hidden(data, []))
    assert mesh.run("run", "sh", "s.sh", ":::", data / "a").stdout == "outside index shared"
    assert not is_stored(mesh, b'"$1.idx"')
