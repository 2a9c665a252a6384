"""What a worker took in and kept for its later calls: modules, environment variables and the contents of files."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import cachetools

from bagflow.executor.resuming.footprints import CallFilesCheck
from bagflow.executor.resuming.identity.modules import ReachedCode, UserModules
from bagflow.executor.resuming.store import CallStore, SavedCall
from bagflow.executor.resuming.variables import changed_variables, counts, digest_variables
from bagflow_common.call_usage import Usage
from bagflow_proto.v1.bag_pb2 import Result

NOT_RECORDED = "the files that they used could not be recorded"

_WORKERS_REMEMBERED = 4096


@dataclass(slots=True)
class _Verdict:
    """How much of one worker's lasting uses still holds."""

    checked_upto: int = 0
    broken_at: float = math.inf
    reason: str = ""
    # Changed modules that some call's code named, each with the position at which the worker imported it.
    changed_modules: list[tuple[int, str]] = field(default_factory=list)
    changed_variables: list[str] = field(default_factory=list)
    # Of the calls whose compiled code read a file that has changed: the most files that one read, and that file.
    native_count: int = 0
    native_path: bytes = b""


class LastingUses:
    """Describes and checks lasting uses by the modules and the environment of one generation of workers."""

    def __init__(self, store: CallStore, files: CallFilesCheck, modules: UserModules, environment: Mapping[str, str]):
        self._store = store
        self._files = files
        self._modules = modules
        self._environment = environment
        self._named: set[str] = set()
        self._last_reach: ReachedCode | None = None
        self._verdicts = cachetools.LRUCache[int, _Verdict](_WORKERS_REMEMBERED)

    def note_reach(self, reach: ReachedCode) -> None:
        """Of each call that is submitted. A module that a call's code names is part of that call's identity."""
        if reach is not self._last_reach:
            self._last_reach = reach
            self._named |= reach.modules | reach.packages

    def modules_as_data(self, usage: Usage) -> list[bytes]:
        return [path for name, path in usage.modules.items() if path and not self._modules.text(name)]

    def describe(self, worker: int, position: int, usage: Usage) -> str:
        """The `names` of a row in `lasting`."""
        names = [name for name, path in usage.modules.items() if not path or self._modules.text(name)]
        modules = {
            name: [self._modules.digest(name).hex(), name in self._named and name not in usage.found_by_name]
            for name in (*names, *usage.found_by_name)
        }
        row = {"modules": modules, "variables": usage.variables}
        doubts = filter(None, map(self._modules.doubt, names))
        if doubt := next(doubts, "") if usage.is_lasting_complete else NOT_RECORDED:
            return json.dumps(row | {"doubt": doubt})
        return json.dumps(row | {"environment": digest_variables(worker, self._environment)} if position == 1 else row)

    def change(self, call: SavedCall, reach: ReachedCode) -> str:
        """Why the call cannot be reused, or nothing."""
        verdict = self._verdicts.get(call.worker) or self._verdicts.setdefault(call.worker, self._begin_verdict(call))
        while verdict.checked_upto < min(call.position, verdict.broken_at):
            verdict.checked_upto += 1
            if reason := self._check(call, verdict):
                verdict.broken_at, verdict.reason = verdict.checked_upto, reason
        if call.position >= verdict.broken_at:
            return verdict.reason
        for position, name in verdict.changed_modules:
            # Any package may import any other, whatever it declares.
            if position <= call.position and (reach.is_dynamic or (reach.packages and not self._modules.text(name))):
                return self._changed_module(name)
        if verdict.native_count:
            query = "SELECT count FROM native_reads WHERE (worker, key) = (?, ?)"
            [(count,)] = self._store.query(query, call.worker, call.key) or [(0,)]
            if count < verdict.native_count:
                return f"{os.fsdecode(verdict.native_path)} changed"
        return ""

    def _begin_verdict(self, call: SavedCall) -> _Verdict:
        """Compiled code may have unseen caches, from which a call that read fewer files than another got the rest."""
        query = "SELECT count, details FROM native_reads WHERE worker = ? ORDER BY count DESC"
        for count, details in self._store.query(query, call.worker):
            if path := self._files.changed_path(call, Result.FromString(details)):
                return _Verdict(native_count=count, native_path=path)
        return _Verdict()

    def _check(self, call: SavedCall, verdict: _Verdict) -> str:
        position = verdict.checked_upto
        rows = self._store.query(
            "SELECT names, details FROM lasting WHERE (worker, position) = (?, ?)", call.worker, position
        )
        if not rows:
            return "the result of an earlier call in the same worker never arrived"
        names, details = json.loads(rows[0][0]), Result.FromString(rows[0][1])
        if "doubt" in names:
            return str(names["doubt"])
        for name, (digest, was_named) in names["modules"].items():
            if self._modules.digest(name).hex() != digest:
                if not was_named:
                    return self._changed_module(name)
                verdict.changed_modules.append((position, name))
        if position == 1:
            verdict.changed_variables = changed_variables(call.worker, names["environment"], self._environment)
        packages = [name for name in names["modules"] if not self._modules.text(name)]
        for variable in verdict.changed_variables:
            if counts(variable, names["variables"], self._modules.packages, packages):
                return f"${variable} changed"
        path = self._files.changed_path(call, details) if details.footprint.read else None
        return f"{os.fsdecode(path)} changed" if path else ""

    def _changed_module(self, name: str) -> str:
        return f"the {'module' if self._modules.text(name) else 'package'} {name} changed"
