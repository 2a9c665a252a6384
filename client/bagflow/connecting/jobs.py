"""Reads -j as GNU parallel does. Cheap to import."""

import math
import os
import re

from bagflow.errors import InputError

# GNU parallel takes 0 for as many as it has file descriptors for, which is about this under the usual limit.
_MANY_JOBS = 250
_MAX_JOBS = 2**31 - 1
_JOBS = re.compile(r"([-+]?)([0-9]{1,10})|([0-9]{1,9}(?:\.[0-9]{1,9})?)%")


def count_jobs(jobs: int | str, slots: int | None = None) -> int:
    """A number, 0 for many, or 50%, +2 or -1 of `slots`, which are by default this machine's cores."""
    if not (match := _JOBS.fullmatch(str(jobs).strip())):
        raise InputError(f"-j takes a number, 0 for many, or a part of the cores such as 50%, +2 or -1, not {jobs!r}")
    sign, number, percent = match.groups()
    slots = len(os.sched_getaffinity(0)) if slots is None else slots
    if percent:
        count = math.ceil(slots * float(percent) / 100)
    else:
        count = slots + int(sign + number) if sign else int(number) or max(_MANY_JOBS, slots)
    return min(max(count, 1), _MAX_JOBS)
