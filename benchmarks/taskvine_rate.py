"""Prints the seconds that TaskVine takes to checksum each file in `in/`, on two workers of one slot.

`data.py` runs it with TaskVine's Python and nothing but loopback, since a manager may report to a public catalog.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ndcctools.taskvine as vine

WORKERS = 2


def checksum_all(manager):
    began = time.monotonic()
    for name in sorted(os.listdir("in")):
        task = vine.Task("cksum < input > output", cores=1)
        task.add_input(manager.declare_file(f"in/{name}"), "input")
        task.add_output(manager.declare_file(f"out/{name}"), "output")
        manager.submit(task)
    while not manager.empty():
        task = manager.wait(5)
        assert task is None or task.successful(), task.result
    return time.monotonic() - began


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run with nothing but loopback"
    with tempfile.TemporaryDirectory() as scratch, vine.Manager(0, run_info_path=f"{scratch}/runs") as manager:
        worker = [Path(sys.executable).with_name("vine_worker"), "--cores", "1", "--single-shot"]
        workers = [
            subprocess.Popen(
                [*worker, "--workspace", f"{scratch}/{number}", "127.0.0.1", str(manager.port)],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=scratch,
            )
            for number in range(WORKERS)
        ]
        try:
            while manager.stats.workers_idle < WORKERS:
                assert all(process.poll() is None for process in workers), "a worker has ended"
                manager.wait(1)
            print(checksum_all(manager))
        finally:
            for process in workers:
                process.terminate()
                process.wait()


if __name__ == "__main__":
    main()
