"""Steps on agents that share no disk with the user, or with each other."""

import logging
import os
from pathlib import Path

import pytest

import bagflow
from bagflow.inheriting import ancestry

BIG = "head -c 100000 /dev/zero | tr '\\0' {}"


def test_a_diamond_sees_every_kind_of_change_and_wait_brings_them_home(away, caplog):
    away.write({"old": "old\n", "gone": "x", "log": "0\n", "tree/leaf": "leaf\n", "1.out": "stale\n", "kept": "k\n"})
    first = away.submit(
        away.gated + "mv old new; rm gone; echo 1 >> log; mv tree wood; mkdir -p a/b; echo deep > a/b/c; ln -s new link"
    )
    left = away.submit(
        "cat link > {}.out; echo {} >> {}.out; echo left >> log; " + BIG + " > {}.big", [1, 2], after=first
    )
    right = away.submit("sed -i s/deep/deeper/ a/b/c; mv new newer; ln -s newer alias; chmod +x kept", after=left)
    side = away.submit("echo side > side", after=first)
    last = away.submit(
        "echo * wood/*; cat *.out alias a/b/c wood/leaf side; wc -c < 2.big; test -x kept; sort -o log log; cat log",
        after=[right, side],
        strict=True,
    )
    away.open_gate()
    assert away.output(last).split("\n") == [
        "1.big 1.out 2.big 2.out a alias kept link log newer side wood wood/leaf",
        *["old", "1", "old", "2", "old", "deeper", "leaf", "side", "100000", "0", "1", "left", "left", ""],
    ]
    (elsewhere := away.directory.with_name("copy")).mkdir()
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.INFO, "bagflow"):
        patch.chdir(elsewhere)
        away.wait(last)
        assert f"`bagflow fetch {last}` brings its files and those of the steps before it" in caplog.text
        assert not away.files()
    away.wait(last)
    expected = {"1.big": "1" * 100000, "2.big": "2" * 100000, "1.out": "old\n1\n", "2.out": "old\n2\n", "kept": "k\n"}
    expected |= {"a/b/c": "deeper\n", "alias": "old\n", "newer": "old\n", "side": "side\n", "wood/leaf": "leaf\n"}
    expected |= {"log": "0\n1\nleft\nleft\n"}
    assert away.files() == expected
    Path("side").unlink()
    with away.bag(last) as bag:
        bag.fetch()
    assert away.files() == expected


def test_each_task_sees_only_its_own_chain(away):
    away.write({"1.a": "stale", "3.a": "stale", "shared": "home\n"})
    base = away.submit(away.gated + "echo base >> shared")
    one = away.submit("mkdir -p d; echo {} > {}.a; echo {} > d/{}", range(1, 5), after=base)
    two = away.submit("cat {}.a shared > {}.b; rm {}.a", range(1, 5), after_each=one)
    three = away.submit("echo *.[ab] d/* $(cat {}.b)", range(1, 5), after_each=two, max_running=1)
    away.open_gate()
    assert away.output(three).splitlines() == [
        "1.b 3.a d/1 1 home base",
        "1.a 2.b 3.a d/2 2 home base",
        "1.a 3.b d/3 3 home base",
        "1.a 3.a 4.b d/4 4 home base",
    ]
    away.wait(three)
    assert sorted(away.files()) == ["1.b", "2.b", "3.b", "4.b", "d/1", "d/2", "d/3", "d/4", "shared"]


def test_what_came_home_is_not_appended_twice_and_may_be_edited(away):
    away.write({"log": "x\n", ".gitignore": "big"})
    first = away.submit("echo x >> log; echo made > out; " + BIG.format("b") + " > big")
    away.wait(first)
    away.write({"out": "edited\n", "count.sh": "wc -c < big"})
    second = away.submit("echo {} >> log", ["x", "x"], after=first)
    away.ended(second)
    hold = away.submit(away.gated + "true")
    third = away.submit("cat log out; sh count.sh; gzip log", after=[second, hold])
    away.wait(second)
    with away.bag(third) as bag:
        away.open_gate()
        bag.wait()
    assert away.output(third) == "x\nx\nx\nx\nedited\n100000\n"
    assert sorted(os.listdir()) == [".gitignore", "big", "count.sh", "log.gz", "out"]


def test_large_outputs_that_came_home_need_no_client(away):
    away.write({"count.sh": "wc -c < big"})
    first = away.submit(BIG.format("b") + " > big")
    away.wait(first)
    second = away.submit(away.gated + "sh count.sh", after=first)
    away.open_gate()
    assert away.output(second) == "100000\n"


def test_a_file_that_two_parents_wrote_differently_fails_only_its_readers(away):
    parents = away.submit("echo {} > differs; echo same > same", [1, 2])
    child = away.submit("cat {}", ["same", "differs"], after=parents)
    same, differs = away.ended(child)
    assert same.state == "succeeded"
    assert "differs differently, and neither comes after the other" in differs.error


def test_steps_from_different_directories(away):
    away.write({"a/in": "in\n", "b/x": ""})
    os.chdir("a")
    first = away.submit("cat in in > out")
    os.chdir("../b")
    second = away.submit("cat ../a/out > copy; rm ../a/out", after=first)
    away.ended(second)
    away.wait(second)
    assert away.files("..") == {"a/in": "in\n", "b/x": "", "b/copy": "in\nin\n"}


