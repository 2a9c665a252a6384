"""What a task does on a far agent shows in the user's directory."""

import gzip
import os

import pytest


@pytest.fixture
def names(request):
    mesh = request.getfixturevalue("anywhere" if "anywhere" in request.fixturenames else "far")
    for number in range(1, 5):
        (mesh.cwd / f"{number}.txt").write_text("x1\n" * number)
    return [f"{number}.txt" for number in range(1, 5)]


def test_files_are_created_edited_and_replaced(anywhere, names):
    here = anywhere.cwd
    anywhere.run("run", "grep -c x {} > {.}.count", ":::", *names)
    anywhere.run("run", "sed", "-i", "s/1/x\\nx/", "{}", ":::", *names)
    anywhere.run("run", "grep -c x {} > {.}.count", ":::", *names)
    assert [(here / f"{number}.count").read_text() for number in (1, 4)] == ["2\n", "8\n"]
    anywhere.run("run", "gzip", "{}", ":::", *names)
    assert not list(here.glob("*.txt"))
    assert gzip.decompress((here / "2.txt.gz").read_bytes()) == b"xx\nx\n" * 2


def test_an_absolute_output_comes_home(far):
    for folder in (far.cwd / "out", far.cwd.parent / "out"):
        folder.mkdir()
        far.run("run", f"echo {{}} > {folder}/{{}}", ":::", *range(8))
        assert sorted(os.listdir(folder)) == [str(number) for number in range(8)]


def test_a_failed_task_leaves_its_log_and_harms_nothing(far, names):
    (far.cwd / "logs").mkdir()
    line = "{ rm 1.txt; echo spoilt > 2.txt; echo oops >&2; false; } 2> logs/{}.log"
    far.run("run", line, ":::", "a", status=1)
    assert (far.cwd / "logs/a.log").read_text() == "oops\n"
    assert [(far.cwd / name).read_text() for name in names[:2]] == ["x1\n", "x1\nx1\n"]


@pytest.mark.parametrize("start", ["", "first\n"])
@pytest.mark.parametrize("before", ["", "touch all.log;"])
def test_every_appended_line_is_there_once(far, start, before):
    if start:
        (far.cwd / "all.log").write_text(start)
    far.run("run", before + "echo {} >> all.log", ":::", *range(20))
    assert sorted((far.cwd / "all.log").read_text().split()) == sorted([*start.split(), *map(str, range(20))])


def test_a_renamed_file_does_not_travel(far):
    (far.cwd / "d").mkdir()
    with (far.cwd / "d/huge").open("wb") as file:
        file.truncate(2**36)
    inode = (far.cwd / "d/huge").stat().st_ino
    (far.cwd / "s.sh").write_text("mv d/huge d/$1; mv d e")
    far.run("run", "sh s.sh {}", ":::", "a")
    assert (far.cwd / "e/a").stat().st_ino == inode
    assert not (far.cwd / "d").exists()


def test_an_index_stays_newer_than_its_file(far):
    far.run("run", "touch -d @1000 {}.bam; touch -d @1001.5 {}.bai", ":::", "a")
    assert [(far.cwd / name).stat().st_mtime for name in ("a.bam", "a.bai")] == [1000, 1001.5]
    assert far.run("run", "test {}.bai -nt {}.bam && echo newer", ":::", "a").stdout == "newer\n"


def test_a_file_that_is_moved_to_a_named_hidden_place_arrives(far, names):
    home = far.cwd.parent
    line = "mkdir -p ~/.local/share/old && mv {} ~/.local/share/old/"
    far.run("run", line, ":::", names[0], env={"HOME": str(home)})
    assert ((home / ".local/share/old/1.txt").read_text(), (far.cwd / "1.txt").exists()) == ("x1\n", False)


@pytest.mark.parametrize("place", ["$(mktemp -dp /tmp)", "$TMPDIR", "~/.unnamed"])
def test_an_original_stays_if_its_copy_would_not_come_back(anywhere, names, place):
    (anywhere.cwd / "s.sh").write_text(f"d={place}; mkdir -p $d; gzip -c $1 > $d/packed.gz && rm $1")
    done = anywhere.run("run", "sh s.sh {}", ":::", names[0], env={"HOME": str(anywhere.cwd.parent)}, status=1)
    assert "packed.gz" in done.stderr
    assert (anywhere.cwd / "1.txt").read_text() == "x1\n"


def test_a_file_that_is_open_for_writing_here_is_not_replaced(far, names):
    with (far.cwd / "1.txt").open("a") as file:
        assert "has it open" in far.run("run", "sed -i s/1/2/ {}", ":::", "1.txt", status=1).stderr
        file.write("mine\n")
    assert (far.cwd / "1.txt").read_text() == "x1\nmine\n"
