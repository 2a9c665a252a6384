import itertools
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

from bagflow.planning.values import from_iterable, parse_arguments
from bagflow_proto.limits import MAX_TASK_BYTES


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ab").write_text("a\nb\n")
    Path("xy").write_text("x\ny\n")
    Path("sweep.csv").write_text("rate,seed\n0.5,1\n2,7\n")


def tasks(line, **options):
    _, values = parse_arguments(line.split(), **options)
    rows = [b" ".join(row).decode() for row in values]
    assert values.count == len(rows)
    return rows


def read(content, **options):
    Path("f").write_bytes(content)
    return [value for (value,) in parse_arguments(["p", "::::", "f"], **options)[1]]


def test_the_command_ends_at_the_first_source():
    words, values = parse_arguments(["gzip", "-k", "{}", ":::", "a b", "", os.fsdecode(b"\xff\n")], null=True)
    assert words == [b"gzip", b"-k", b"{}"]
    assert (values.columns, list(values)) == (["1"], [(b"a b",), (b"",), (b"\xff\n",)])
    assert parse_arguments([":::", "echo a"])[0] == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("p ::: a b ::: x y", ["a x", "a y", "b x", "b y"]),
        ("p :::: ab xy", ["a x", "a y", "b x", "b y"]),
        ("p ::: a b :::+ x y", ["a x", "b y"]),
        ("p ::::+ ab xy", ["a x", "b y"]),
        ("p ::: 1 2 ::::+ ab xy", ["1 a x", "2 b y"]),
        ("p ::: 1 2 :::: ab :::+ x y ::: z", ["1 a x z", "1 b y z", "2 a x z", "2 b y z"]),
        ("p ::: :::", []),
    ],
)
def test_sources_multiply_and_pair(line, expected):
    assert tasks(line) == expected


def warnings(*arguments, **options):
    said = []
    list(parse_arguments(arguments, warn=said.append, **options)[1])
    return said


def test_a_pair_ends_with_its_shorter_source_and_says_so():
    assert tasks("p ::: 1 2 3 ::::+ ab") == ["1 a", "2 b"]
    assert warnings("p", ":::", "1", "2", "3", "::::+", "ab") == [
        "paired sources have 2 and 3 values; only the first 2 of each are used"
    ]


@pytest.mark.parametrize(("content", "count"), [("x\n", 1), ("x\ny\n", 0), ("x\ny\nz\n", 1)])
def test_so_does_a_pair_with_a_pipe(content, count):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[content]).start()
    assert ["differ in length" in said for said in warnings("p", "::::", "ab", "::::+", "pipe")] == [True] * count


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("line", ["p ::: a :::", "p ::: a :::+", "p ::: a :::: /dev/null", "p :::: /dev/null ::: a"])
def test_an_empty_source_among_others_is_refused(line, link):
    with pytest.raises(ValueError, match=r"is empty.*write ::: ''"):
        tasks(line, link=link)


def test_a_csv_file_with_no_rows_makes_no_tasks():
    Path("none.csv").write_text("rate\n")
    assert warnings("p", "{rate}", ":::", "a", csv_files=["none.csv"]) == ["a source is empty, so there are no tasks"]


def test_several_lines_in_one_argument_are_refused_unless_they_are_meant():
    with pytest.raises(ValueError, match=r"several lines.*:::: <\(COMMAND\).*-0"):
        warnings("p", ":::", "ab\nxy")
    assert not warnings("p", ":::", "ab\nxy", null=True)
    Path("ab\nxy").touch()
    assert not warnings("p", ":::", "ab\nxy")


def test_ranges():
    assert tasks("p", ranges=["9-11"]) == ["9", "10", "11"]
    assert tasks("p", ranges=["-1-0", "08-10"]) == ["-1 08", "-1 09", "-1 10", "0 08", "0 09", "0 10"]
    assert tasks("p", ranges=["1-11:5"]) == ["1", "6", "11"]
    assert tasks("p", ranges=["005-104:50"]) == ["005", "055"]
    with pytest.raises(ValueError, match="step must be 1 or more"):
        tasks("p", ranges=["1-9:0"])


