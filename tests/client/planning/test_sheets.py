"""Sample sheets, with and without a header."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from bagflow.planning.values import parse_arguments
from support.isolation import require


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, command, **options):
    """The rows, and the warnings."""
    Path("s").write_text(content)
    said = []
    _, values = parse_arguments(command.split(), warn=said.append, **options)
    return [[cell.decode() for cell in row] for row in values], said


def read_csv(content, command, **options):
    return read(content, command, csv_files=["s"], **options)


@pytest.mark.parametrize("command", ["echo {1} {2}", "echo"])
@pytest.mark.parametrize(
    "content",
    [
        "s1\tleft\ns2\tright\n",
        "liver\ta.fq\nheart\tb.fq\n",
        "liver\t0.5\nheart\t12\n",
        "a\tcase\nb\tcontrol\nc\tcase\n",
    ],
)
def test_a_first_row_that_is_like_the_others_is_no_header(content, command):
    first = " ".join(content.splitlines()[0].split())
    with pytest.raises(ValueError, match=rf"line 1: '{first}' would be taken for the header.*--colsep '\\t'"):
        read_csv(content, command)


def test_any_other_first_row_is_named_unless_the_command_uses_its_names():
    content = "tissue,side\nheart,left\n"
    rows, (said,) = read_csv(content, "echo {1} {2}")
    assert rows == [["heart", "left"]]
    assert "'tissue side' is taken for the header" in said
    assert "--colsep ','" in said
    assert read_csv(content, "echo {Tissue.} {2}") == (rows, [])
    assert read_csv(content, "echo {1}", path_templates=[b"{side}.txt"]) == (rows, [])


def test_a_header_may_look_like_values_if_the_command_names_it():
    assert read_csv("name,2020\na,5\n", "echo {name} {2}") == ([["a", "5"]], [])


@pytest.mark.parametrize(
    "title",
    [
        "Run 7\n",
        "Run 7,\n,\n",
        "Sample\n",
        "# made, today\n",
        "Run 7, second try, final\n",
        "[Header],\nDate,today\n,\n[Reads],\n151,\n,\n[Data],\n",
    ],
)
def test_the_commands_names_find_the_header_below_a_title(title):
    rows, (said,) = read_csv(f"{title}sample,r1\na,a.fq\nb,b.fq\n", "echo {sample} {r1}")
    assert rows == [["a", "a.fq"], ["b", "b.fq"]]
    assert f"the header is in line {len(title.splitlines()) + 1}" in said


def test_a_value_that_equals_a_misspelt_name_is_no_header():
    assert read_csv("name,group\na,case\nb,control\n", "echo {case}")[0] == [["a", "case"], ["b", "control"]]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (",,mg\na,x,1\nb,y,2\n", "line 2: it is mostly empty"),
        ("a,x,1\nb,y,2\nMade in May,,\n", "line 4: it is mostly empty"),
        ("a,x,1\nb,y,2\nTotal,,3\n", "line 4: the row 'Total' counts as a task"),
        ("a,,1\nb,y,2\nc,z,\n", None),
    ],
)
def test_a_row_of_units_or_totals_is_a_task_with_a_warning(content, warning):
    content = "name,site,dose\n" + content
    for rows, said in (read_csv(content, "p {name}"), read(content, "p :::: s", colsep=",", header=":")):
        assert (len(rows), [warning in text for text in said]) == (3, [True] * bool(warning))


def test_colsep_says_that_it_keeps_quotes():
    rows, (said,) = read('"a",1\n', "p :::: s", colsep=",")
    assert (rows, "quotes are part of a value" in said) == ([['"a"', "1"]], True)


def test_ditto_marks_are_refused_with_a_way_to_read_them():
    content = 'name\tsite\na\tlab\nb\t"\nc\t"\nd\thome\n'
    with pytest.raises(ValueError, match=r"line 3: .*--colsep '\\t'.*--header :"):
        read_csv(content, "echo {name}")
    rows, _ = read(content, "echo {name} :::: s", colsep=r"\t", header=":")
    assert rows == [["a", "lab"], ["b", '"'], ["c", '"'], ["d", "home"]]


@pytest.mark.parametrize(
    ("content", "options", "sources"),
    [
        ('a\t"b c"\n d \t\n', {"colsep": r"\t"}, ":::: s"),
        ("a   b\nc d\n", {"colsep": " +"}, ":::: s ::: x y"),
        ("a|b\nc|d\n", {"colsep": r"\|"}, "::: x y ::::+ s"),
        ("", {"colsep": ","}, "::: a,b c,d"),
        ("x\ty\na\tb\n", {"header": ":"}, ":::: s"),
        ("", {"header": ":"}, "::: x 1 2 ::: y 3 4"),
    ],
)
def test_colsep_and_header_agree_with_gnu_parallel(content, options, sources, tmp_path):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    rows, _ = read(content, f"p {sources}", **options)
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    template = "|".join(f"{{{number + 1}}}" for number in range(len(rows[0])))
    expected = subprocess.check_output(
        ["parallel", "--will-cite", "-kq", *flags, "echo", template, *sources.split()],
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)},
        text=True,
    )
    assert ["|".join(row) for row in rows] == expected.splitlines()


def test_an_empty_file_has_whichever_columns_are_asked_for():
    Path("s").touch()
    values = parse_arguments(["p", "{3}", "::::", "s"], colsep=",")[1]
    assert (values.columns, values.count) == (["1", "2", "3"], 0)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("a,b\n\nc\n", {"colsep": ","}, "s, line 3: --colsep splits it into 1 values, but the first into 2"),
        ("a,b\nc,d,e\n", {"colsep": ","}, "s, line 2: .* 3 values"),
        ("a|b\n", {"colsep": "|"}, "matches everywhere"),
        ("a.b\n", {"colsep": "."}, "matches everywhere"),
        ("a b\n", {"colsep": "[[:space:]]"}, "no classes"),
        ("a(b\n", {"colsep": "("}, "not a regular expression"),
        ("a\ta\n", {"header": ":"}, "2 columns are named 'a'"),
        ("a\n", {"header": "1"}, "only a colon"),
    ],
)
def test_bad_splits(content, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, "p :::: s", **options)
