"""Steps of which some run in the user's directory, and some in mirrors."""

import os
from pathlib import Path

import pytest

from support.harness import wait_until
from support.machines import start_away


@pytest.mark.parametrize("name", [None, "traced"])
def test_steps_alternate_between_the_directory_and_mirrors(mixed, name):
    mixed.write({"1.a": "stale\n", "2.b": "stale\n", "gone": "", "data/x": "x\n"})
    Path("link").symlink_to("data")
    first = mixed.gated + "echo {} > {}.a; rm -f gone; echo {} > link/{}"
    one = mixed.submit(first, [1, 2], on="laptop", name=name)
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


def test_steps_go_on_when_the_laptop_has_left_or_name_the_file_that_they_wait_for(mesh, user):
    start_away(mesh, 1, "--label", "place=keeper")
    laptop = mesh.start("--label", "place=laptop", slots=2)
    traced = user.submit(user.gated + "seq 20000 > large; echo small > small", on="laptop", name="traced")
    untraced = user.submit(user.gated + "echo late > late", on="laptop")
    served, waiting = user.submit("tail -qn1 large small", after=traced), user.submit("cat late", after=untraced)
    user.open_gate()
    user.ended(traced), user.ended(untraced)
    laptop.kill()
    start_away(mesh, 1, "--label", "place=away", slots=2)
    assert user.output(served) == "20000\nsmall\n"
    wait_until(lambda: "work/late" in mesh.run("explain", waiting).stdout, "the task to wait")
    user.wait(waiting)
    assert user.output(waiting) == "late\n"


def test_a_swap_that_comes_home_before_the_task_starts_is_not_made_again(mixed):
    for name in "ab":
        mixed.write({name: name})
        os.utime(name, (1, 1))
    swap = mixed.submit("mv a t; mv b a; mv t b", name="swap")
    reader = mixed.submit(mixed.gated + "cat ?", after=swap)
    mixed.wait(swap)
    mixed.open_gate()
    assert mixed.output(reader) == "ba"