def test_csv_columns_come_first():
    options = {"csv_files": ["sweep.csv"], "ranges": ["1-2"]}
    assert parse_arguments(["p", ":::", "a"], **options)[1].columns == ["rate", "seed", "3", "4"]
    assert tasks("p ::: a", **options) == ["0.5 1 1 a", "0.5 1 2 a", "2 7 1 a", "2 7 2 a"]


def test_csv_values_keep_their_bytes():
    Path("f").write_bytes(b'name,n\n" \xff\n",007\n')
    assert list(parse_arguments(["p"], csv_files=["f"])[1]) == [(b" \xff\n", b"007")]


@pytest.mark.parametrize("content", [b"a\n b \n", b"a\n b ", b"\xef\xbb\xbfa\r\n b \r\n", b"a\n b \n\n  \n\r\n"])
def test_lines_as_editors_save_them(content):
    assert read(content) == [b"a", b" b "]


def test_a_blank_line_between_others_is_a_value_with_a_warning():
    assert read(b"a\n\n\n \nb\n\nc") == [b"a", b"", b"", b" ", b"b", b"", b"c"]
    assert warnings("p", "::::", "f") == ["f, line 4 is blank; it counts as a value, as in GNU parallel"]


def test_a_space_at_the_end_of_a_line_is_kept_with_one_warning():
    assert read(b"a\nb \nc \n") == [b"a", b"b ", b"c "]
    assert ["line 2: the space" in said for said in warnings("p", "::::", "f")] == [True]


def test_lines_in_utf16():
    lines = [f"größe {number}" for number in range(9000)]
    assert read("\r\n".join(lines).encode("utf-16")) == [line.encode() for line in lines]
    with pytest.raises(ValueError, match="starts as UTF-16"):
        read("a\n".encode("utf-16") + b"b")


def test_lines_in_other_encodings_keep_their_bytes():
    assert read(b"gr\xf6\xdfe\n\xed\xa0\x80\n\xe2\x82") == [b"gr\xf6\xdfe", b"\xed\xa0\x80", b"\xe2\x82"]


def test_values_between_nul_bytes_are_exact():
    assert read(b"\xef\xbb\xbfa\r\0b\nc\0\0", null=True) == [b"\xef\xbb\xbfa\r", b"b\nc", b""]


def test_a_value_may_be_as_long_as_the_limit():
    assert read(b"a\n" + b"x" * MAX_TASK_BYTES + b"\nb") == [b"a", b"x" * MAX_TASK_BYTES, b"b"]


