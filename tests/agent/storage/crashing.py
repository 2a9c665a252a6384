"""Kills a ledger's process at each of its writes in turn, and checks what is left. It needs crash.c preloaded.

Arguments: a directory, and the journal mode. Prints the number of kills.
"""

import contextlib
import ctypes
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from bagflow_agent.storage import database
from bagflow_agent.storage.ledger import Ledger
from bagflow_proto.v1.bag_pb2 import Body, Entry, Head, Stamp, Task

# Bags are written and forgotten, so that the file grows and shrinks. "open" also checkpoints the last opening.
STEPS = ["open", "+a", "+b", "open", "+c", "-a", "+d", "open"]
changes_left = ctypes.c_int.in_dll(ctypes.CDLL(None), "changes_left")


def entry_of(bag):
    body = Body(tasks=[Task(number=1, values=[bag.encode() * 9000])])
    return Entry(head=Head(stamp=Stamp(term=1, keeper=1, number=1)), body=body.SerializeToString())


def perform(steps, state_dir, fatal_change):
    """In a child process. Returns how many of the steps it acknowledged."""
    read_end, write_end = os.pipe()
    if not (child := os.fork()):
        changes_left.value, ledger = fatal_change, None
        for step in steps:
            if step == "open":
                if ledger:
                    ledger.close()
                ledger = Ledger(state_dir)
            elif step[0] == "+":
                ledger.write([(step[1], entry_of(step[1]))])
            else:
                ledger.erase([(step[1], True)])
            os.write(write_end, b".")
        os._exit(0)
    os.close(write_end)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
    with open(read_end, "rb") as acknowledgements:
        return len(acknowledgements.read())


def bags_after(steps):
    return {step[1] for step in steps if step[0] == "+" and f"-{step[1]}" not in steps}


def main(state_dir, journal_mode):
    database.is_on_network = lambda path: journal_mode == "truncate"
    logging.basicConfig(stream=sys.stdout)  # no word of damage may come before the count
    change = 1
    while (done := perform(STEPS, state_dir, change)) < len(STEPS):
        perform(["open"], state_dir, 1 + change % 7)  # the recovery is killed too
        with contextlib.closing(Ledger(state_dir)) as ledger:
            bags = set(ledger.load()[0])
            assert bags in (bags_after(STEPS[:done]), bags_after(STEPS[: done + 1])), (change, done, bags)
            ledger.write([("z", entry_of("z"))])
        assert not list(state_dir.glob("*.damaged-*")), change
        shutil.rmtree(state_dir)
        change += 1
    return change - 1


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), sys.argv[2]))
