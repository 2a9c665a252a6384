"""What the benchmarks of real agents share. They start their agents with the tests' harness."""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.harness import BAGFLOW, Mesh, wait_until
from support.isolation import with_hidden

__all__ = ["BAGFLOW", "fresh_mesh", "slots_busy", "summary", "wait_until", "with_hidden"]


@contextlib.contextmanager
def fresh_mesh():
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Mesh(Path(root))) as mesh:
        yield mesh


def summary(values, form=".2f"):
    """The median and the spread."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def slots_busy(results, slots):
    """The share of slot time in which a task ran, from the first task's start to the last one's end."""
    first = min(row["started"] for row in results)
    last = max(row["started"] + row["seconds"] for row in results)
    return sum(row["seconds"] for row in results) / (slots * (last - first))
