"""Steps of which some run in the user's directory, and some in mirrors."""

from pathlib import Path

import pytest

from support.harness import wait_until


@pytest.mark.parametrize("tracing", ["0", "1"])
def test_steps_alternate_between_the_directory_and_mirrors(mixed, tracing):
    mixed.write({"1.a": "stale\n", "2.b": "stale\n", "gone": "", "data/x": "x\n"})
    Path("link").symlink_to("data")
    first = mixed.gated + "echo {} > {}.a; rm -f gone; echo {} > link/{}"
    one = mixed.submit(first, [1, 2], on="laptop", env={"BAGFLOW_TRACE": tracing})
    two = mixed.submit("test ! -e gone && cat {}.a data/{} > {}.b", [1, 2], after_each=one, max_running=1)
    three = mixed.submit("cat *.b > all; cat all", on="laptop", after=two)
    private = mixed.submit("cat *.a", input="*.a", after=one)
    mixed.open_gate()
    assert mixed.output(three) == "1\n1\n2\n2\n"
    assert mixed.output(private) == "1\n2\n"
    assert Path("2.b").read_text() == "stale\n"
    mixed.wait(three)
    assert Path("all").read_text() == "1\n1\n2\n2\n"


def test_appends_from_both_kinds_of_agent_count_once_each(mixed):
    mixed.write({"log": "x\n"})
    hold = mixed.submit(mixed.gated + "true")
    applied, unapplied = (mixed.submit("echo x >> log") for _ in range(2))
    mixed.ended(applied), mixed.ended(unapplied)
    in_place = mixed.submit("echo x >> log", on="laptop", after=hold, name="in-place")
    readers = [mixed.submit("wc -l < log", after=[applied, unapplied, in_place], on=on) for on in ("away", "laptop")]
    mixed.wait(applied)
    mixed.open_gate()
    assert [mixed.output(reader) for reader in readers] == ["4\n", "4\n"]


def test_a_change_outside_shows_on_an_agent_that_shares_that_directory(mixed):
    (outside := mixed.directory.with_name("outside")).mkdir()
    (outside / "1").write_text("stale\n")
    first = mixed.submit(f"echo {{}} > {outside}/{{}}", [1, 2])
    second = mixed.submit(f"cat {outside}/{{}}", [1, 2], on="laptop", after_each=first)
    assert mixed.output(second) == "1\n2\n"


def test_steps_go_on_when_the_laptop_has_left_or_name_the_file_that_they_wait_for(mixed):
    mixed.write({".gitignore": "data/\n", "data/ref": "", "index.sh": "seq 20000 > $1.index; echo late > .hidden"})
    early = mixed.submit("sh index.sh data/ref", on="laptop")
    mixed.ended(early)
    work = mixed.gated + "seq 30000 > data/{}; echo {} > {}.small"
    named = mixed.submit(work, ["a"], on="laptop", name="named")
    unnamed = mixed.submit(work, ["b"], on="laptop")
    hold = mixed.submit("test -e left")
    served = mixed.submit("tail -qn1 data/*.index data/? *.small", after=[early, named, unnamed, hold])
    waiting = mixed.submit("cat .h*", after=[early, hold])
    mixed.open_gate()
    mixed.ended(named), mixed.ended(unnamed), mixed.ended(hold)
    laptop = mixed.mesh.agent("laptop")
    laptop.stop()
    try:
        Path("left").touch()
        with mixed.bag(hold) as bag:
            bag.retry()
        wait_until(lambda: "/.hidden" in mixed.mesh.run("explain", waiting).stdout, "the task to wait")
        assert mixed.output(served) == "20000\n30000\n30000\na\nb\n"
        mixed.wait(waiting)
        assert mixed.output(waiting) == "late\n"
    finally:
        laptop.restart()
