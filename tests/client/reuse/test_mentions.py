"""A success that used its number, or an exported function, holds only while that is the same."""

import os

import pytest


@pytest.mark.parametrize("command", ["echo {}$PARALLEL_SEQ", "sh outer.sh {}", "./program {}"])
def test_a_task_that_reads_its_number_runs_again_under_another(project, command):
    project.write("outer.sh", ". ./inner")
    project.write("inner", "echo $1$BAGFLOW_TASK")
    project.write("program", "#!/bin/sh\necho $1${PARALLEL_SEQ}")
    os.chmod("program", 0o755)
    project.run(command, ["a", "b", "c"])
    assert project.run(command, ["a", "c", "b"]) == ["c", "b"]
    assert project.output == "a1\nc2\nb3\n"
    assert project.blamed in ("$PARALLEL_SEQ", "$BAGFLOW_TASK")
    assert project.notes[0] == "reused 1 earlier result; 2 to run"
    assert project.run(command, ["a", "b", "c"]) == []
    assert project.output == "a1\nb2\nc3\n"


def test_the_program_of_a_private_directory_may_read_the_number(shared_project):
    shared_project.write("program", "#!/bin/sh\necho $1$PARALLEL_SEQ")
    os.chmod("program", 0o755)
    shared_project.run("./program {}", ["a", "b"], workdir="private")
    shared_project.run("./program {}", ["b", "a"], workdir="private")
    assert shared_project.output == "b1\na2\n"


def test_other_tasks_are_reused_under_any_number(shared_project):
    shared_project.write("s.sh", "echo $1$MY_BAGFLOW_TASKS")
    shared_project.run("sh s.sh {}", ["a", "b"])
    assert shared_project.run("sh s.sh {}", ["b", "a"]) == []
    shared_project.run("sh s.sh {}", ["c"])
    assert shared_project.notes == ["found no earlier result to reuse; 1 to run"]


def test_an_edit_of_an_exported_function_runs_its_tasks_again(mesh):
    def run(**bodies):
        env = {f"BASH_FUNC_{name}%%": f"() {{ {body}; }}" for name, body in ({"work": "label $1"} | bodies).items()}
        return mesh.run("run", "--name", "n", "work", ":::", "a", env=env)

    assert run(label="echo old $1", unused=":").stdout == "old a\n"
    assert "reused 1 " in run(label="echo old $1", unused="pwd").stderr
    edited = run(label="echo new $1")
    assert edited.stdout == "new a\n"
    assert edited.stderr.endswith("run again: the function label\n")


def test_a_running_bag_does_not_stand_for_one_with_an_edited_function(standing_mesh, shared_project):
    def submit(body, status):
        command = ["--name", shared_project.name, "until [ -e go ]; do sleep 0.02; done; work || true"]
        env = {"BASH_FUNC_work%%": f"() {{ {body}; }}"}
        return standing_mesh.run("submit", "--once", *command, cwd=os.getcwd(), env=env, status=status)

    try:
        assert submit("pwd", 0).stdout == submit("pwd", 0).stdout
        assert "the function work" in submit("date", 2).stderr
    finally:
        shared_project.write("go", "")
