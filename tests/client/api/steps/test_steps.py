"""Bags that come after other bags, on real agents that share the directory."""

import logging
import threading
from pathlib import Path

import pytest

import bagflow
from support.harness import wait_until

GATE = "until [ -e go ]; do sleep 0.05; done"
LINES = ("cp in{} {}.sam", "cp {}.sam {}.bam", "cat 1.bam 2.bam > all{}")


@pytest.fixture
def clients(standing_mesh, tmp_path, monkeypatch):
    """One for each agent, so that the steps have different keepers."""
    monkeypatch.chdir(tmp_path)
    clients = [bagflow.Client(agent.address, key_file=standing_mesh.key_file) for agent in standing_mesh.agents]
    yield clients
    Path("go").touch()
    for client in clients:
        client.close()


def submit_steps(clients, prefix=None):
    def name(step):
        return prefix and f"{prefix}-{step}"

    a, b, c = clients
    index = a.submit(f"{GATE}; echo index > idx", name=name("index"))
    align = b.submit("cat idx in{} > {}.sam", [1, 2, 3], after=index, name=name("align"))
    sort = c.submit("cp {}.sam {}.bam", [1, 2, 3], after_each=align, after=[index.id], name=name("sort"))
    merge = a.submit("cat 1.bam 2.bam 3.bam > all", after=name("sort") or sort, name=name("merge"))
    return index, align, sort, merge


def write_inputs(*numbers):
    for number in numbers:
        Path(f"in{number}").write_text(f"{number}\n")


def states(bag):
    return [result.state for result in bag.results()]


def test_a_failure_skips_its_chain_is_explained_and_a_retry_revives_it(clients, caplog):
    write_inputs(1, 3)
    index, align, sort, merge = submit_steps(clients)
    status = sort.status()
    assert (status.blocked, status.pending, set(status.after)) == (3, 3, {index.id, align.id})
    wait_until(lambda: index.status().running)
    waiting = merge.explain(1)
    assert (waiting.state, waiting.command) == ("blocked", "cat 1.bam 2.bam 3.bam > all")
    assert waiting.cause.index(sort.id) < waiting.cause.index(index.id)
    assert merge.explain().obstacles[0].kind == "parent"

    def open_gate(progress):
        if progress.earlier and progress.earlier.bag == index.id:
            Path("go").touch()

    status = merge.wait(on_progress=open_gate)
    assert (status.state, status.skipped, status.pending) == ("finished", 1, 0)
    assert states(sort) == ["succeeded", "skipped", "succeeded"]
    assert [result.error for result in sort.results()][1] == f"task 2 of bag {align.id} did not succeed"
    (group,) = merge.explain().failures
    assert (group.state, group.first_tasks) == ("skipped", [1])
    assert group.cause.endswith(f"bag {align.id}, where task 2 failed: exit status 1")
    skipped = sort.explain(2)
    assert "in2" in skipped.last_words and f"retry {align.id}" in skipped.advice

    with caplog.at_level(logging.INFO, "bagflow"):
        assert merge.retry().skipped == 1
        assert f"`bagflow retry {align.id}`" in caplog.text
        write_inputs(2)
        align.retry()
        assert "revived 2 skipped tasks" in caplog.text
    assert merge.status().skipped == 0
    assert merge.wait().succeeded == 1
    assert Path("all").read_text().split() == ["index", "1", "index", "2", "index", "3"]


def test_named_steps_attach_while_they_run_and_continue_after_a_repair(clients):
    write_inputs(1, 3)
    first = submit_steps(clients, "again")
    assert [bag.id for bag in submit_steps(clients, "again")] == [bag.id for bag in first]
    with pytest.raises(bagflow.InputError, match="comes after other bags"):
        clients[0].submit("cat 1.bam 2.bam 3.bam > all", after=first[0], name="again-merge")
    Path("go").touch()
    assert first[-1].wait().skipped == 1
    write_inputs(2)
    *_, align, sort, merge = submit_steps(clients, "again")
    assert merge.wait().succeeded == 1
    assert [[timing.task for timing in bag.trace()] for bag in (align, sort)] == [[2], [2]]


@pytest.mark.parametrize("held", ["align", "sort"])
def test_the_same_lines_continue_a_repaired_chain_while_other_samples_still_run(clients, held):
    def submit():
        bag = None
        for client, step, line in zip(clients, ("align", "sort", "merge"), LINES, strict=True):
            line = f"echo {step}{{}} >> starts; [ {step}{{}} != {held}1 ] || {GATE}; {line}"
            parent = {"after" if step == "merge" else "after_each": bag}
            yield (bag := client.submit(line, [1, 2], name=f"{held}-held-{step}", **parent))

    write_inputs(1)
    align, sort, merge = submit()
    wait_until(lambda: merge.status().skipped and align.status().pending == (held == "align"))
    write_inputs(2)
    assert [bag.id for bag in submit()] == [align.id, sort.id, merge.id]
    Path("go").touch()
    assert merge.wait().succeeded == 2
    assert " ".join(sorted(Path("starts").read_text().split())) == "align1 align2 align2 merge1 merge2 sort1 sort2"