def test_declared_inputs_that_a_parent_will_make(away):
    away.write({"1.txt": "stale\n", "mine.txt": "mine\n"})
    first = away.submit(away.gated + "echo {} > {}.txt; printf '#!/bin/sh\\nrev' > flip; chmod +x flip", [1, 2])
    each = {"name": "each", "input": "{}.txt", "output": "out/{}.txt"}
    second = away.submit("cat {}.txt {}.txt > out/{}.txt", [1, 2], after_each=first, **each)
    third = away.submit("cat *.txt out/*", input=["*.txt", "out"], after=second)
    program = away.submit(["./flip"], workdir="private", after=first)
    lacking = away.submit("true", input="never", after=first)
    away.open_gate()
    assert away.output(third) == "1\n2\nmine\n1\n1\n2\n2\n"
    assert away.output(program) == ""
    assert "cannot read the input never: no earlier step made it" in away.ended(lacking)[0].error
    assert away.reused(away.submit("cat {}.txt {}.txt > out/{}.txt", [1, 2], after_each=first, **each)) == [True, True]
    other = away.submit("echo $(({} * {})) > {}.txt", [1, 2])
    away.ended(other)
    assert away.reused(away.submit("cat {}.txt {}.txt > out/{}.txt", [1, 2], after_each=other, **each)) == [True, False]


def test_declared_files_behind_links(away):
    away.write({"data/made": "stale\n", "data/out": "stale\n"})
    Path("link").symlink_to("data")
    first = away.submit("echo made > data/made")
    second = away.submit("cp link/made link/out", input=["link/m*", "flag"], output="link/out", after=first)
    third = away.submit("cat data/out link/out", after=second)
    assert away.wait(third).skipped == 1
    away.write({"flag": ""})
    with away.bag(second) as bag:
        bag.retry()
    assert away.output(third) == "made\nmade\n"


def test_a_resubmission_reruns_what_a_changed_file_reaches(away):
    def submit_all():
        one = away.submit("tr a-z A-Z < {}.in > {}.up", [1, 2], name="one")
        first = away.reused(one)
        two = away.submit("rev {}.up > {}.rev; echo {} >> log", [1, 2], name="two", after_each=one)
        second = away.reused(two)
        three = away.submit("cat *.rev > all", name="three", after=two)
        return [first, second, away.reused(three)], three

    away.write({"1.in": "ab\n", "2.in": "cd\n"})
    submit_all()
    reused, last = submit_all()
    assert reused == [[True, True], [True, True], [True]]
    away.wait(last)
    away.write({"2.in": "efg\n"})
    reused, last = submit_all()
    assert reused == [[True, False], [True, False], [False]]
    away.wait(last)
    assert Path("all").read_text() == "BA\nGFE\n"
    assert sorted(Path("log").read_text().split()) == ["1", "2", "2"]


def test_a_retry_sees_a_repair_of_a_parents_output(away):
    first = away.submit("echo broken > out")
    second = away.submit("grep mended out", after=first)
    assert away.wait(second).failed == 1
    away.write({"out": "mended\n"})
    with away.bag(second) as bag:
        bag.retry()
    assert away.output(second) == "mended\n"


def test_fetch_elsewhere_brings_all_steps_in_order(away):
    first = away.submit("echo 1 > a; echo 1 >> log; echo m > m")
    second = away.submit("sed -i s/1/2/ a; echo 2 >> log; mv m n", after=first)
    away.ended(second)
    with away.bag(second) as bag:
        bag.fetch("copy")
    assert away.files() == {"copy/a": "2\n", "copy/log": "1\n2\n", "copy/m": "m\n", "copy/n": "m\n"}


def test_a_fixed_directory_that_lacks_a_parents_files_fails_the_task(away):
    (shared := away.mesh.root / "fixed").mkdir()
    first = away.submit("echo 1 > out")
    second = away.submit(f"cat {away.directory}/out", workdir=shared, after=first)
    assert "still in the mesh" in away.ended(second)[0].error


def test_a_step_sees_nothing_of_a_sibling_that_ran_on_the_same_agent(away):
    first = away.submit("echo 1 > one")
    second = away.submit("echo 2 > two", after=first)
    longer = away.submit("cat one two > three", after=second)
    assert away.output(away.submit("cat three", after=longer)) == "1\n2\n"
    assert away.output(away.submit("echo *", after=second)) == "one two\n"


def test_too_long_a_chain_is_refused(away, monkeypatch):
    monkeypatch.setattr(ancestry, "MAX_ANCESTORS", 1)
    second = away.submit("true", after=away.submit("true"))
    with pytest.raises(bagflow.InputError, match="would come after 2"):
        away.submit("true", after=second)


def test_distant_steps_that_have_ended_are_not_asked_again(away, monkeypatch):
    first = away.submit("echo 1 >> log")
    away.ended(first)
    second = away.submit("echo 2 >> log", after=first)
    asked, ask = [], ancestry.Ancestry._status
    monkeypatch.setattr(ancestry, "_ALWAYS_ASKED", 1)
    monkeypatch.setattr(ancestry.Ancestry, "_status", lambda self, it: asked.append(it.bag) or ask(self, it))
    assert away.output(away.submit("cat log", after=second)) == "1\n2\n"
    assert set(asked) == {second}
    away.wait(second)
    away.write({"log": "edited\n"})
    assert away.output(away.submit("cat log", after=second)) == "edited\n"
