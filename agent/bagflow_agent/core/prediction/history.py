"""Lets a bag start from what earlier bags of the same command taught this agent."""

import hashlib

from cachetools import LRUCache

from bagflow_agent.core.prediction.predictor import Predictor
from bagflow_proto.v1.bag_pb2 import BagSpec, Command

# The samples of one command take up to about 0.5 MB.
REMEMBERED_COMMANDS = 32


class History:
    """The predictors of the commands that ran lately."""

    def __init__(self) -> None:
        self._predictors = LRUCache[bytes, Predictor](REMEMBERED_COMMANDS)

    def of(self, spec: BagSpec) -> Predictor:
        if spec.HasField("calls"):
            return Predictor()  # another bag may call other functions
        command = Command(words=spec.command.words, columns=spec.command.columns, program=spec.command.program)
        # Another estimate is the user's word that these tasks are different.
        alike = BagSpec(command=command, env=spec.env, needs=spec.needs, estimate_s=spec.estimate_s)
        if not command.words:
            alike.id = spec.id  # its values are the commands
        key = hashlib.sha256(alike.SerializeToString(deterministic=True)).digest()
        return self._predictors.setdefault(key, Predictor())
