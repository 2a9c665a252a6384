"""Opens what a call returned or raised."""

import contextlib
import linecache
import pickle
import re
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback

from bagflow.errors import Error
from bagflow_common.calls.loading.unpacking import CannotUnpickle
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result

# What a call returned, and what it raised.
Outcome = tuple[object, BaseException | None]

_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


class CallError(Error):
    """A call ended without a value or an exception that can be shown as it was."""


class CallTimeoutError(CallError, TimeoutError):
    """A call ran for longer than the Executor's `timeout`."""


class BrokenCall(CallError, BrokenProcessPool):
    """A call failed in a way that breaks a standard pool. Here the other calls go on."""


def load_value(pickled: memoryview, agent: str, buffers: Sequence[memoryview]) -> Outcome:
    try:
        return pickle.loads(pickled, buffers=buffers), None
    except BaseException as error:
        return None, _cannot_unpickle(agent, error)


def load_outcome(result: Result, value: bytes, timeout_s: float) -> Outcome:
    if result.state == TASK_STATE_SUCCEEDED:
        try:
            return pickle.loads(value), None
        except BaseException as error:
            return None, _cannot_unpickle(result.agent, error)
    if not value:
        kind = CallTimeoutError if timeout_s and result.error.startswith("timed out after ") else BrokenCall
        return None, kind(f"the call failed on agent {result.agent}: {result.error}" if result.agent else result.error)
    pickled, traceback = pickle.loads(value)
    traceback = _FRAME_WITHOUT_SOURCE.sub(_add_source, traceback)
    try:
        raised = pickle.loads(pickled)
    except BaseException:
        raised = None
    if not isinstance(raised, BaseException):
        raised = CallError(result.error)
    elif type(raised) is CannotUnpickle:
        raised = _broken(*raised.args)
    cause = _RemoteTraceback(f'on agent {result.agent}\n"""\n{traceback}"""')  # type: ignore[arg-type]
    BaseException.__setattr__(raised, "__cause__", cause)  # a frozen dataclass refuses assignment
    return None, raised


def _cannot_unpickle(agent: str, error: BaseException) -> BaseException:
    broken = _broken(f"cannot unpickle what the call returned on agent {agent}: {error!r}", type(error))
    broken.__cause__ = error
    return broken


def _broken(message: str, kind: type[BaseException]) -> BaseException:
    """Where Python allows, it is also of the kind that was raised, so that a handler for either catches it."""
    if issubclass(kind, Exception):
        with contextlib.suppress(Exception):
            members: dict[str, object] = {"__init__": Exception.__init__, "__str__": Exception.__str__}
            members["__reduce__"] = lambda self: (BrokenCall, self.args)
            both: type[BaseException] = type("BrokenCall", (BrokenCall, kind), members)
            return both(message)
    return BrokenCall(message)


def _add_source(frame: re.Match[str]) -> str:
    """The text of a script or a notebook's cell may exist only here."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
