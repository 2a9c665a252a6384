"""Where tasks run, and the files that go in and come back."""

import asyncio
import os
import subprocess
import sys

import pytest

from agent.execution.rig import until
from bagflow_agent.execution import services as means
from bagflow_agent.execution import workspace
from bagflow_common.files import directories
from bagflow_common.files.directories import directory_fingerprint, is_same_directory
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Blob, Directory, File
from support.isolation import isolated, mount_tmpfs

PRIVATE = Directory(kind=Directory.KIND_PRIVATE)
ELSEWHERE = Directory(path=b"/home/nobody/project", fingerprint=b"1 local 0")


def files_of(rig, result):
    def content(file):
        return rig.content(file.blob) if file.HasField("blob") else file.inline if file.HasField("inline") else None

    return {file.path.decode(): content(file) for file in result.files}


def test_a_fingerprint_writes_nothing_and_outlasts_changes(tmp_path):
    before = tmp_path.stat().st_mtime_ns
    fingerprint = directory_fingerprint(tmp_path)
    assert tmp_path.stat().st_mtime_ns == before
    (tmp_path / "new").mkdir()
    assert directory_fingerprint(tmp_path) == fingerprint != directory_fingerprint(tmp_path / "new")


@isolated()
def test_a_directory_of_the_same_name_on_another_disk_or_machine_is_another(tmp_path):
    seen = [directory_fingerprint(tmp_path)]
    for _ in range(2):  # the roots of these have the same inode number
        mount_tmpfs(tmp_path)
        seen.append(directory_fingerprint(tmp_path))
    clone = f"import socket, sys; socket.sethostname('clone'); import {directories.__name__} as d; "
    clone += "sys.stdout.buffer.write(d.directory_fingerprint(sys.argv[1]))"
    seen.append(subprocess.check_output(["unshare", "--uts", sys.executable, "-c", clone, tmp_path]))
    assert [[is_same_directory(a, b) for a in seen].count(True) for b in seen] == [1, 1, 1, 1]


def test_the_clients_and_the_server_of_a_network_file_system_agree(tmp_path, monkeypatch):
    def seen_as(file_system, source, path=tmp_path):
        monkeypatch.setattr(directories, "_mount_of", lambda _: (file_system, source))
        return directory_fingerprint(path)

    client = seen_as(b"nfs4", b"files:/home")
    assert is_same_directory(client, seen_as(b"nfs", b"10.0.0.5:/home"))
    assert not is_same_directory(client, seen_as(b"nfs4", b"files:/scratch"))
    assert not is_same_directory(client, seen_as(b"nfs4", b"files:/home", tmp_path.parent))
    assert is_same_directory(b"70000 network ab", b"70000 local cd")
    assert not is_same_directory(b"2 network ab", b"2 local cd")
    assert not is_same_directory(client, b"")


@pytest.mark.parametrize("path", ["./model", "bin/model", "../../bin/model"])
async def test_in_a_private_directory_the_program_is_shipped_and_new_files_come_back(rig, path):
    program = rig.file(path, b"#!/bin/sh\nmkdir -p out/empty; echo $1 > out/a; mkfifo pipe; exit 1\n", 0o755)
    result = await rig.result(rig.spec(path, "{}", directory=Directory(kind=Directory.KIND_PRIVATE), program=program))
    assert result.exit_code == 1
    assert files_of(rig, result) == {"out/a": b"x\n", "out/empty": None}
    assert list(rig.work_dir.iterdir()) == []


async def test_at_home_nothing_is_shipped(rig):
    result = await rig.result(rig.spec("touch", program=rig.file("./model", b"")))
    assert (list(result.files), rig.fetched, (rig.here / "x").exists()) == ([], [], True)


async def test_a_fixed_directory_is_waited_for(rig):
    path = rig.here / "later"
    spec = rig.spec("pwd # {}", directory=Directory(kind=Directory.KIND_FIXED, path=os.fsencode(path)))
    for change in (lambda: None, path.rmdir):
        change()
        news = await rig.run(spec)
        assert (str(path) in news.unfit, news.may_wait, news.unstarted) == (True, True, [1])
        path.mkdir()
        assert (await rig.result(spec)).stdout.inline == os.fsencode(path) + b"\n"


async def test_inputs_keep_their_paths_and_modes_and_cannot_corrupt_the_store(rig):
    shared = [rig.file("data/a", b"A", 0o640), File(path=b"data/empty", mode=0o550), rig.file("same", b"A", 0o4755)]
    spec = rig.spec("stat -c %a data/* same; cat data/a {}; printf B > data/a", directory=PRIVATE, inputs=shared)
    for name in ("one", "two"):
        result = await rig.result(spec, name, inputs=[rig.file(name, name.encode())])
        assert result.stdout.inline == b"640\n550\n755\nA" + name.encode()
        assert (files_of(rig, result), result.private_directory) == ({"data/a": b"B"}, False)
    assert [rig.content(blob) for blob in rig.fetched] == [b"A", b"one", b"two"]


