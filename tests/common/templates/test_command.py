import os
import shutil
import subprocess

import pytest

from bagflow_common.errors import BadInput
from bagflow_common.templates.command import Template, has_placeholder, render_paths
from bagflow_proto.v1.bag_pb2 import Command
from support.isolation import require

PATHS = ["a.b/c.d.e", "/a", "a/", "a/b/", ".bashrc", "a/.b", "/", "", "a//b", "a.", "../x.", "a.b/c", "//a", "a b.c d"]


def template(*words, columns=("1",)):
    return Template(Command(words=map(os.fsencode, words), columns=columns))


def render(*words, values=("dir/a.txt",), columns=None):
    parsed = template(*words, columns=columns or [str(n + 1) for n in range(len(values))])
    return [os.fsdecode(word) for word in parsed.render([os.fsencode(value) for value in values], 7, 3)]


def test_each_placeholder():
    assert render("p", "{}", "{.}", "{/}", "{//}", "{/.}", "{#}", "{%}") == [
        *("p", "dir/a.txt", "dir/a", "a.txt", "dir", "a", "7", "3")
    ]
    assert render("p", "{2/}-{1.}", "{-1//}", values=["a.b", "c/d"]) == ["p", "d-a", "c"]


def test_placeholders_agree_with_gnu_parallel(tmp_path):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    words = [
        "printf",
        "<%s>",
        "{}",
        "{.}",
        "{/}",
        "{//}",
        "{/.}",
        "{#}",
        "x{}y",
        "{1}",
        "{1.}",
        "{2/}",
        "{1//}",
        "{-1/.}",
    ]
    expected = subprocess.run(
        ["parallel", "--will-cite", "-kq", "-j1", *words, "{%}", ":::", *PATHS, ":::", "d/e.f"],
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)},
        capture_output=True,
        check=True,
    ).stdout
    parsed = template(*words, "{%}", columns=["1", "2"])
    printed = [parsed.render([path.encode(), b"d/e.f"], number, 1)[2:] for number, path in enumerate(PATHS, 1)]
    assert b"".join(b"<%s>" % word for words in printed for word in words) == expected


def test_values_are_appended_only_without_a_placeholder():
    assert render("gzip", "-k", values=["a b", "c"]) == ["gzip", "-k", "a b", "c"]
    assert render("echo", "{#}") == ["echo", "7"]
    assert render("echo", "{{}}") == ["echo", "{}", "dir/a.txt"]


def test_with_no_command_the_value_is_the_line():
    assert render(values=["echo {} $HOME | wc"]) == ["-c", "echo {} $HOME | wc"]
    assert render(values=["echo", "a"]) == ["-c", "echo a"]
    assert render(values=["-x"]) == ["-c", " -x"]
    assert template().needs_shell
    assert template().display([b"echo 'a'"], 1, 1) == b"echo 'a'"


def test_bytes_that_are_not_utf8_pass_unchanged():
    assert template(b"\xff{\xfe}", b"\xe9{.}").render([b"\xfd\n.x"], 1, 1) == [b"\xff{\xfe}", b"\xe9\xfd\n"]


def test_columns_by_name():
    columns = ["Rate", "input file", "v1.0", "größe"]
    words = render(
        "p",
        "{Rate}",
        "{rate}",
        "{input file/.}",
        "{v1.0}",
        "{größe}",
        "{2}",
        columns=columns,
        values=["1", "d/e.f", "3", "4"],
    )
    assert words == ["p", "1", "1", "e", "3", "4", "d/e.f"]


@pytest.mark.parametrize("typo", ["nmae", "nmae.", "print", "inptu file"])
def test_an_unknown_column_is_refused_with_the_columns_and_the_escape(typo):
    with pytest.raises(BadInput) as error:
        template("p", "{" + typo + "}", columns=["name", "input file"])
    assert "name, input file" in str(error.value)
    assert "{{" + typo + "}}" in str(error.value)
    assert render("p", "{{" + typo + "}}{name}", columns=["name", "input file"], values="ab") == [
        "p",
        "{" + typo + "}a",
    ]


def test_a_position_beyond_the_values_is_refused():
    with pytest.raises(BadInput, match=r"each task has 1. For the text itself, write \{\{3\}\}"):
        template("grep", "[0-9]{3}", "{}")


@pytest.mark.parametrize(
    "text",
    [
        "${HOME}",
        "${1}",
        "${#}",
        "${x:-a}",
        "{print $1}",
        "{a,b}",
        "{1..3}",
        '{"a": 1}',
        "{{.Id}}",
        "{ }",
        "{",
        "}{",
        "x{2,3}",
        "{0}",
    ],
)
@pytest.mark.parametrize("columns", [["1"], ["name"]])
def test_other_braces_stay(text, columns):
    assert render("p", text, "{}", columns=columns) == ["p", text, "dir/a.txt"]


def test_names_are_plain_text_without_named_columns():
    assert render("p", "{name}", "{{name}}") == ["p", "{name}", "{{name}}", "dir/a.txt"]


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        (["sh", "-c", "echo {}"], "runs values as code"),
        (["env", "A=1", "/bin/bash", "-e", "-lc", "echo {}"], "runs values as code"),
        (["bash -c 'echo {}'"], "runs values as code"),
        (["eval echo {}"], "runs values as code"),
        (["sh", "-c"], "runs values as code"),
        (["echo ${name} {}"], "for the column, write {name}"),
        (["sh", "-c", 'echo "$1"', "_", "{}"], None),
        (["sh -c 'echo $1' _ {} | wc"], None),
        (["ssh", "-c", "{}"], None),
        (["grep", "a|b", "{}"], None),
        (["echo {} {1..3} ${##}"], None),
    ],
)
def test_warnings(words, warning):
    assert [warning in found for found in template(*words, columns=["name"]).warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("words", "program"),
    [
        (["./model", "{}"], b"./model"),
        (["gzip", "-k"], b"gzip"),
        (["./{}", "a"], None),
        (["./model {} > out"], b"./model"),
        (["./model"], b"./model"),
        (["./model{}"], None),
        (["cd a; ./model"], None),
        ([], None),
    ],
)
def test_program(words, program):
    assert template(*words).program == program


def test_uses_number():
    assert template("echo {#}").uses_number
    assert not template("echo ${#} {{#}} {%}").uses_number


def test_display_reads_like_the_command():
    assert template("gzip", "-k").display([b"a b"], 1, 1) == b"gzip -k 'a b'"
    assert template('echo {} "{}" > {#}.out').display([b"$a"], 4, 1) == b"echo '$a' \"\\$a\" > 4.out"


def test_a_task_with_the_wrong_number_of_values_is_refused():
    with pytest.raises(BadInput, match="has 0 values"):
        template("echo {1}").render([], 1, 1)


def test_paths():
    named, plain = Command(columns=["name"]), Command(columns=["1"])
    assert render_paths(b"out/{name/.}-{#}.txt", named, [b"a/b c.d"], 5) == [b"out/b c-5.txt"]
    assert render_paths(b"data", plain, [b"a"], 5) == [b"data"]
    assert has_placeholder(b"{#}", plain)
    assert not has_placeholder(b"{{}}", plain)
    with pytest.raises(BadInput, match="slot"):
        has_placeholder(b"out{%}", plain)
