"""A success is reused while what its task read is unchanged, in a shared directory and in a mirror alike."""

import os
import sys
from pathlib import Path

from support.harness import wait_until

PYTHON = [sys.executable, "-S"]


def test_only_the_tasks_that_read_a_changed_file_run_again(project):
    project.write("s.sh", 'source lib.sh; source ../outside.sh; echo "$A$B$(cat "data/$1.txt")"')
    project.write("lib.sh", "A=1")
    project.write("../outside.sh", "B=1")
    project.write("notes.txt", "")
    for name in "abc":
        project.write(f"data/{name}.txt", name)
    bag = ["bash", "s.sh", "{}"], list("abc")
    assert project.run(*bag) == list("abc")

    project.write("notes.txt", "no task reads this")
    project.write("data/d.txt", "nor this")
    project.write("lib.sh", "A=1")
    assert (project.run(*bag), project.output) == ([], "11a\n11b\n11c\n")

    project.write("data/b.txt", "B")
    assert (project.run(*bag), project.blamed, project.output) == (["b"], "data/b.txt", "11a\n11B\n11c\n")

    project.write("lib.sh", "A=2")
    assert (project.run(*bag), project.blamed) == (list("abc"), "lib.sh")

    project.write("../outside.sh", "B=2")
    assert (project.run(*bag), project.blamed) == (list("abc"), str(project.directory.parent / "outside.sh"))
    assert project.output == "22a\n22B\n22c\n"


def test_new_content_under_the_old_time_is_a_change(project):
    project.write("in", "1")
    project.run("cat {}", ["in"])
    old = os.stat("in")
    project.write("in", "2")
    os.utime("in", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert project.run("cat {}", ["in"]) == ["in"]


def test_a_file_that_was_missing_or_only_measured_counts(project):
    project.write("a.size", "1")
    project.write("b.size", "1")
    bag = "[ -e {}.flag ] && echo flag; stat -c %s {}.size", list("ab")
    project.run(*bag)
    project.write("a.flag", "")
    assert (project.run(*bag), project.blamed) == (["a"], "a.flag")
    project.write("b.size", "22")
    assert (project.run(*bag), project.output) == (["b"], "flag\n1\n2\n")


def test_a_link_that_leads_elsewhere_is_a_change(project):
    project.write("v1/conf", "1")
    project.write("v2/conf", "2")
    os.symlink("v1", "current")
    project.run("cat current/{}", ["conf"])
    os.unlink("current")
    os.symlink("v2", "current")
    assert (project.run("cat current/{}", ["conf"]), project.output) == (["conf"], "2")


def test_a_listing_counts_but_not_the_outputs_of_the_bag_in_it(project):
    for path in ("1.txt", ".env", ".git/HEAD"):
        project.write(path, "1")
    bag = "cat *.txt > {}.part; mv {}.part {}.out", list("abc")
    project.run(*bag)
    assert (project.run(*bag), project.blamed) == ([], "")
    project.write("2.txt", "2")
    assert (project.run(*bag), project.blamed) == (list("abc"), "2.txt")
    os.unlink("1.txt")
    assert (project.run(*bag), Path("a.out").read_text()) == (list("abc"), "2")


def test_outputs_of_another_command_under_the_same_name_count_in_a_listing(project):
    project.run("echo {} > {}.part", ["a"])
    project.run("cat *.{}", ["part"])
    project.run("echo {} > {}.part", ["a", "b"])
    assert (project.run("cat *.{}", ["part"]), project.output) == (["part"], "a\nb\n")


def test_python_depends_on_its_modules_and_not_on_what_lies_beside_them(project):
    script = "import helper\ntry:\n import extra\nexcept ImportError:\n pass\nprint(helper.N)"
    project.write("a.py", script)
    project.write("helper.py", "N = 1")
    bag = [*PYTHON, "a.py", "{}"], list("abc")
    project.run(*bag)
    for unrelated in ("notes.txt", "plot.py", "figures/1.png"):
        project.write(unrelated, "")
    assert (project.run(*bag), project.blamed) == ([], "")
    project.write("helper.py", "N = 22")
    assert (project.run(*bag), project.blamed, project.output) == (list("abc"), "helper.py", "22\n" * 3)
    project.write("extra.py", "")
    assert (project.run(*bag), project.blamed) == (list("abc"), "extra.py")


def test_a_script_that_lists_its_own_folder_depends_on_all_of_it(project):
    project.write("a.py", "import pathlib\nprint(len(list(pathlib.Path(__file__).parent.glob('*.csv'))))\nimport csv")
    bag = [*PYTHON, "a.py", "{}"], ["a"]
    project.run(*bag)
    project.write("new.csv", "")
    assert (project.run(*bag), project.output) == (["a"], "1\n")


def test_no_result_stands_for_a_version_of_the_script_that_did_not_make_it(standing_mesh, shared_project):
    project = shared_project
    project.write("s.sh", "echo old $1; touch $1.started; until [ $1 != b -o -e go ]; do sleep 0.02; done")
    command = ["--name", project.name, "--max-running", 1, "-k", "bash", "s.sh", "{}", ":::", *"abc"]
    run = standing_mesh.spawn("run", *command, cwd=project.directory)
    wait_until(Path("b.started").exists)
    project.write("new.sh", "echo new $1")
    os.replace("new.sh", "s.sh")
    project.write("go", "")
    assert run.communicate()[0] == "old a\nold b\nnew c\n"
    assert project.run(["bash", "s.sh", "{}"], list("abc")) == list("ab")
    assert project.output == "new a\nnew b\nnew c\n"
