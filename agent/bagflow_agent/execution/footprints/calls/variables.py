"""Notes which environment variables a worker's Python code reads."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from bagflow_agent.execution.footprints.calls.state import is_users_frame
from bagflow_common.call_usage import ALL_VARIABLES

_ACCESSORS = ("os", "collections.abc", "_collections_abc", __name__)


def watch_variables(note: Callable[[str, bool], None]) -> None:
    """`note` gets each name, and whether the user's own code asked for it. A library's copy of all is not noted."""
    base = type(os.environ)
    listed: set[str] = set()  # `dict(os.environ)` goes on to ask for each name

    class WatchedEnvironment(base):  # type: ignore[valid-type, misc]
        """Takes the place of the class of `os.environ`."""

        def __getitem__(self, name: Any) -> Any:
            if (text := os.fsdecode(name)) in listed:
                listed.discard(text)
            else:
                note(text, _is_asked_by_user())
            return base.__getitem__(self, name)

        def __iter__(self) -> Iterator[Any]:
            if _is_asked_by_user():
                note(ALL_VARIABLES, False)
                listed.update(map(os.fsdecode, base.__iter__(self)))
            return base.__iter__(self)

        def copy(self) -> dict[Any, Any]:
            copied = {name: base.__getitem__(self, name) for name in self}
            listed.clear()
            return copied

        def items(self) -> Any:
            return self.copy().items()

    os.environ.__class__ = os.environb.__class__ = WatchedEnvironment


def _is_asked_by_user() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _ACCESSORS:
        frame = frame.f_back
    return is_users_frame(frame)
