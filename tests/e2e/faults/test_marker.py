"""A bag's marker in a real directory."""

import os
from concurrent.futures import ThreadPoolExecutor

from bagflow_agent.core.effects import SwapMarker
from bagflow_agent.execution.leases.marker import swap_marker
from bagflow_proto.v1.bag_pb2 import Directory
from support.gates import GATED, open_gate, starts
from support.harness import wait_until


def test_an_agent_that_restarts_alone_removes_a_marker_that_was_left_behind(mesh):
    agent = mesh.start()
    bag = mesh.submit("--range", "1-1", GATED.format(0))
    wait_until(lambda: starts(mesh), "the task to start")
    agent.kill()
    directory = Directory(kind=Directory.KIND_FIXED, path=os.fsencode(mesh.cwd))
    assert swap_marker(SwapMarker(bag, directory, "", "1.1")).token == "1.1"
    open_gate(mesh)
    agent.restart()
    mesh.run("wait", bag)
    wait_until(lambda: not list(mesh.cwd.glob(".bagflow*")), "the marker to be removed")


def swap(path, old, new):
    return swap_marker(SwapMarker("../a bag", Directory(kind=Directory.KIND_FIXED, path=os.fsencode(path)), old, new))


def test_of_many_swaps_on_disk_one_succeeds(tmp_path):
    old = ""
    with ThreadPoolExecutor(8) as pool:
        for turn in range(20):
            swaps = {new: pool.submit(swap, tmp_path, old, new) for new in (f"{n}.{turn}" for n in range(8))}
            (old,) = (new for new, news in swaps.items() if news.result().token == new)
    assert swap(tmp_path, "9.99", "").token == old
    assert swap(tmp_path, old, "").token == ""
    assert not os.listdir(tmp_path)


def test_a_directory_that_is_missing_or_read_only_gets_no_marker(tmp_path):
    assert swap(tmp_path / "missing", "", "1.1").is_unusable
    tmp_path.chmod(0o555)
    assert swap(tmp_path, "", "1.1").is_unusable == (not os.access(tmp_path, os.W_OK))
