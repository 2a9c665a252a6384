"""Command lines for GNU parallel give the same output here, or are refused with the way to write them."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import bagflow
from bagflow.cli import group
from bagflow.connecting.jobs import count_jobs
from bagflow.planning.plan import plan_bag
from support.isolation import require

SHOW = "() { printf '<%s>' \"$@\"; echo; }"
AWKWARD = ["a b", "it's", '"', "$(touch ran)", "; touch ran", "`touch ran`", "*", "", "{}", "\\", "x=1"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """It has a program `show`, and the exported function `shown`, which print their arguments."""
    monkeypatch.chdir(tmp_path)
    for name in ("BAGFLOW_CONNECT", "PARALLEL", "PARALLEL_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("BASH_FUNC_shown%%", SHOW)
    monkeypatch.setenv("PARALLEL_SHELL", "bash")
    Path("show").write_text(f'#!/bin/sh\nshow{SHOW}\nshow "$@"\n')
    Path("show").chmod(0o755)
    Path("birds").write_text("wren\nbarn owl\nkite\n")
    Path("sites.tsv").write_text("site\tfile\nfen\td/a.x.gz\nmoor\tb.y\nbay\tc\n")


def dry_run(line):
    return CliRunner().invoke(group.bagflow, ["run", "--dry-run", *shlex.split(line)], catch_exceptions=False)


def bash(script):
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


def gnu(line):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    return bash(f"parallel --will-cite -k {shlex.join(shlex.split(line))}")


@pytest.mark.parametrize(
    "line",
    [
        "-n2 show in/{}.x {#} ::: a 'b c' d",
        "--max-args 2 show {2} {-1} ::: a b c",
        "-N2 show in/{}.x {1}-{2} {2} ::: a 'b c' d",
        "-qN2 show {1} {2} 'to {}!' ::: a b c",
        """-N3 'show "in/"{.} {3/} && show {#}' ::: a.b 'c d' e/f g""",
        "-N2 show {3} x{} ::: a b c ::: 1",
        "-N0 show x {} ::: a b",
        "-n0 'show {#}' ::: a b",
        "-N2 ::: show a show b",
        "-j3 -X show -i={/.} end ::: a/b.c d e f g h i",
        "-P2 -m 'show [{}]' ::: a b c",
        "--jobs 2 -X -n3 show ::: a b c d e f",
        "-j4 --xargs show ::: a b c",
        "--link show ::: a b c d e :::: birds ::: x y",
        "--xapply -a birds --arg-file sites.tsv show {2} {1}",
        "-a birds show ::: x y",
        "-a sites.tsv --header : --plus show {site} {file/.} {2..}",
        r"-a sites.tsv -C '\t' -N2 show {4} {1}",
        "-I @@ show @@.x {} {1} {.} ::: a.b",
        "--replace {x} 'show {x}-{#} {}' ::: 'a b'",
        "-I % show {%}% -j1 ::: a",
        "--plus show {+/} {+.} {+..} {+...} {..} {...} {/..} {/...} ::: d.e/a.b.c.d a.b a d.e/f /a.b.c .a. ''",
        "--plus show {:-no} {#a.*b} {##a.*b} {%b.*} {%%b.*} {/b/_} {//b/_} {/#a/} {/%c/.x} ::: abcabc 0 '' cab",
        "--plus show {:1} {:1:2} {^a} {^^[ab]} {,C} {,,.} {2%c} {-1:1} ::: abCab Cab ::: cc",
        "--plus -N2 show {0#} {##} ::: a b c d e f g h i j k l m n o p q r s",
        "--plus show {choose_k} ::: a b c ::: a b c",
        "--plus show {1uniq}-{2} ::: a b ::: b a",
        "'show -v' {} '|' tr a-z A-Z ::: 'a b'",
        "N=7 printenv N {} ::: N",
        "shown {.} ';' shown end ::: 'a b.c'",
        "-q shown '|' '$HOME' ::: 'a b'",
        "-q shown ::: 'a b'",
        "cd {} '&&' pwd ::: /",
    ],
)
def test_the_output_is_that_of_gnu_parallel(line):
    ours = dry_run(line)
    assert ours.exit_code == 0, ours.stderr
    assert bash(ours.stdout) == gnu(line) != ""


@pytest.mark.parametrize(
    "words",
    [
        "cat {} '|' wc",
        "gzip -d '<' {}",
        "cat {} '>'{.}.out",
        "grep -c x {} '>' {}.count",
        r"sleep {}\; echo done",
        r"echo now\; echo {}",
        "[ -f {} ] '||' echo gone",
        "sort {} '2>&1'",
        """echo '"$HOME"'""",
        "echo '$HOME/{}'",
        "echo '$(date)'",
        "ls '{}/*.txt'",
        "wc '*.tsv'",
        "convert '-resize 50%' {}",
        r"""perl -e \''print 1'\'""",
    ],
)
def test_a_word_that_gnu_parallel_gives_to_a_shell_is_refused_with_both_ways_out(words):
    refused = dry_run(f"{words} ::: a")
    assert (refused.exit_code, refused.stdout) == (2, "")
    (line,) = re.findall(r"as one word: (.*)\. To pass it as it stands, add -q", refused.stderr)
    assert shlex.split(line) == [" ".join(shlex.split(words))]
    assert dry_run(f"{line} ::: a").exit_code == 0
    expected = [word.replace("{}", "a").replace("{.}", "a") for word in shlex.split(words)]
    assert shlex.split(dry_run(f"-q {words} ::: a").stdout)[: len(expected)] == expected


