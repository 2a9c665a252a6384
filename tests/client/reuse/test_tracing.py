"""Tracing in a shared directory, and what holds for results without a footprint."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.harness import Mesh
from support.isolation import require, require_namespaces, with_hidden

NOBODY = 65534
UNTRACED = {"env": ["BAGFLOW_TRACE=0"]}
FILTERS = "grep Seccomp_filters /proc/self/status"


def test_only_named_bags_are_trapped(standing_mesh, shared_project):
    ours = next(line for line in Path("/proc/self/status").read_text().splitlines(True) if "Seccomp_filters" in line)
    assert standing_mesh.run("run", "--once", FILTERS).stdout == ours
    shared_project.run(FILTERS + " # {}", ["a"])
    assert shared_project.output != ours


def test_without_a_footprint_any_later_change_in_the_directory_counts(shared_project):
    project = shared_project
    project.write("s.sh", "source conf; echo $A")
    project.write("conf", "A=1")
    bag = "bash s.sh > {}.out", list("ab")
    project.run(*bag, **UNTRACED)
    project.write("resume.log", "")
    assert project.run(*bag, **UNTRACED) == []
    os.unlink("a.out")
    project.write("another.log", "")
    assert project.run(*bag, **UNTRACED) == ["a"]
    project.write("conf", "A=2")
    assert project.run(*bag, **UNTRACED) == ["a", "b"]
    assert Path("b.out").read_text() == "2\n"


@pytest.mark.parametrize(
    ("options", "edited"), [({"input": "declared"}, "sourced"), ({"workdir": "private"}, "script")]
)
def test_a_task_in_a_private_directory_depends_on_what_it_reads_outside(shared_project, options, edited):
    project = shared_project
    project.write("script", f"source {project.directory}/sourced")
    project.write("sourced", "echo 1")
    project.write("declared", "")
    bag = ["bash", project.directory / "script", "{}"], ["a"]
    project.run(*bag, **options)
    project.write("unrelated", "")
    assert project.run(*bag, **options) == []
    project.write(edited, "echo 2")
    assert (project.run(*bag, **options), project.output) == (["a"], "2\n")


def test_what_a_task_does_in_a_container_is_checked_by_times(shared_project):
    project = shared_project
    project.write("data/in", "1")
    bag = "unshare -rm sh -c 'mount --bind data /mnt; cat /mnt/in' # {}", ["a"]
    project.run(*bag)
    assert project.run(*bag) == []
    project.write("data/in", "2")
    assert (project.run(*bag), project.output) == (["a"], "2")


def test_a_task_does_not_succeed_once_its_supervisor_is_killed(standing_mesh, shared_project):
    line = "p=$PPID; for _ in 1 2; do read -r _ _ _ p _ < /proc/$p/stat; done; kill -KILL $p; [ -e / ] || echo blind"
    ran = standing_mesh.run("run", "--name", shared_project.name, "--once", line, status=1)
    assert "the process that traced its files was killed" in ran.stderr
    assert shared_project.run("echo {}", list("abcdef")) == list("abcdef")


@pytest.fixture
def user_mesh():
    """An agent that is not root, and `helper`, which prints the user id 0 if it gains its privileges."""
    require(os.geteuid() == 0, "it takes root to make a setuid program")
    # pytest's own directories are closed to other users.
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Mesh(Path(root))) as mesh:
        helper = shutil.copy("/usr/bin/id", mesh.cwd / "helper")
        for path in (mesh.root, *mesh.root.rglob("*")):
            os.chown(path, 0 if path == helper else NOBODY, NOBODY)
        helper.chmod(0o4750)
        user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        # It may read this checkout, wherever that is.
        mesh.start(prefix=[*user, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"])
        yield mesh


def test_setuid_programs_work_and_no_task_repeats_a_write(user_mesh):
    def run(name, line, **keywords):
        return user_mesh.run("run", "--name", name, line, ":::", "a", "b", "c", **keywords)

    (user_mesh.cwd / "sudo").symlink_to("helper")
    (user_mesh.cwd / "s.sh").write_text("echo $1 >> foreseen; ./sudo -u")
    assert run("foreseen", "bash s.sh {}").stdout == "0\n" * 3
    assert run("harmless", "./helper -u; echo {} >> harmless").stdout == "0\n" * 3

    late = "echo {} >> late; ./helper -u"
    assert "helper, which gains no privileges" in run("late", late, status=1).stderr
    for log in ("foreseen", "harmless", "late"):
        assert sorted((user_mesh.cwd / log).read_text().split()) == list("abc")
    assert run("late", late).stdout == "0\n" * 3


@pytest.mark.parametrize("trace", "10")
def test_a_working_directory_that_only_agents_see_is_checked_through_them(standing_mesh, tmp_path, trace):
    require_namespaces()
    there = tmp_path / "cluster" / "project"
    there.mkdir(parents=True)
    for name in "ab":
        (there / f"{name}.txt").write_text(name)

    def run():
        options = ["--name", tmp_path.name, "--workdir", there, "--env", f"BAGFLOW_TRACE={trace}", "-k"]
        line = "cat {}.txt; echo {} >> ran"
        return standing_mesh.run("run", *options, line, ":::", *"ab", prefix=with_hidden(there.parent, []))

    run()
    assert "reused 2 earlier results" in run().stderr
    (there / "b.txt").write_text("B")
    assert run().stdout == "aB"
    assert sorted((there / "ran").read_text().split()) == list("abb" if trace == "1" else "aabb")


def test_a_background_job_that_ends_does_not_make_a_file_seem_missing(shared_project):
    looks = "[ -f /bin/sh ] || echo missing; " * 10
    shared_project.run(["dash", "-c", f"for i in $(seq 300); do /bin/true & {looks} done; wait", "{}"], ["a"])
    assert shared_project.output == ""
