"""What a bag runs and where, in words by which its submitter knows it."""

import os
import re
import shlex

from bagflow_proto.limits import LISTED_COMMAND_BYTES
from bagflow_proto.v1.bag_pb2 import BagSpec

_PLAIN = re.compile(r"[\w@%+=:,./{}#-]+")


def command_of(spec: BagSpec) -> str | None:
    """None where each value is a command, or an Executor has no script."""
    if spec.HasField("calls"):
        return os.fsdecode(os.path.basename(spec.script)) or None
    words = [os.fsdecode(word) for word in spec.command.words]
    line = words[0] if len(words) == 1 else " ".join(it if _PLAIN.fullmatch(it) else shlex.quote(it) for it in words)
    encoded = os.fsencode(line)
    return os.fsdecode(encoded[:LISTED_COMMAND_BYTES]) + "..." * (len(encoded) > LISTED_COMMAND_BYTES) or None


def directory_of(spec: BagSpec) -> str | None:
    return os.fsdecode((spec.calls if spec.HasField("calls") else spec.command).directory.path) or None
