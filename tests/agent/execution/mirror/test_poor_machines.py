"""Where an agent cannot give a task its files, the task runs elsewhere or fails with the path's name."""

import os

import pytest

from support.isolation import require_namespaces, with_hidden
from support.machines import UNPRIVILEGED, WITHOUT_NAMESPACES, refusing


@pytest.fixture
def data(bare):
    path = bare.cwd.parent / "data.txt"
    path.write_text("1\n2\n")
    return path


def test_without_namespaces_only_tasks_that_need_a_full_path_fail(bare, data):
    (bare.cwd / "s.sh").write_text(f'[ "$1" = near ] && cat ../data.txt || cat {data}')
    done = bare.run("run", "-k", "sh s.sh {} | wc -l", ":::", "far", "near", "near", status=1)
    assert done.stdout.split() == ["2", "2"]
    assert f"it reaches for {data.parent}" in done.stderr


@pytest.mark.parametrize("line", ["pwd # {}", "realpath . > where # {}"])
def test_without_namespaces_the_mirrors_own_path_is_no_result(bare, line):
    done = bare.run("run", line, ":::", "a", status=1)
    assert f"which is not {bare.cwd}" in done.stderr
    assert (done.stdout, os.listdir(bare.cwd)) == ("", [])


def test_a_container_is_refused_and_not_shown_stubs(far):
    done = far.run("run", "unshare -rm cat {} | wc -c", ":::", "x", status=1)
    assert "unshare uses mounts" in done.stderr
    assert done.stdout == ""


def test_a_pipe_at_home_is_named(far):
    os.mkfifo(far.cwd / "pipe")
    assert f"{far.cwd}/pipe is a pipe" in far.run("run", "cat {} | wc -c", ":::", "pipe", status=1).stderr


@pytest.mark.parametrize(
    "machine",
    [refusing("seccomp"), refusing("process_vm_readv"), [*UNPRIVILEGED, *refusing("mount")], WITHOUT_NAMESPACES],
    ids=["seccomp", "inspection", "mounts", "namespaces"],
)
def test_a_task_moves_to_an_agent_that_can_show_its_files(mesh, machine):
    require_namespaces()
    path = mesh.cwd / "data.txt"
    path.write_text("1\n2\n")
    mesh.start(prefix=with_hidden(mesh.cwd, machine))
    alone = mesh.run("run", "cat {} | wc -l", ":::", path, status=1)
    assert (alone.stdout, str(mesh.cwd) in alone.stderr) == ("", True)
    assert mesh.run("run", "--input", "{}", "cat {} | wc -l", ":::", path.name).stdout == "2\n"
    mesh.start(prefix=with_hidden(mesh.cwd, []))
    assert mesh.run("run", "cat {} | wc -l", ":::", *6 * [path]).stdout == 6 * "2\n"


def test_in_a_shared_directory_nothing_is_trapped(standing_mesh):
    own = [line for line in open("/proc/self/status") if line.startswith(("Seccomp:", "NoNewPrivs:"))]  # noqa: SIM115
    line = "grep -E '^(Seccomp|NoNewPrivs):' /proc/self/status # {}"
    for options in ([], ["--workdir", "private"]):
        assert standing_mesh.run("run", *options, line, ":::", "a").stdout == "".join(own)


def test_without_namespaces_a_tilde_leads_home_whatever_the_agents_home_is(mesh):
    require_namespaces()
    mesh.start(prefix=with_hidden(mesh.cwd, WITHOUT_NAMESPACES), env={"HOME": str(mesh.root)})
    (mesh.cwd / "notes").write_text("1\n2\n")
    (project := mesh.cwd / "project").mkdir()
    (project / "s.sh").write_text("cat ~/notes")
    assert mesh.run("run", "--once", "sh s.sh | wc -l", cwd=project, env={"HOME": str(mesh.cwd)}).stdout == "2\n"
