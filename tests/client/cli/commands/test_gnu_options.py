"""GNU parallel's options for values, on real agents."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.isolation import require, with_hidden

EXAMPLE = Path(__file__).parents[4] / "examples" / "word_counts.sh"
TEXTS = {"a b.txt": "The owl, the wren.", "it's.txt": "An owl and the kite", "z.txt": "Nothing alike"}


def test_batches_on_agents_that_lack_the_directory(mesh, tmp_path_factory):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    agent, _ = mesh.start_many(2, prefix=with_hidden(mesh.cwd, []))
    env = mesh.env | {"BAGFLOW_CONNECT": agent.address}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])

    def example(directory, runner):
        for name, text in TEXTS.items():
            (directory / name).write_text(text)
        return subprocess.check_output([EXAMPLE, *TEXTS], cwd=directory, env=env | {"RUN": runner}, text=True)

    printed = example(mesh.cwd, "bagflow run")
    assert printed == example(tmp_path_factory.mktemp("gnu"), "parallel --will-cite")
    assert "a b.txt it's.txt\t2\n" in printed

    # Declared files, an exported function, and the variables that GNU parallel sets.
    function = {"BASH_FUNC_copy%%": '() { for f; do cp "$f" "$f.$PARALLEL_JOBSLOT"; done; echo $PARALLEL_SEQ; }'}
    options = ["-k", "--name", "n", "-n", 2, "--env", "copy", "--input", "{}", "--output", "{}.1"]
    assert mesh.run("run", *options, "copy", "{}", ":::", *TEXTS, env=function).stdout == "1\n2\n"
    assert {name: (mesh.cwd / f"{name}.1").read_text() for name in TEXTS} == TEXTS
    assert [row["values"] for row in mesh.json("results", "n")] == [{"1": r"'a b.txt' 'it'\''s.txt'"}, {"1": "z.txt"}]


def test_jobs_limit_a_mesh_and_share_out_the_values(shared):
    line = "mkdir lock && echo {} && sleep 0.1 && rmdir lock"
    assert shared.run("run", "-k", "-j1", "-n2", line, ":::", *"abcde").stdout == "a b\nc d\ne\n"
    slots = sum(peer["slots"] for peer in shared.json("peers"))
    assert (
        len(shared.run("run", "-X", "-j", "200%", "--range", f"1-{4 * slots}", "echo").stdout.splitlines()) == 2 * slots
    )


def test_batches_and_shares_count_from_the_slots_of_the_mesh(mesh):
    env = {"BAGFLOW_CONNECT": mesh.start(slots=0).address}
    assert "has none yet" in mesh.run("submit", "-j", "50%", "echo", ":::", "a", env=env, status=2).stderr
    env = {"BAGFLOW_CONNECT": mesh.start(slots=7).address}
    assert mesh.run("run", "-X", "-j0", "--range", "1-70", "echo", env=env).stdout.count("\n") == 7


def test_a_named_bag_is_not_reused_when_its_placeholders_mean_something_else(shared):
    for option, expected in (("-n2", "xa b\n"), ("-N2", "xa xb\n")):
        assert shared.run("run", "--name", "batched", option, "echo", "x{}", ":::", "a", "b").stdout == expected


def test_with_no_limit_every_task_runs_at_once(mesh):
    line = "touch {}; until [ $(ls | wc -l) = 12 ]; do sleep 0.05; done"
    mesh.run("run", "-j0", "--timeout", 60, "--range", "1-12", line)
    assert len(list(mesh.cwd.iterdir())) == 12
