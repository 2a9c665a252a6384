"""Resuming from the command line: with no mesh, as a dry run, and by attaching to a running bag."""

from pathlib import Path

from support.harness import wait_until


def test_with_no_mesh_a_dry_run_shows_what_would_run_and_only_that_runs(mesh):
    for name, text in {
        "s.sh": 'cat "$1.txt" > "$1.out"; echo $1 >> ran',
        "a.txt": "",
        "b.txt": "",
        "c.txt": "",
    }.items():
        (mesh.cwd / name).write_text(text)
    command = ["--name", "alone", "bash", "s.sh", "{}", ":::", *"abc"]
    assert mesh.run("run", "--dry-run", *command).stdout == "bash s.sh a\nbash s.sh b\nbash s.sh c\n"
    mesh.run("run", *command)
    (mesh.cwd / "a.txt").write_text("new")
    (mesh.cwd / "c.out").unlink()

    dry = mesh.run("run", "--dry-run", *command)
    assert dry.stdout == "bash s.sh a\nbash s.sh c\n"
    assert "would reuse 1 earlier result; 2 to run" in dry.stderr
    assert mesh.run("run", *command).stderr.endswith("run again: a.txt, c.out\n")
    assert sorted((mesh.cwd / "ran").read_text().split()) == list("aabcc")


def test_another_locale_runs_all_again(shared_project, monkeypatch):
    monkeypatch.setenv("LC_COLLATE", "C")
    shared_project.run("echo {}", ["a"])
    monkeypatch.setenv("LC_COLLATE", "C.UTF-8")
    assert (shared_project.run("echo {}", ["a"]), shared_project.blamed) == (["a"], "$LC_COLLATE")


def test_a_running_bag_does_not_stand_for_a_submission_after_an_edit(standing_mesh, shared_project):
    project = shared_project
    project.write("s.sh", "cat $1.txt; touch $1.started; until [ $1 = a -o -e go ]; do sleep 0.02; done")
    project.write("a.txt", "a")
    project.write("b.txt", "b")
    command = ["--name", project.name, "bash", "s.sh", "{}", ":::", *"ab"]

    def refusal():
        return standing_mesh.run("submit", *command, cwd=project.directory, status=2).stderr

    standing_mesh.submit(*command, cwd=project.directory)
    wait_until(lambda: Path("b.started").exists() and standing_mesh.json("results", project.name))

    # Task b still runs, so only its result can tell that it read this.
    project.write("b.txt", "new")
    attached = standing_mesh.spawn("run", *command, cwd=project.directory)
    assert "attached" in attached.stderr.readline()
    assert attached.stdout.read(1) == "a"

    project.write("a.txt", "new")
    assert "began before a.txt changed" in refusal()
    Path("s.sh").touch()
    assert "began before s.sh changed" in refusal()

    project.write("go", "")
    assert "read b.txt before it changed" in attached.communicate()[1]
    assert attached.returncode == 1
