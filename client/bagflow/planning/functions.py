"""The functions that the user's shell has exported with `export -f`."""

import hashlib
import os

from bagflow_common.environment.functions import FUNCTION_VARIABLE
from bagflow_proto.v1.bag_pb2 import Surroundings


def exported_functions() -> dict[bytes, bytes]:
    """Their bodies, by name."""
    return {match[1]: body for name, body in os.environb.items() if (match := FUNCTION_VARIABLE.fullmatch(name))}


def describe_functions() -> list[bytes]:
    """For `Surroundings.functions`."""
    return sorted(
        name + b"=" + hashlib.sha256(body).hexdigest().encode() for name, body in exported_functions().items()
    )


def edited_functions(earlier: Surroundings, new: Surroundings) -> frozenset[bytes]:
    """The names of those that both have, with different bodies."""
    before = {entry.partition(b"=")[0]: entry for entry in earlier.functions}
    return frozenset(name for entry in new.functions if before.get(name := entry.partition(b"=")[0], entry) != entry)