@pytest.mark.parametrize(
    "words",
    [
        "grep -c '>'",
        "zgrep -m 1 -E 'a|b$'",
        "cut -d '|' -f 1",
        "tr '|' ';'",
        "awk -F '|' '{print $NF; n++}'",
        "sed -e 's/$x/;/' -e '$d'",
        """sh -c 'cat "$1" | wc > $HOME/n' _""",
        "env A=1 python3 -c 'import sys; print(1 > 0)'",
        "find . -name '*.tsv' -exec cat ';' -newer",
        "git commit -m 'Fix a fault'",
        "convert -resize '100x100>'",
        "curl 'http://host/?a=1&b=2'",
        "'/opt/my tools/run' -v",
    ],
)
def test_words_that_are_the_programs_own_stay_as_they_are(words):
    result = dry_run(f"{words} ::: a")
    assert (shlex.split(result.stdout), result.stderr) == ([*shlex.split(words), "a"], "")


def test_a_list_from_python_is_never_a_shell_line(caplog):
    assert list(bagflow.shell_lines(["cat", "{}", "|", "wc"], ["a"])) == [b"cat a '|' wc"]
    assert "`|` is passed to the program" in caplog.text


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-X 'cat {};rm x' ::: a b", "put a space"),
        ("""-N2 'show "to {}"' ::: a b""", "put a space"),
        ("-n2 'f={}; show $f' ::: a b", "f=({})"),
        ("-N2 show {3} ::: a b", "each task has 2"),
        ("-n-1 show ::: a", "whole number"),
        ("-I '' show ::: a", "-I takes"),
        ("show {..} ::: a", "needs --plus"),
        ("--plus show {host} ::: a", "$BAGFLOW_AGENT"),
        ("--plus 'show {%(}' ::: a", "regular expression"),
        ("--plus show {#} {uniq} ::: a ::: b", "leaves tasks out"),
        ("'{} | wc' ::: 'ls -l'", "eval {}"),
        ("--csv echo {1} :::: birds", "--csv takes a file"),
        ("--timeout 200% show ::: a", "--speculate"),
        ("--env _ show ::: a", "name each variable"),
        ("--wd {//} show ::: a/b", "cd {//}"),
        ("--workdir ... show ::: a", "private"),
        ("-j2 --slots 4 --max-running 3 show ::: a", "only one"),
    ],
)
def test_refusals(line, advice):
    result = dry_run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert advice in result.stderr


def test_the_options_in_gnu_parallels_variable_get_a_warning(monkeypatch):
    for text, is_warned in (("-k -j4", True), ("--will-cite", False), ("4", False)):
        monkeypatch.setenv("PARALLEL", text)
        assert ("$PARALLEL" in dry_run("show ::: a").stderr) == is_warned


