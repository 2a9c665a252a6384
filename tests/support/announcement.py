"""The line with which `bagflow run` starts on a mesh."""

import re

_LINE = re.compile(r"bagflow: running as bag [0-9a-f]{12}\r?\n")


def after_announcement(stderr):
    """The rest of the standard error, which must have that line."""
    rest, count = _LINE.subn("", stderr)
    assert count == 1, stderr
    return rest


def first_message(run):
    """The next line of a process's standard error after that one."""
    assert _LINE.fullmatch(run.stderr.readline())
    return run.stderr.readline()
