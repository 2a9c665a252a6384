"""The table of `bagflow status`: whole for a pipe, and cut to what a terminal can show."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Sequence

import bagflow
from bagflow.cli.display.console import say
from bagflow.cli.display.tables import TextTable
from bagflow_common.text import counted

_HEADER = (
    "BAG NAME STATE TOTAL PENDING RUNNING SUCCEEDED FAILED CANCELLED LOST KEEPER COPIES BLOCKED SKIPPED "
    "SUBMITTED DIRECTORY COMMAND"
)
_BRIEF_HEADER = "BAG NAME STATE TOTAL PENDING RUNNING BLOCKED SUCCEEDED FAILED CANCELLED LOST SKIPPED SUBMITTED"
_ENDED_SHOWN = 20
_DIRECTORY_CHARACTERS = 40
_BRIEF_DIRECTORY_CHARACTERS = 20


def print_bags(bags: Sequence[bagflow.Status], *, is_whole: bool) -> None:
    if is_whole or not sys.stdout.isatty():
        names = _HEADER.split()
        TextTable(_HEADER).print([_field(bag, name, _DIRECTORY_CHARACTERS) for name in names] for bag in bags)
        return
    hidden = set([bag.bag for bag in bags if bag.state != "running"][:-_ENDED_SHOWN])
    shown = [bag for bag in bags if bag.bag not in hidden]
    names = [name for name in _BRIEF_HEADER.split() if not shown or any(getattr(bag, name.lower()) for bag in shown)]
    names += ["DIRECTORY", "COMMAND"]
    table = TextTable(" ".join(names), most_characters=max(120, shutil.get_terminal_size().columns))
    table.print([_field(bag, name, _BRIEF_DIRECTORY_CHARACTERS) for name in names] for bag in shown)
    if hidden:
        sys.stdout.flush()
        say(f"and {counted(len(hidden), 'earlier bag')}; --all lists them, and `bagflow forget --finished` frees them")


def _field(bag: bagflow.Status, name: str, directory_characters: int) -> object:
    if name == "COPIES":
        return ",".join(bag.copies)
    if name == "SUBMITTED":
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(bag.submitted))
    if name == "DIRECTORY" and bag.directory and len(bag.directory) > directory_characters:
        return "..." + bag.directory[3 - directory_characters :]
    return getattr(bag, name.lower())
