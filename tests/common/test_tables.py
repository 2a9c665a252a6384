import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bagflow_common.errors import BadInput
from bagflow_common.tables import CsvTable, read_rtt_matrix
from bagflow_proto.limits import MAX_TASK_BYTES

CLEAN = [["name", "rate"], ["a, b", "0.5"], ["café", "2"]]
SAVED = {
    "clean": 'name,rate\n"a, b",0.5\ncafé,2\n',
    "byte-order mark": '\ufeff"name",rate\n"a, b",0.5\ncafé,2\n',
    "CRLF": 'name,rate\r\n"a, b",0.5\r\ncafé,2\r\n',
    "CR": 'name,rate\r"a, b",0.5\rcafé,2\r',
    "no last newline": 'name,rate\n"a, b",0.5\ncafé,2',
    "semicolons": "name;rate\na, b;0.5\ncafé;2\n",
    "tabs": "name\trate\na, b\t0.5\ncafé\t2\n",
    "declared separator": "sep=;\nname;rate\na, b;0.5\ncafé;2\n",
    "blank rows": "\n" * 70 + ',\nname,rate\n\n"a, b",0.5\n , \ncafé,2\n\n\n',
    "spaces after commas": 'name, rate\n"a, b", 0.5\ncafé, 2\n',
    "empty columns at the right": 'name,rate,,\n"a, b",0.5,,\ncafé,2\n',
}
TITLES = ["Sweep\n", "Sweep\n\n", "Sweep,\n", "# made: today\n# by: us\n", "Sweep, second try, final\n"]


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def read(path, required=()):
    table = CsvTable(path, required)
    return [table.columns, *(row.cells for row in table)]


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_rows(form, save):
    assert read(save(SAVED[form])) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_its_byte_order_mark(encoding, save):
    assert read(save(("\ufeff" + SAVED["tabs"]).encode(encoding))) == CLEAN


def test_a_quoted_value_may_have_several_lines(save):
    assert read(save('a,b\n1,"x\ny, z"\n'))[1:] == [["1", "x\ny, z"]]
    assert read(save('a\tb\n1\t"x\ny"\n'))[1:] == [["1", "x\ny"]]


@pytest.mark.parametrize("form", ["clean", "semicolons"])
@pytest.mark.parametrize("title", TITLES)
def test_a_title_is_skipped_if_the_columns_are_known_and_otherwise_named(title, form, save):
    path = save(title + SAVED[form])
    assert read(path, ["rate", "name"]) == CLEAN
    with pytest.raises(BadInput, match=r"line \d: .*title"):
        read(path)


def test_one_column(save):
    assert read(save("line\na; b\nc\td\ne | f\n")) == [["line"], ["a; b"], ["c\td"], ["e | f"]]
    assert read(save('line\n"a,b"\n"c,d"\n')) == [["line"], ["a,b"], ["c,d"]]
    assert read(save('line\n"a;b"\n"c;d"\n')) == [["line"], ["a;b"], ["c;d"]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Files\n\nfile\na\n", "line 1: this looks like a title"),
        ("a,b\n1,2\n\n3\n", "line 4: it has 1 values, but the header in line 1 names 2"),
        ('a,b\n"1\n1",2\n3,4,5\n', "line 4: it has 3 values.*quote"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3: a quoted value does not end"),
        ("a,a\n1,2\n", "line 1: 2 columns are named 'a'"),
        ("a,b\n1,2\na,b\n", "line 3: the header is repeated"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "starts as UTF-16"),
        (b"PK\3\4\0\0", "line 1: .*workbooks"),
        ('a\tb\n1\t"\n2\tx\n3\t"\n4\ty\n', "line 2: .*one row of several"),
        ('a,b,c\r\n1,",x\r\n2,",y\r\n', "line 2: .*one row of several"),
        ('a, b\n1, "\n2, "\n', "line 2: .*one row of several"),
        ('a\n"\nb\n"\n', "line 2: .*one row of several"),
        ('a\tb\n1\t"big\n2\t5"\n', "line 2: .*one row of several"),
        (b"gr\xf6\xdfe,b\n1,2\n", "line 1: the header is not UTF-8"),
        ("a\n" + "x" * (MAX_TASK_BYTES + 1), "line 2: it is longer than the limit"),
    ],
    ids=lambda value: repr(value[:25]),
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(content, cause, save):
    with pytest.raises(BadInput, match=cause):
        read(save(content))


def test_a_missing_file_or_column(save, tmp_path):
    with pytest.raises(BadInput, match=r"cannot read .*absent: No such file"):
        CsvTable(tmp_path / "absent")
    with pytest.raises(BadInput, match="no column is named site"):
        CsvTable(save("name,rate\na,1\n"), ["name", "site"])


def test_numbers(save):
    table = CsvTable(save("Name;Speed\n a ;0,5\nb;1,250\nc;-1\n;nan\n"), ["name", "speed"])
    first, *bad = table
    assert (table.text(first, "name"), table.number(first, "speed")) == ("a", 0.5)
    for row, cause in zip(bad, ["line 3: 1,250 could mean 1.250 or 1250", "not '-1'", "not 'nan'"], strict=True):
        with pytest.raises(BadInput, match=cause):
            table.number(row, "speed")
    with pytest.raises(BadInput, match="line 5: name is empty"):
        table.text(bad[-1], "name")


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    rows=st.lists(st.lists(st.text('a1 ,;\t|"\n\ré'), min_size=3, max_size=3), max_size=5),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_saves_is_read_back(rows, separator, quoting, tmp_path_factory):
    rows = [["x", "y", "z"], *(row for row in rows if "".join(row).strip())]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    try:
        assert read(path) == rows
    except BadInput:
        # Such a value could also be several rows with stray quotes.
        assert any(cell.count(separator) >= 2 and len(f".{cell}.".splitlines()) > 1 for row in rows for cell in row)


@pytest.mark.parametrize(
    "content",
    [",a,b\na,0.5,30\nb,31,1\n", "\ufeffsite;a;b\r\n\r\nB;31;1\r\na;0,5;30\r\n", "\ta\tb\na\t.5\t3e1\nb\t31\t1"],
)
def test_a_matrix(content, save):
    matrix = read_rtt_matrix(save(content))
    assert matrix.sites == ["a", "b"]
    assert matrix.rtt_ms == {"a": {"a": 0.5, "b": 30}, "b": {"a": 31, "b": 1}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (",a,b\na,1,2\n", "site b has a column but no row"),
        (",a\na,1\nc,1\n", "line 3: the first row names no site 'c'"),
        (",a\na,1\na,1\n", "line 3: site a has a second row"),
        (",a,b\na,1,\nb,1,1\n", "line 2: b must be a number"),
        (",a\na,1e9\n", "the unit is milliseconds"),
        ("Round trips,,\n,a,b\na,1,2\nb,2,1\n", "title"),
    ],
)
def test_a_bad_matrix(content, cause, save):
    with pytest.raises(BadInput, match=cause):
        read_rtt_matrix(save(content))