def test_a_waiting_step_is_replaced_once_a_parent_has_run_again(clients):
    client = clients[0]
    slow = client.submit(GATE)
    write_inputs(1)
    client.submit("cp in1 mid", name="quick").wait()
    old = client.submit("cat mid >> out", name="both", after=[slow, "quick"])
    Path("in1").write_text("repaired\n")
    for _ in range(2):  # the second only reuses the first
        client.submit("cp in1 mid", name="quick").wait()
    new = client.submit("cat mid >> out", name="both", after=[slow, "quick"])
    Path("go").touch()
    assert (old.wait().state, new.wait().succeeded, Path("out").read_text()) == ("cancelled", 1, "repaired\n")


def test_a_retry_revives_neither_a_cancelled_step_nor_one_that_was_submitted_again(clients):
    client = clients[0]
    parent = client.submit("cat in1")
    cancelled, old = (client.submit("echo old >> out", after=parent, name=name) for name in (None, "replaced"))
    assert (cancelled.wait().skipped, old.wait().skipped, cancelled.cancel().state) == (1, 1, "cancelled")
    new = client.submit("echo new >> out", after=parent, name="replaced")
    write_inputs(1)
    parent.retry()
    assert [bag.wait().succeeded for bag in (new, old, cancelled)] == [1, 0, 0]
    assert Path("out").read_text() == "new\n"


def test_bags_of_different_sizes_leave_nothing_behind(clients):
    client = clients[0]
    parent = client.submit("true", [1, 2])
    bags = {status.bag for status in client.status()}

    def late_third():
        yield from (1, 2)
        wait_until(lambda: any(parent.id in status.after for status in clients[1].status()))
        yield 3

    for values in ([1], [1, 2, 3], iter([1]), late_third()):
        with pytest.raises(bagflow.InputError, match=r"same size, but bag \w+ has 2 tasks"):
            client.submit("touch ran{}", values, after_each=parent)
    assert {status.bag for status in client.status()} <= bags
    assert not list(Path().glob("ran*"))


def test_a_parent_that_is_still_being_sent_is_compared_at_its_seal(clients):
    more, sending = threading.Event(), clients[0]

    def values():
        yield from (1, 2)
        more.wait()
        yield 3

    thread = threading.Thread(target=lambda: sending.submit("true", values(), name="unsealed"))
    thread.start()
    try:
        wait_until(lambda: any(each.name == "unsealed" and each.total == 2 for each in clients[1].status()))
        child = clients[1].submit("true", [1, 2], after_each="unsealed")
        wait_until(lambda: child.status().succeeded)
    finally:
        more.set()
        thread.join()
    assert (child.wait().skipped, "same size" in child.explain(2).cause) == (1, True)


def test_a_missing_cancelled_or_forgotten_parent_is_named(clients):
    a, b, _ = clients
    with pytest.raises(bagflow.NotFoundError, match="--after: there is no bag 'absent'"):
        a.submit("true", after="absent")
    with pytest.raises(bagflow.InputError, match="--after-each takes a bag"):
        a.submit("true", after_each=[7])
    for ending, words in ((bagflow.Bag.cancel, "was cancelled"), (bagflow.Bag.forget, "was forgotten")):
        parent = a.submit(GATE)
        child = b.submit("true", after=parent)
        ending(parent)
        assert child.wait().skipped == 1
        assert [result.error for result in child.results()] == [f"bag {parent.id} {words}"]
        assert child.explain().failures[0].cause.endswith(words)


def test_run_keeps_the_order_past_skipped_tasks_and_exits_with_1(standing_mesh, clients, tmp_path):
    parent = clients[0].submit("[ {} != 1 ]", [1, 2, 3])
    ran = standing_mesh.run("run", "-k", "--after-each", parent.id, "echo", ":::", *"abc", status=1, cwd=tmp_path)
    assert ran.stdout == "b\nc\n"
    assert "task 1 skipped" in ran.stderr and "2 of 3 tasks succeeded, 1 skipped" in ran.stderr


def test_with_no_mesh_a_retry_runs_the_steps_of_other_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.delenv("BAGFLOW_CONNECT", raising=False)
    write_inputs(1)
    with bagflow.Client(local=1, slots=1) as client:
        first = client.submit("cp in{} {}.mid", [1, 2], name="first")
        second = client.submit("cp {}.mid {}.out", [1, 2], name="second", after_each=first)
        assert second.wait().skipped == 1
        write_inputs(2)
        first.retry()
        first.wait()
        assert (second.status().succeeded, Path("2.out").read_text()) == (2, "2\n")
