"""Inputs going out, and outputs and left-over files coming back."""

import os
import random

from support.isolation import isolated, with_hidden


def tree(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_a_missing_output_fails_its_task(shared):
    stderr = shared.run("run", "--output", "out{}.txt", "true", ":::", *range(1, 10), status=1).stderr
    assert "9 tasks" in stderr
    assert "out1.txt" in stderr
    assert stderr.count("failed:") == 1


def test_a_missing_input_is_refused_before_anything_runs(shared):
    stderr = shared.run("run", "--input", "absent.txt", "touch", f"{shared.cwd}/ran", ":::", "1", status=2).stderr
    assert "absent.txt" in stderr
    assert not tree(shared.cwd)


def test_inputs_keep_their_paths_and_modes_and_outputs_replace(shared):
    (shared.cwd / "tools/empty").mkdir(parents=True)
    (shared.cwd / "tools/reverse").write_text('#!/bin/sh\ntest -d tools/empty && rev "$1"\n')
    (shared.cwd / "tools/reverse").chmod(0o755)
    (shared.cwd / "in").mkdir()
    (shared.cwd / "out").mkdir()
    for name, text in {"in/a b.txt": "abc\n", "in/none.txt": "", "out/a b.txt": "stale", "unsent": ""}.items():
        (shared.cwd / name).write_text(text)
    shared.run(
        *("run", "--input", "tools/", "--input", "{}", "--output", "out/{/}"),
        "test ! -e unsent && mkdir -p out && tools/reverse {} > out/{/} && chmod 700 out/{/}",
        *(":::", "./in/a b.txt", "in/none.txt"),
    )
    assert tree(shared.cwd / "out") == {"a b.txt": "cba\n", "none.txt": ""}
    assert (shared.cwd / "out/a b.txt").stat().st_mode & 0o777 == 0o700


def test_a_file_of_many_chunks_goes_out_and_comes_back(shared):
    content = random.Random(1).randbytes(9_000_001)
    (shared.cwd / "big").write_bytes(content)
    shared.run("run", "--input", "big", "--output", "{}", "mkdir {} && (cat big; echo) > {}/copy", ":::", "folder")
    assert (shared.cwd / "folder/copy").read_bytes() == content + b"\n"


def test_left_over_files_never_replace_and_fetching_twice_adds_nothing(shared):
    (shared.cwd / "mine").write_text("precious")
    bag = shared.submit("--workdir", "private", "for f in mine same own{}; do echo {} > $f; done", ":::", "1", "2")
    shared.run("wait", bag)
    shared.run("fetch", bag)
    first, second = sorted("12", key=lambda task: task not in (shared.cwd / "same").read_text())
    expected = {"mine": "precious", "same": f"{first}\n", "own1": "1\n", "own2": "2\n", f"bagflow-{bag}-1/mine": "1\n"}
    expected |= {f"bagflow-{bag}-2/mine": "2\n", f"bagflow-{bag}-{second}/same": f"{second}\n"}
    for _ in range(2):
        fetched = shared.json("fetch", bag, via=shared.agent("a2"))
        assert tree(shared.cwd) == expected
        assert {file["path"] for file in fetched} == expected.keys() - {"mine"}


def test_only_an_output_goes_through_the_users_links(shared, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (shared.cwd / "link").symlink_to(outside)
    (shared.cwd / "dangling").symlink_to(outside / "new")
    (shared.cwd / "plain").touch()
    line = "mkdir -p link plain; echo {} | tee link/stray plain/inner dangling"
    assert "3 files" in shared.run("run", "--workdir", "private", line, ":::", "x").stderr
    shared.run("run", "--output", "link/wanted", "echo {} > link/wanted", ":::", "x")
    assert tree(outside) == {"wanted": "x\n"}
    (folder,) = shared.cwd.glob("bagflow-*-1")
    assert tree(folder).keys() == {"link/stray", "plain/inner", "dangling"}


def test_an_output_that_cannot_be_written_is_reported_and_spares_the_others(shared):
    (shared.cwd / "a").mkdir()
    stderr = shared.run("run", "--output", "{}", "echo {} > {}", ":::", "a", "b", status=1).stderr
    assert "a of task 1: a directory is in its way" in stderr
    (folder,) = shared.cwd.glob("bagflow-*-1")
    assert tree(shared.cwd) == {"b": "b\n", f"{folder.name}/a": "a\n"}


@isolated()
def test_an_agent_without_the_directory_gets_the_program_and_returns_its_files(mesh):
    mesh.start(slots=2, prefix=with_hidden(mesh.cwd, []))
    (mesh.cwd / "model").write_text('#!/bin/sh\necho "$1" > "result-$1"\n')
    os.chmod(mesh.cwd / "model", 0o755)
    mesh.run("run", "./model", "{}", ":::", *"abc")
    assert [(mesh.cwd / f"result-{value}").read_text() for value in "abc"] == ["a\n", "b\n", "c\n"]
    assert not list(mesh.cwd.glob("bagflow-*"))
