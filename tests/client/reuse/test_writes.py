"""A success is reused while what its task wrote is there, or can be put back."""

import os
from pathlib import Path


def test_an_output_that_is_gone_or_spoilt_comes_back(project):
    bag = "mkdir -p out; echo {} > out/{}", list("abc")
    project.run(*bag)
    os.utime("out/c")
    assert project.run(*bag) == []
    os.unlink("out/a")
    project.write("out/b", "half")
    assert "c" not in project.run(*bag)
    assert [Path("out", name).read_text() for name in "abc"] == ["a\n", "b\n", "c\n"]


def test_a_task_that_edits_its_input_does_not_edit_it_twice(project):
    for name in "ab":
        project.write(name, "1\n")
    bag = ["sed", "-i", "s/1/11/", "{}"], list("ab")
    project.run(*bag)
    assert project.run(*bag) == []
    project.write("b", "21\n")
    assert project.run(*bag) == ["b"]
    assert [Path(name).read_text() for name in "ab"] == ["11\n", "211\n"]


def test_a_task_that_deletes_its_input_runs_again_only_for_a_new_one(project):
    for name in "ab":
        project.write(name, name)
    bag = ["gzip", "-f", "{}"], list("ab")
    project.run(*bag)
    assert project.run(*bag) == []
    project.write("b", "new")
    assert project.run(*bag) == ["b"]
    assert sorted(os.listdir()) == ["a.gz", "b.gz"]


def test_each_line_of_a_common_log_is_there_once(project):
    def lines_after(values):
        project.run("echo {} >> all.log", list(values))
        return "".join(sorted(Path("all.log").read_text().split()))

    assert lines_after("abc") == "abc"
    assert lines_after("abcd") == "abcd"
    project.write("all.log", "header\n")
    assert lines_after("abcd") == "abcdheader"
    os.unlink("all.log")
    assert lines_after("abcd") == "abcd"


def test_a_folder_that_was_built_and_renamed_is_checked_under_its_new_name(project):
    bag = "mkdir {}.tmp; echo {} > {}.tmp/result; rm -rf {}; mv {}.tmp {}", list("ab")
    project.run(*bag)
    assert project.run(*bag) == []
    os.unlink("b/result")
    assert "a" not in project.run(*bag)
    assert Path("b/result").read_text() == "b\n"


def test_an_output_that_another_bag_replaced_is_not_taken_for_this_one(project):
    for value in "121":
        project.run("echo {} > out", [value])
    assert Path("out").read_text() == "1\n"


def test_tasks_that_all_update_one_file_are_reused_until_the_user_changes_it(shared_project):
    project = shared_project
    project.write("sum", "0")
    line = "n=$(cat sum); echo $((n + {})) > sum"
    project.run(line, [1, 2], max_running=1)
    assert project.run(line, [1, 2, 4], max_running=1) == [4]
    assert Path("sum").read_text() == "7\n"
    project.write("sum", "10")
    assert project.run(line, [1, 2, 4], max_running=1) == [1, 2, 4]


def test_a_line_runs_again_after_the_line_whose_output_it_read(shared_project):
    project = shared_project
    project.write("first", "1")
    lines = ["cp first second", "cp second third", "echo > other"]
    project.run(None, lines, max_running=1)
    project.write("first", "2")
    assert project.run(None, lines, max_running=1) == lines[:2]
    assert Path("third").read_text() == "2"
