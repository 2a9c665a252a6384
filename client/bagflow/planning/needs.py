"""The options that say how much of an agent a task takes, where that is more than a count or a size."""

import contextlib
import math
import re
from fractions import Fraction

from bagflow.errors import InputError, as_input_error
from bagflow_common.config.resources import parse_resources
from bagflow_common.needs import WHOLE_GPU
from bagflow_common.units import shorten

MAX_GPUS = 2**31 - 1
_LEAST_SHARE = Fraction(1, 1000)
_NUMBER = re.compile(r"[0-9.]{1,40}(/[0-9]{1,9}|e-[0-9]{1,3})?")


def parse_gpus(given: float | str | None) -> tuple[int, int]:
    """How many GPUs a task sees, and how many millionths of its one GPU it takes, or 0 for all. Raises InputError."""
    text, amount = str(int(given) if isinstance(given, bool) else 0 if given is None else given).strip(), None
    with contextlib.suppress(ValueError, ZeroDivisionError):
        amount = Fraction(text) if _NUMBER.fullmatch(text) else None
    if amount is None or amount > MAX_GPUS:
        raise InputError(f"--gpus must be a whole number, or a share of one such as 0.25 or 1/3, not {shorten(text)}")
    if amount.denominator == 1:
        return int(amount), 0
    if amount > 1:
        raise InputError(
            f"--gpus cannot be {text}, since a share lies on one GPU; ask for {math.ceil(amount)}, or for less than 1"
        )
    if amount < _LEAST_SHARE:
        raise InputError(f"--gpus cannot be {text}; the least share is {float(_LEAST_SHARE)}")
    return 1, math.floor(amount * WHOLE_GPU)


def resources_wanted(given: object) -> dict[str, int]:
    with as_input_error("--resource: "):
        return {name: amount for name, amount in parse_resources(() if given is None else given).items() if amount}
