"""Refuses malformed messages about failing and slow agents. Each check raises ValueError."""

import math

from bagflow_common.errors import require
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.health_pb2 import Norms
from bagflow_proto.v1.peer_pb2 import Letter


def check_norms(norms: Norms) -> None:
    unpack(norms.controls)
    require(0 <= norms.overdue_s < math.inf, "the age of an overdue task is out of range")


def check_health(letter: Letter) -> None:
    streak, ruling = letter.streak, letter.health.ruling
    for packed in (streak.held, ruling.count, ruling.rerun, letter.health.canaries):
        unpack(packed)
    require(unpack(streak.unjudged) <= unpack(streak.failed), "a failure lies outside its streak")
