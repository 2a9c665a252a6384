"""Real clients apply what tasks did on agents that do not see the directory."""

import os
import signal

import bagflow
from client.results.by_hand import tree
from support.harness import wait_until
from support.isolation import isolated, with_hidden

# A client that kills itself just before it gives the third file its name.
_FATAL = """
import itertools, os, signal
calls, rename = itertools.count(1), os.rename
def fatal(source, *rest, **keywords):
    if os.fsencode(source).endswith(b".part") and next(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(source, *rest, **keywords)
os.rename = fatal
"""


@isolated()
def test_files_arrive_once_whatever_happens_to_the_client(mesh, tmp_path, monkeypatch):
    mesh.start_many(2, prefix=with_hidden(mesh.cwd, []))
    home = mesh.cwd

    def clear():
        for path in sorted(home.rglob("*"), reverse=True):
            path.rmdir() if path.is_dir() else path.unlink()

    # A killed client, two at once, an edit and a deletion, and another directory.
    for name in "abcd":
        (home / name).write_text(name)
    bag = mesh.submit("tr a-z A-Z < {} > {}.up; mv {} {}.old; echo {} >> log", ":::", *"abcd")
    wait_until(lambda: mesh.json("status", bag)[0]["succeeded"] == 4, "the tasks")
    (tmp_path / "sitecustomize.py").write_text(_FATAL)
    mesh.run("wait", bag, env={"PYTHONPATH": str(tmp_path)}, status=-signal.SIGKILL)
    assert set("abcd") <= set(tree(home).values())
    clients = [mesh.spawn(command, bag) for command in ("fetch", "wait")]
    assert [client.wait() for client in clients] == [0, 0]
    log = (home / "log").read_text()
    assert sorted(log.split()) == list("abcd")
    expected = {f"{name}.up": name.upper() for name in "abcd"} | {f"{name}.old": name for name in "abcd"}
    assert tree(home) == expected | {"log": log}
    (home / "a.up").write_text("mine")
    (home / "b.up").unlink()
    assert "b.up" in mesh.run("fetch", bag).stderr
    assert tree(home) == expected | {"log": log, "a.up": "mine"}
    monkeypatch.setenv("XDG_STATE_HOME", mesh.env["XDG_STATE_HOME"])
    with bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
        assert len(set(client.bag(bag).fetch(tmp_path / "other"))) == 9
        assert tree(tmp_path / "other").items() > expected.items()
        client.bag(bag).forget()
    assert not os.listdir(os.path.join(mesh.env["XDG_STATE_HOME"], "bagflow", "applied"))

    # A failure, its repair, and a retry.
    clear()
    (home / "in").write_text("precious")
    (home / "model").write_text("echo half > out; rm in; echo broken >&2; exit 1")
    bag = mesh.submit("sh model 2> {}.log", ":::", "x")
    mesh.run("wait", bag, status=1)
    assert [tree(home)[name] for name in ("in", "out", "x.log")] == ["precious", "half\n", "broken\n"]
    (home / "model").write_text("mv in out")
    mesh.run("retry", bag)
    mesh.run("wait", bag)
    assert tree(home) == {"model": "mv in out", "out": "precious", "x.log": ""}

    # Two tasks write one file.
    clear()
    stderr = mesh.run("run", "echo {} > same", ":::", "1", "2", status=1).stderr
    assert sorted(tree(home).values()) == ["1\n", "2\n"]
    assert all(name in stderr for name in tree(home))
