"""Why a request gets no answer, as an exception and on the wire."""

import logging

from bagflow_common.errors import Refused
from bagflow_proto.v1.client_pb2 import Failure

log = logging.getLogger(__name__)


class Failed(Exception):
    """A request failed in a way that is reported to whoever asked."""

    def __init__(self, kind: Failure.Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def unavailable(message: str) -> Failed:
    return Failed(Failure.KIND_UNAVAILABLE, message)


def unknown_request(agent_name: str) -> Refused:
    return Refused(f"agent {agent_name} is of an older release, which lacks this request")


def failure_of(error: Exception, agent_name: str) -> Failure:
    if isinstance(error, Failed):
        return Failure(kind=error.kind, message=str(error))
    if isinstance(error, Refused):
        return Failure(kind=Failure.KIND_REFUSED, message=str(error))
    if isinstance(error, OSError):
        return Failure(kind=Failure.KIND_STORAGE, message=f"agent {agent_name}: {error}")
    log.error("a request failed", exc_info=error)
    return Failure(kind=Failure.KIND_INTERNAL, message=f"internal error in agent {agent_name}: {error!r}")