@pytest.mark.parametrize(
    ("ending", "options", "cause"),
    [
        (b"a\0b\n", {}, "f, line 30001: it has a NUL byte; .* add -0"),
        (b"x" * (MAX_TASK_BYTES + 1) + b"\n", {}, "f, line 30001: it is longer than the limit"),
        (b"1,2,3\n", {"csv_files": ["f"]}, "f, line 30001: it has 3 values"),
    ],
    ids=["NUL", "long", "CSV"],
)
def test_a_fault_far_down_is_found_before_the_first_task(ending, options, cause):
    Path("f").write_bytes(b"a,b\n" + b"1,2\n" * 29_999 + ending)
    with pytest.raises(ValueError, match=cause):
        parse_arguments(["p"] if options else ["p", "::::", "f"], **options)


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ("p ::::", {}, "needs the name of a file"),
        ("p :::: absent", {}, "cannot read absent: No such file"),
        ("p :::: .", {}, "Is a directory"),
        ("p :::: - -", {}, "only once"),
        ("p ::: a\0", {}, "NUL"),
        ("p ::::" + " ab" * 101, {}, "more than 100 sources"),
        ("p", {"ranges": ["1..5"]}, "form A-B"),
        ("p", {"ranges": ["5-1"]}, "write 1-5"),
        ("p", {"ranges": ["1-100000", "1-100000"]}, "limit of 100,000,000"),
        ("p", {"csv_files": ["sweep.csv"] * 2}, "two sources have a column named rate"),
        ("", {"csv_files": ["sweep.csv"]}, "needs a command"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_bad_sources(line, options, cause):
    with pytest.raises(ValueError, match=cause):
        parse_arguments(line.split(), **options)


def test_a_csv_without_a_header_does_not_lose_its_first_row():
    Path("f").write_text("0.5,1\n2,7\n")
    with pytest.raises(ValueError, match="add a header"):
        parse_arguments(["p"], csv_files=["f"])


def test_tasks_cannot_change_the_file_that_they_come_from():
    Path("f").write_text("".join(f"{number}\n" for number in range(30_000)))
    _, values = parse_arguments(["p", ":::", "a", "b", "::::", "f"])
    Path("f").write_text("")
    assert list(values) == [(first, b"%d" % number) for first in (b"a", b"b") for number in range(30_000)]


def test_memory_does_not_grow_with_the_bag():
    def peak_bytes(lines):
        Path("f").write_bytes(b"a value of some usual length\n" * lines)
        tracemalloc.start()
        try:
            _, values = parse_arguments(["p", "::::", "f"], ranges=["1-1000"])
            assert sum(1 for _ in itertools.islice(values, 2 * lines)) == 2 * lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(50_000) < 1.5 * peak_bytes(5_000)


def test_a_pipe_yields_each_line_as_it_comes():
    reading, writing = os.pipe()
    _, values = parse_arguments(["p", "::::", f"/dev/fd/{reading}", ":::", "x"])
    rows = iter(values)
    assert values.count is None
    os.write(writing, b"a\nb")
    assert next(rows) == (b"a", b"x")
    os.close(writing)
    assert list(rows) == [(b"b", b"x")]
    os.close(reading)


def test_a_pipe_that_is_an_inner_source_is_repeated():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=["x\ny\n"]).start()
    assert tasks("p ::: a b :::: pipe") == ["a x", "a y", "b x", "b y"]


def test_standard_input_is_the_default_source():
    script = "from bagflow.planning.values import *; _, values = parse_arguments([]); print(values.count, *values)"
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, input=b"a\nb\n") == b"None (b'a',) (b'b',)\n"
    with open("ab") as file:
        assert subprocess.check_output(command, stdin=file) == b"2 (b'a',) (b'b',)\n"


def test_python_values():
    values = from_iterable(["a", b"\xff", Path("d/e"), 3, 0.5])
    assert (values.columns, values.count) == (["1"], 5)
    assert list(values) == [(b"a",), (b"\xff",), (b"d/e",), (b"3",), (b"0.5",)]
    assert list(from_iterable([("a", 1), ["b", 2]])) == [(b"a", b"1"), (b"b", b"2")]
    named = from_iterable([{"rate": 1, "seed": 2}, {"seed": 4, "rate": 3}])
    assert (named.columns, list(named)) == (["rate", "seed"], [(b"1", b"2"), (b"3", b"4")])
    assert from_iterable([]).count == 0


def test_a_range_is_counted_without_being_read():
    values = from_iterable(range(5, 10**8, 2))
    assert (values.count, next(iter(values))) == (49_999_998, (b"5",))


def test_a_generator_is_read_lazily():
    values = from_iterable(itertools.count())
    assert values.count is None
    assert list(itertools.islice(values, 2)) == [(b"0",), (b"1",)]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ("abc", "must be a list"),
        (range(10**10), "limit of 100,000,000"),
        (range(10**30), "limit of 100,000,000"),
        (reversed(range(10**10)), "limit of 100,000,000"),
        (itertools.repeat("a", 10**10), "limit of 100,000,000"),
        (type("Frame", (list,), {"columns": ["a"]})(), "gives its columns"),
        (["a", None], "item 2: a value must be text"),
        (["a", "b\0"], "item 2: .*NUL"),
        ([(1, 2), (1,)], "item 2 has 1 values"),
        ([{"a": 1}, {"b": 1}], "item 2 must be a dict with the keys of the first"),
    ],
)
def test_bad_python_values(items, cause):
    with pytest.raises(ValueError, match=cause):
        from_iterable(items)
