"""Remembers, for the steps that stay, which forgotten steps had all of their files at home.

The list lies beside a step's journals, so it goes when that step does.
"""

import contextlib
from collections.abc import Iterable

from bagflow.results import journal
from bagflow_proto.v1.bag_pb2 import BagSpec

_LIST_NAME = "earlier-steps-at-home"


def note_at_home(later: Iterable[BagSpec], bags: Iterable[str]) -> None:
    """If this fails, a new step is refused that need not be."""
    lines = "".join(f"{bag}\n" for bag in bags)
    for spec in later if lines else ():
        with contextlib.suppress(OSError):
            journal.folder_of(spec).mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(journal.folder_of(spec) / _LIST_NAME, "a") as file:
                file.write(lines)


def noted_at_home(later: Iterable[BagSpec]) -> set[str]:
    bags: set[str] = set()
    for spec in later:
        with contextlib.suppress(OSError):
            bags.update((journal.folder_of(spec) / _LIST_NAME).read_text().split())
    return bags