async def test_only_the_named_outputs_come_back(rig):
    line = "echo 1 > results/{}.txt; chmod 750 results/*; mkdir -p tree/a; echo 2 > tree/a/b; chmod 500 tree/a; >other"
    result = await rig.result(rig.spec(line, outputs=["./results/{}.txt", "tree/"]))
    assert files_of(rig, result) == {"results/x.txt": b"1\n", "tree/a/b": b"2\n"}
    assert result.files[0].mode == 0o750
    assert list(rig.work_dir.iterdir()) == []


async def test_a_missing_output_fails_the_task(rig):
    result = await rig.result(rig.spec("true", outputs=["out{}.txt"]), "1")
    assert (result.state, result.exit_code, "out1.txt" in result.error) == (TASK_STATE_FAILED, 0, True)


async def test_a_failed_task_returns_no_half_written_output(rig):
    result = await rig.result(rig.spec("echo half > {}; exit 1", outputs=["{}"]))
    assert (result.exit_code, list(result.files)) == (1, [])


async def test_outputs_that_are_links_take_nothing_away_from_their_targets(rig):
    precious = rig.here / "precious"
    precious.write_text("mine")
    before = precious.stat().st_mode
    line = f"rmdir folder; ln -s {rig.here} folder; ln -s {precious} soft; ln {precious} hard; echo {{}} > a; ln -s a b"
    result = await rig.result(rig.spec(line, outputs=["folder", "folder/precious", "soft", "hard", "a", "b"]))
    expected = {**dict.fromkeys(["folder/precious", "soft", "hard"], b"mine"), "a": b"x\n", "b": b"x\n"}
    assert (precious.read_text(), precious.stat().st_mode) == ("mine", before)
    precious.write_text("changed")
    assert files_of(rig, result) == expected


@pytest.mark.parametrize("path", ["../escaped", "a/../../escaped", "{root}/escaped", "", "a\0b"])
async def test_no_path_leads_out_of_the_directory(rig, tmp_path, path):
    path = path.format(root=tmp_path)
    results = [
        await rig.result(rig.spec("true # {}", directory=PRIVATE), inputs=[rig.file(path, b"")]),
        await rig.result(rig.spec("true # {}", outputs=["{}"]), path),
    ]
    assert all(result.state == TASK_STATE_FAILED and "not inside" in result.error for result in results)
    assert list(tmp_path.rglob("escaped")) == []


async def test_too_many_files_fail_the_task(rig, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_FILES", 3)
    result = await rig.result(rig.spec("touch a b c {}", directory=PRIVATE))
    assert (result.state, "more than 3 files" in result.error) == (TASK_STATE_FAILED, True)


async def test_too_little_room_for_the_inputs_makes_the_agent_unfit(rig):
    huge = File(path=b"huge", mode=0o644, blob=Blob(digest=bytes(32), size_bytes=2**60))
    news = await rig.run(rig.spec("true", inputs=[huge]), "a", "b")
    assert f"too little room for the inputs in {rig.work_dir}" in news.unfit
    assert (news.results, news.unstarted, news.may_wait, rig.fetched) == ([], [1, 2], False, [])


async def test_an_input_that_is_out_of_reach_is_asked_for_again_and_then_fails_the_task(rig, monkeypatch):
    monkeypatch.setattr(means, "FETCH_PAUSES_S", (0, 0))
    file = rig.file("a", b"A")
    rig.elsewhere.path(file.blob.digest).unlink()
    result = await rig.result(rig.spec("true", inputs=[file]))
    assert (result.state, len(rig.fetched)) == (TASK_STATE_FAILED, 3)


async def test_stop_ends_a_wait_for_inputs(rig, monkeypatch):
    monkeypatch.setattr(means, "FETCH_PAUSES_S", (600,))
    file = rig.file("a", b"A")
    rig.elsewhere.path(file.blob.digest).unlink()
    run = await rig.start(rig.spec("true", inputs=[file]))
    await until(lambda: rig.fetched)
    rig.stop(run)
    news = await asyncio.wait_for(rig.ended(run), 30)
    assert (news.results, news.unstarted) == ([], [1])


async def test_what_an_earlier_agent_left_is_removed(rig):
    (rig.work_dir / "task-old" / "locked").mkdir(parents=True)
    (rig.work_dir / "task-old").chmod(0o500)
    (rig.work_dir / "output-old").touch()
    assert (await rig.result(rig.spec("true"))).state == TASK_STATE_SUCCEEDED
    assert list(rig.work_dir.iterdir()) == []
