"""What goes ahead of a bag's tasks: the files that they name, and the snapshot."""

import os

import pytest

from bagflow.submit import snapshot
from bagflow.submit.implied import ImpliedInputs
from bagflow.submit.snapshot import SnapshotMaker
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, Task
from bagflow_proto.v1.home_pb2 import SnapshotIndex


class Client:
    """The client's side, before a mesh in which some agent lacks every directory but those that are `shared`."""

    def __init__(self, directory, line="true", shared=(), room_bytes=10**9):
        self.directory, self.room_bytes, self.warnings = directory, room_bytes, []
        self._shared = [bytes(path) for path in shared]
        self.spec = BagSpec(
            command=Command(words=[line.encode()], columns=["1"], directory=Directory(path=bytes(directory)))
        )
        self.implied = ImpliedInputs(self.spec, self, self.warnings.append)
        self.implied.attach_common()

    def lacks(self, directory):
        return directory.path not in self._shared

    def task(self, value, number=1):
        task = Task(number=number, values=[os.fsencode(value)])
        self.implied.attach(task)
        return task

    def snapshot(self):
        """Its files and its directories."""
        maker = SnapshotMaker(self.implied.disk, self.implied.needs, self.room_bytes, self.warnings.append)
        index = SnapshotIndex.FromString(maker.make(with_directory=True)[0].content)
        files = [*(path for pack in index.packs for path in pack.paths), *(file.path for file in index.files)]
        return tuple(
            {os.path.relpath(os.fsdecode(path), self.directory) for path in paths}
            for paths in (files, [directory.path for directory in index.directories])
        )


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def paths(things):
    return {os.fsdecode(thing.path) for thing in things}


def test_a_task_carries_what_it_alone_names_and_not_what_it_overwrites(tmp_path):
    write(tmp_path, {"s.sh": b"s", "a.bam": bytes(40_000), "a.bai": b"index", "a.out": b"old"})
    client = Client(tmp_path, "/bin/sh s.sh {} {.}.bai > {.}.out 2> /dev/null < /dev/stdin /etc/passwd")
    task = client.task("a.bam")
    assert paths(client.spec.command.inputs) == {"s.sh"}
    assert {file.path: (file.inline, file.blob.size_bytes) for file in task.inputs} == {
        b"a.bam": (b"", 40_000),
        b"a.bai": (b"index", 0),
    }
    assert not task.outside


def test_a_file_that_many_tasks_name_is_inlined_only_a_few_times(tmp_path):
    write(tmp_path, {"a": bytes(4000)})
    client = Client(tmp_path, "cat {}")
    files = [client.task("a").inputs[0] for _ in range(100)]
    assert sum(len(file.inline) for file in files) < 20_000
    assert files[-1].blob.digest == files[0].digest


def test_directories_outside_are_told_also_where_all_share_the_bags_own(tmp_path):
    write(tmp_path, {"work/own": b"1", "data/x": b"2", "common/y": b"3", "out/old": b""})
    (tmp_path / "work/link").symlink_to("../data/x")
    shared = [tmp_path / "work", tmp_path / "common"]
    client = Client(tmp_path / "work", "sed /x/d own ../common/y {} > ../out/new/{/}", shared)
    task = client.task("link")
    assert paths(task.outside) == {f"{tmp_path}/{name}" for name in ("data", "common", "out")}
    assert paths([*task.inputs, *client.spec.command.inputs]) == {f"{tmp_path}/data/x"}


@pytest.mark.parametrize(("line", "value"), [("cat {}", "link"), ("cat {}", "../data/x"), ("cat ../data/{}", "x")])
def test_a_late_task_of_a_large_bag_is_seen_to_reach_outside_too(tmp_path, line, value):
    write(tmp_path, {"work/own": b"1", "data/x": b"2"})
    if value == "link":
        (tmp_path / "work/link").symlink_to("../data/x")
    client = Client(tmp_path / "work", line, [tmp_path / "work"])
    assert paths(client.task(value, number=10**6).outside) == {f"{tmp_path}/data"}