@pytest.mark.parametrize("name", [".parallel/config", ".parallelrc", "own/config", "xdg/parallel/config"])
def test_the_options_in_gnu_parallels_files_get_a_warning(name, monkeypatch):
    monkeypatch.setenv("PARALLEL_HOME", os.path.abspath("own"))
    monkeypatch.setenv("XDG_CONFIG_HOME", os.path.abspath("xdg"))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    for text, is_warned in ((b"# caf\xe9\n--gnu\n--keep-order\n", True), (b"--will-cite\n  # -k\n--bar\n", False)):
        Path(name).write_bytes(text)
        result = dry_run("show ::: a")
        assert (result.stdout, name in result.stderr) == ("show a\n", is_warned)


def test_a_lone_program_under_quote_travels_to_a_private_directory():
    plan = plan_bag(["./show"], ["a b"], {"quote": True, "workdir": "private"})
    assert (plan.command.program.path, printed(plan)) == (b"show", "<a b>\n")


def printed(plan):
    commands = (plan.template.render(task.values, task.number, 1) for task, _ in plan.tasks())
    return "".join(subprocess.check_output(["bash"] * plan.template.needs_shell + it, text=True) for it in commands)


@pytest.mark.parametrize("command", [["show", "-{}-"], "show -{}-", 'show "-{}-"', "show '-{}-' | cat"])
@pytest.mark.parametrize("options", [{"max_replace_args": 4}, {"context_replace": True}])
def test_the_values_of_a_batch_stay_text(command, options):
    assert printed(plan_bag(command, AWKWARD, options)).replace("\n", "") == "".join(f"<-{it}->" for it in AWKWARD)
    assert not Path("ran").exists()


@pytest.mark.parametrize("command", [["show", "{}", "{.}"], "show {} {.} | cat"])
def test_a_full_batch_still_starts(command):
    values = [f"{number}'s.txt" for number in range(6000)]
    plan = plan_bag(command, values, {"context_replace": True, "jobs": 1})
    assert 1 < plan.values.count < 10
    assert sorted(re.findall("<(.*?)>", printed(plan))) == sorted(values + [it[:-4] for it in values])


@pytest.mark.parametrize("options", ["--xargs", "-j3 -m", "-j2 -X"])
def test_a_long_list_makes_as_many_commands_as_in_gnu_parallel(options):
    Path("many").write_text("".join(f"file{number}\n" for number in range(10_000)))
    line = f"{options} echo :::: many"
    assert dry_run(line).stdout.count("\n") == gnu(line).count("\n") > 1


def test_a_table_with_another_separator_is_told_so():
    assert r"line 1: it has no ',', so it is one column; if '\t' sep" in dry_run("-C , show :::: sites.tsv").stderr


def test_a_batch_of_a_stream_does_not_wait_for_more():
    def values():
        yield from "ab"
        raise AssertionError

    assert next(bagflow.shell_lines("show", values(), max_args=2)) == b"show a b"


def test_each_value_of_a_batch_has_its_own_files():
    options = {"max_args": 2, "input": "{}", "output": ["{.}.out", "{2}.second"]}
    plan = plan_bag("true", ["birds", "sites.tsv", "show"], options)
    assert [[file.path for file in task.inputs] for task, _ in plan.tasks()] == [[b"birds", b"sites.tsv"], [b"show"]]
    with pytest.raises(bagflow.InputError, match=r"tasks 1 and 2 both name the output a.out"):
        plan_bag("true", ["a.x", "b", "c", "a.y"], {"max_args": 2, "output": "{.}.out"})


def test_the_sources_are_keywords_too():
    def lines(command, values=None, **options):
        return [line.decode() for line in bagflow.shell_lines(command, values, **options)]

    assert lines("p {site}", arg_file=Path("sites.tsv"), header=":") == ["p fen", "p moor", "p bay"]
    assert lines("p {2} {1}", ["a,b"], colsep=",") == ["p b a"]
    assert lines("p", ["x", "y"], range="0-10:5", link=True) == ["p 0 x", "p 5 y", "p 10 x"]
    assert lines("p {file}", csv="sites.tsv", max_replace_args=1) == ["p d/a.x.gz", "p b.y", "p c"]
    assert lines("p @ {%.x}", ["a.x"], replace="@", plus=True) == ["p a.x a"]
    with pytest.raises(bagflow.InputError, match="one text"):
        lines("p", [("a", "b")], colsep=",")


@pytest.mark.parametrize(("text", "count"), [("3", 3), ("50%", 3), ("200%", 10), ("+2", 7), ("-1", 4), ("-9", 1)])
def test_jobs_on_five_cores(text, count):
    assert count_jobs(text, 5) == count
