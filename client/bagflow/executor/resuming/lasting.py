"""What a worker took in and kept for its later calls: modules, environment variables and the contents of files."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import cachetools

from bagflow.executor.resuming.footprints import CallFilesCheck
from bagflow.executor.resuming.identity.modules import Reach, UserModules
from bagflow.executor.resuming.store import CallStore, SavedCall
from bagflow_common.call_usage import Usage
from bagflow_common.calls.surroundings import describes_machine
from bagflow_proto.v1.bag_pb2 import Result

NOT_RECORDED = "the files that they used could not be recorded"

# These differ from one terminal or login to the next.
_SESSION_VARIABLES = frozenset(
    {"_", "COLORTERM", "COLUMNS", "LINES", "LS_COLORS", "PYTHONHASHSEED", "SHLVL", "STY", "TERM", "TMUX", "TMUX_PANE"}
    | {"WINDOW", "WINDOWID", "CUDA_VISIBLE_DEVICES"}
)
_WORKERS_REMEMBERED = 4096


@dataclass(slots=True)
class _Verdict:
    """How much of one worker's lasting uses still holds."""

    checked_upto: int = 0
    broken_at: float = math.inf
    reason: str = ""
    # Changed modules that some call's code named, each with the position at which the worker imported it.
    changed_modules: list[tuple[int, str]] = field(default_factory=list)


class LastingUses:
    """Describes and checks lasting uses by the modules and the environment of one generation of workers."""

    def __init__(self, store: CallStore, files: CallFilesCheck, modules: UserModules, environment: Mapping[str, str]):
        self._store = store
        self._files = files
        self._modules = modules
        self._environment = environment
        self._named: set[str] = set()
        self._last_reach: Reach | None = None
        self._verdicts = cachetools.LRUCache[int, _Verdict](_WORKERS_REMEMBERED)

    def note_reach(self, reach: Reach) -> None:
        """Of each call that is submitted. A module that a call's code names is part of that call's identity."""
        if reach is not self._last_reach:
            self._last_reach = reach
            self._named |= reach.modules | reach.packages

    def modules_as_data(self, usage: Usage) -> list[bytes]:
        return [path for name, path in usage.modules.items() if path and not self._modules.text(name)]

    def describe(self, worker: int, usage: Usage) -> str:
        """The `names` of a row in `lasting`."""
        names = [name for name, path in usage.modules.items() if not path or self._modules.text(name)]
        modules = {
            name: [self._modules.digest(name).hex(), name in self._named and name not in usage.unpickled_from]
            for name in (*names, *usage.unpickled_from)
        }
        variables = {
            name: self._variable_digest(worker, name)
            for name in usage.variables
            if name not in _SESSION_VARIABLES and not describes_machine(name)
        }
        return json.dumps({"modules": modules, "variables": variables, "is_complete": usage.is_lasting_complete})

    def change(self, call: SavedCall, reach: Reach) -> str:
        """Why the call cannot be reused, or nothing."""
        verdict = self._verdicts.get(call.worker) or self._verdicts.setdefault(call.worker, _Verdict())
        while verdict.checked_upto < min(call.position, verdict.broken_at):
            verdict.checked_upto += 1
            if reason := self._check(call, verdict):
                verdict.broken_at, verdict.reason = verdict.checked_upto, reason
        if call.position >= verdict.broken_at:
            return verdict.reason
        for position, name in verdict.changed_modules:
            if position <= call.position and (reach.is_dynamic or self._may_use(reach, name)):
                return self._changed_module(name)
        return ""

    def _may_use(self, reach: Reach, name: str) -> bool:
        return not self._modules.text(name) and self._modules.packages.may_use(frozenset(reach.packages), name)

    def _check(self, call: SavedCall, verdict: _Verdict) -> str:
        position = verdict.checked_upto
        rows = self._store.query(
            "SELECT names, details FROM lasting WHERE (worker, position) = (?, ?)", call.worker, position
        )
        if not rows:
            return "the result of an earlier call in the same worker never arrived"
        names, details = json.loads(rows[0][0]), Result.FromString(rows[0][1])
        if not names["is_complete"]:
            return NOT_RECORDED
        for name, (digest, was_named) in names["modules"].items():
            if self._modules.digest(name).hex() != digest:
                if not was_named:
                    return self._changed_module(name)
                verdict.changed_modules.append((position, name))
        for name, digest in names["variables"].items():
            if self._variable_digest(call.worker, name) != digest:
                return f"${name} changed"
        path = self._files.changed_path(call, details) if details.footprint.read else None
        return f"{os.fsdecode(path)} changed" if path else ""

    def _changed_module(self, name: str) -> str:
        return f"the {'module' if self._modules.text(name) else 'package'} {name} changed"

    def _variable_digest(self, worker: int, name: str) -> str:
        """The value itself is never stored."""
        return hashlib.sha256(ascii((worker, name, self._environment.get(name))).encode()).hexdigest()[:16]
