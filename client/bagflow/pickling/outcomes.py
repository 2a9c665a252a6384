"""Opens what a call returned or raised."""

import linecache
import pickle
import re

from bagflow.errors import Error
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result

_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


class CallError(Error):
    """A call ended without a value or an exception that can be shown as it was."""


class CallTimeoutError(CallError, TimeoutError):
    pass


class RemoteTraceback(Exception):
    """Stands as the cause of a call's exception, so that its traceback is printed first."""


def load_outcome(result: Result, value: bytes, timeout_s: float) -> tuple[object, BaseException | None]:
    if result.state == TASK_STATE_SUCCEEDED:
        try:
            return pickle.loads(value), None
        except BaseException as error:
            error.add_note(f"(raised while unpickling what the call returned on agent {result.agent})")
            return None, error
    if not value:
        kind = CallTimeoutError if timeout_s and result.error.startswith("timed out after ") else CallError
        return None, kind(f"the call failed on agent {result.agent}: {result.error}" if result.agent else result.error)
    pickled, traceback = pickle.loads(value)
    traceback = _FRAME_WITHOUT_SOURCE.sub(_add_source, traceback)
    try:
        raised = pickle.loads(pickled)
    except BaseException:
        raised = None
    if not isinstance(raised, BaseException):
        raised = CallError(result.error)
    # Not by assignment, which a frozen dataclass refuses.
    BaseException.__setattr__(raised, "__cause__", RemoteTraceback(f'on agent {result.agent}\n"""\n{traceback}"""'))
    return None, raised


def _add_source(frame: re.Match[str]) -> str:
    """The text of a script or a notebook's cell may exist only here."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
