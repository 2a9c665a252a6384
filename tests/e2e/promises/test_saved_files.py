"""Files of values whose meaning is in doubt are never misread in silence."""

import pytest

from bagflow.planning.values import parse_arguments


def read_csv(path, content):
    path.write_text(content)
    warnings = []
    values = parse_arguments(["p"], csv_files=[str(path)], warn=warnings.append)[1]
    # The command names no column, which gets a warning of its own.
    others = [warning for warning in warnings if "is taken for the header" not in warning]
    return values.count, [warning.removeprefix(f"{path}, ") for warning in others]


@pytest.mark.parametrize("content", [b"a\rb\r", b"a\rb", b"a\r\rb\r\n"])
def test_lines_that_end_in_carriage_returns_alone_are_refused(content, tmp_path):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(ValueError, match="line 1: it has a carriage return"):
        parse_arguments(["p", "::::", str(tmp_path / "f")])


@pytest.mark.parametrize("row", ["Total,3", ",TOTAL:", "Grand total,3\n,", "sum,3"])
def test_a_last_row_of_totals_is_a_task_with_a_warning(row, tmp_path):
    count, [warning] = read_csv(tmp_path / "f", f"name,n\na,1\nb,2\n{row}\n")
    assert count == 3
    assert warning.startswith("line 4: the row")


def test_a_title_above_one_column_gets_a_warning(tmp_path):
    count, [warning] = read_csv(tmp_path / "f", "Samples of March\nfile\na.txt\n")
    assert count == 2
    assert warning.startswith("line 2: 'file' counts as a value")


@pytest.mark.parametrize("content", ["op,n\nsum,1\nmax,2\n", "file name\na.txt\n", "name\nalpha\n", "a,b\n"])
def test_plain_files_get_no_warning(content, tmp_path):
    assert read_csv(tmp_path / "f", content)[1] == []
