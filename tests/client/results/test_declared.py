"""`--input` and `--output`, with wildcards, times and repairs."""

import os
import random

import pytest


@pytest.fixture
def home(standing_mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(standing_mesh, "cwd", tmp_path)
    return standing_mesh


def names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def test_wildcards_match_as_in_a_shell_but_values_stay_text(home, tmp_path):
    (tmp_path / "lib/deep").mkdir(parents=True)
    for name in ("a.py", "b.py", ".hidden.py", "c.txt", "lib/deep/d.sh", "x[1]*", "x1y", "x1y.in"):
        (tmp_path / name).write_text(name)
    before = names(tmp_path)
    line = "echo $(find . -type f | LC_ALL=C sort); touch {}.one {}.two unwanted x1z.one; "
    line += "mkdir results/{#}; > results/{#}/f"
    declared = "--input", "*.py", "--input", "**/*.sh", "--input", "{}", "--output", "{}.*", "--output", "results/"
    stdout = home.run("run", "-k", *declared, line, ":::", "x[1]*", "x1y").stdout
    assert stdout.splitlines() == [f"./a.py ./b.py ./lib/deep/d.sh ./{value}" for value in ("x[1]*", "x1y")]
    made = ["x[1]*.one", "x[1]*.two", "x1y.one", "x1y.two", "results/1/f", "results/2/f"]
    assert names(tmp_path) == sorted(before + made)


def test_a_wildcard_that_matches_nothing_is_an_error(home, tmp_path):
    assert "*.py: no file matches" in home.run("run", "--input", "*.py", "true", ":::", "1", status=2).stderr
    (tmp_path / "a.in").touch()
    stderr = home.run("run", "--input", "{}", "--output", "{.}.*", "true", ":::", "a.in", status=1).stderr
    assert "did not write its output a.*" in stderr


def test_tasks_share_an_output_directory_and_a_clash_in_it_keeps_both(home, tmp_path):
    (tmp_path / "results").mkdir()
    line = "echo {} | tee results/{} > results/last"
    stderr = home.run("run", "--output", "results", line, ":::", "a", "b", status=1).stderr
    (aside,) = tmp_path.glob("bagflow-*/results/last")
    assert str(aside.relative_to(tmp_path)) in stderr
    assert {aside.read_text(), (tmp_path / "results/last").read_text()} == {"a\n", "b\n"}
    assert names(tmp_path / "results") == ["a", "b", "last"]


def test_files_keep_their_times_in_and_out_whatever_their_size(home, tmp_path):
    sizes = {"empty": 0, "small": 100, "large": 40_000} | {f"many{n}": 30_000 for n in range(10)}
    (tmp_path / "in").mkdir()
    for number, (name, size) in enumerate(sizes.items()):
        (tmp_path / "in" / name).write_bytes(random.Random(number).randbytes(size))
        os.utime(tmp_path / "in" / name, ns=(0, 1_500_000_000_123_456_789 + number))
    home.run("run", "--input", "{}", "--output", "out{#}", "cp -a {} out{#}", ":::", "in", "in")

    def versions(directory):
        return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in (tmp_path / directory).iterdir()}

    assert versions("out1") == versions("out2") == versions("in")


def test_repaired_inputs_are_used_by_a_retry_and_wait_brings_the_files(home, tmp_path):
    (tmp_path / "script").write_text('grep good "$1" > "$1.out"\nexit 1\n')
    (tmp_path / "a").write_text("bad\n")
    declared = "--input", "script", "--input", "{}", "--output", "{}.out"
    bag = home.submit(*declared, "sh", "script", "{}", ":::", "a")
    home.run("wait", bag, status=1)
    (tmp_path / "script").write_text('grep good "$1" > "$1.out"\n')
    (tmp_path / "a").write_text("good\n")
    home.run("retry", bag)
    (tmp_path / "other").mkdir()
    assert f"bagflow fetch {bag}" in home.run("wait", bag, cwd=tmp_path / "other").stderr
    assert names(tmp_path) == ["a", "script"]
    home.run("wait", bag)
    assert (tmp_path / "a.out").read_text() == "good\n"