def test_a_task_carries_the_file_as_it_was_when_its_value_was_read(tmp_path):
    client = Client(tmp_path, "cat {}")
    assert not client.task("a").inputs
    for content in (b"first", b"second"):
        write(tmp_path, {"a": content})
        assert client.task("a").inputs[0].inline == content


@pytest.mark.parametrize(
    "line", ["tar --exclude={} .", "tar --exclude {} .", "zip -r a . -x {}", "ls | grep -v {}", "find ! -name {}"]
)
def test_a_secret_that_a_command_only_leaves_out_is_not_sent(tmp_path, line):
    write(tmp_path, {".env": b"x", "private/key": b"x", "plain": b"x", ".gitignore": b"private/"})
    client = Client(tmp_path, line)
    assert [len(client.task(name).inputs) for name in (".env", "private/key", "plain")] == [0, 0, 1]
    assert Client(tmp_path, f"{line}; cat {{}}").task(".env").inputs


def test_what_the_user_has_git_ignore_everywhere_is_not_sent(tmp_path, monkeypatch):
    write(tmp_path, {"config/git/ignore": b"*.key", "work/a.key": b"x", "work/plain": b"x"})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert Client(tmp_path / "work").snapshot()[0] == {"plain"}


def test_a_file_for_which_the_mesh_has_no_room_is_named_and_left(tmp_path):
    write(tmp_path, {"big": bytes(50_000), "small": b"1"})
    client = Client(tmp_path, "cat {}", room_bytes=40_000)
    assert not client.task("big").inputs
    assert client.task("small").inputs
    assert client.warnings == [f"the mesh has no room to keep {tmp_path}/big"]


def test_a_snapshot_lists_what_is_hidden_or_ignored_and_does_not_carry_it(tmp_path):
    write(tmp_path, {".git/info/exclude": b"*.key\n", ".gitignore": b"*.pem\n/work/build/\n"})
    kept = {"a.py", "conf/k", "conf/wanted.log", "conf/build/x", "ok.pem", "__pycache__/a.cpython-311.pyc"}
    left = {".env", ".hid/x", "a.key", "a.pem", "build/x", "a.log", "conf/b.log", "private/deep/x"}
    left |= {"keys.py", "__pycache__/keys.cpython-311.pyc"}
    write(tmp_path / "work", dict.fromkeys(kept | left, b"x"))
    write(
        tmp_path / "work",
        {".bagflowignore": b"keys.py\n*.pyc\nprivate\n!ok.pem\n*.log\n", "conf/.gitignore": b"!wanted.log"},
    )
    (tmp_path / "work/up").symlink_to(tmp_path / ".git")
    files, directories = Client(tmp_path / "work").snapshot()
    assert files == kept
    assert directories >= {".", "..", "conf", ".hid", "build", "private/deep"}
    assert not directories & {"up", "../.git"}


@pytest.mark.parametrize(
    "text", [b"\xef\xbb\xbfsecret\r\n", b"# caf\xe9\rsecret\r", b"!\nbad\\\n[z-a]\n\nsecret  \n", b"secret\t\n"]
)
def test_an_ignore_file_holds_however_it_was_saved(tmp_path, text):
    write(tmp_path, {".bagflowignore": text, "secret": b"x", "plain": b"x"})
    assert Client(tmp_path).snapshot()[0] == {"plain"}


def test_an_ignore_file_that_cannot_be_read_keeps_everything_at_home(tmp_path):
    write(tmp_path, {".bagflowignore": "secret\n".encode("utf-16"), "secret": b"x", "plain": b"x"})
    client = Client(tmp_path)
    assert client.snapshot()[0] == set()
    assert ".bagflowignore: it is not UTF-8 text" in client.warnings[0]


def test_a_snapshot_is_bounded_and_takes_the_smallest_files_first(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "SMALL_FILES_BYTES", 100_000)
    monkeypatch.setattr(snapshot, "MAX_ENTRIES", 50)
    write(tmp_path, {"a": bytes(70_000), "b": bytes(60_000), "c": b"1", **{f"many/{n}": b"" for n in range(60)}})
    files, directories = Client(tmp_path).snapshot()
    assert files == {"b", "c"}
    assert "many" not in directories
