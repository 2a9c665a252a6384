"""Workflows give the same files as with Snakemake's local executor."""

import os
import shutil
from pathlib import Path

import pytest

from support.machines import WITHOUT_NAMESPACES

FEATURES = Path(__file__).with_name("features")
EXAMPLE = Path(__file__).parents[3] / "examples" / "snakemake"
OPTIONS = [
    *["--snakefile", "../workflow/Snakefile", "--configfile", "../beside/more.yaml", "--resources", "licences=3"],
    *["--config", "third=$HOME, \\n and `more`"],
]
VARIABLES = {"WORKFLOW_TOKEN": "it's $ecret", "UNDECLARED": "passed on"}


def files_in(top):
    """The mode and content of all but Snakemake's and Python's own records."""
    return {
        str(path.relative_to(top)): (path.lstat().st_mode, content_of(path))
        for path in top.rglob("*")
        if not {".snakemake", "__pycache__"} & set(path.parts) and path.suffix != ".stderr"
    }


def content_of(path):
    return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text()


def run_features(user, *options):
    project = shutil.copytree(FEATURES, user.new_folder(), dirs_exist_ok=True) / "project"
    return project, user.run(project, *options, *OPTIONS, env=VARIABLES)


@pytest.fixture(scope="session")
def local_run(user):
    project, done = run_features(user, "--cores", "2")
    return files_in(project.parent), done.stdout


@pytest.mark.parametrize("place", ["no mesh", "far"])
def test_a_workflow_gives_the_results_of_a_local_run_and_is_then_up_to_date(user, local_run, place):
    options = user.on("far") if place == "far" else ["--executor", "bagflow", "--jobs", "8", "--cores", "2"]
    project, done = run_features(user, *options)
    assert (files_in(project.parent), done.stdout) == local_run
    assert done.stdout == "PEAR\nAPPLE\nFIG\ndone\n"
    assert not [*project.glob(".snakemake/incomplete/*"), *project.glob(".snakemake/locks/*")]
    assert len(list(project.glob(".snakemake/log/*"))) == 1
    assert done.stderr.count("Building DAG of jobs") == 1
    assert "Nothing to be done" in user.run(project, *options, *OPTIONS, env=VARIABLES).stderr


def test_the_example_runs_and_reruns_on_an_agent_without_user_namespaces(user):
    poor = user.start_agent("poor", wrapper=WITHOUT_NAMESPACES)
    folder = shutil.copytree(EXAMPLE, user.new_folder(), dirs_exist_ok=True)
    user.run(folder, *user.on("poor"), "--config", "parts=1")
    first = (folder / "pi.txt").read_text()
    assert float(first) == pytest.approx(3.14, abs=0.03)
    assert not list(folder.glob("points/*"))

    (folder / "counts" / "0.txt").write_text("0 50000\n")
    user.run(folder, *user.on("poor"), "--forcerun", "count", "--config", "parts=1")
    assert (folder / "pi.txt").read_text() == first
    assert not list(folder.glob("bagflow-*"))
    poor.stop()
