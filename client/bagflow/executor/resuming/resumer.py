"""Looks each call of a named Executor up among those that earlier runs saved."""

import contextlib
import functools
import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cachetools

from bagflow.errors import StorageError
from bagflow.executor.bags.surroundings import WorkerOptions
from bagflow.executor.calls import Call
from bagflow.executor.generations import Generations
from bagflow.executor.output import CallOutput
from bagflow.executor.resuming import pickles
from bagflow.executor.resuming.footprints import CallFilesCheck
from bagflow.executor.resuming.identity.calls import DIGEST_BYTES, VALUE_OF, CallIdentities, Code, Definitions, label_of
from bagflow.executor.resuming.identity.modules import ReachedCode, UserModules
from bagflow.executor.resuming.identity.packages import Packages
from bagflow.executor.resuming.identity.surroundings import hash_surroundings
from bagflow.executor.resuming.identity.values import Mentions, Unidentifiable, ValueHasher
from bagflow.executor.resuming.lasting import LastingUses
from bagflow.executor.resuming.occurrences import Occurrences
from bagflow.executor.resuming.report import ResumeReport
from bagflow.executor.resuming.saver import Saver, Ticket
from bagflow.executor.resuming.store import CallStore, SavedCall
from bagflow.pickling.packer import Packer
from bagflow_proto.v1.bag_pb2 import BagSpec, Result

_CODES_REMEMBERED = 1024
_CHANGES_NAMED = 3
_UNSTABLE = (
    "An object whose pickle differs in every process, such as a torch model, never matches. Pass its path, and load it"
    " in the call or the initializer"
)


class Found(NamedTuple):
    """The result of a call that need not run."""

    value: object
    size_bytes: int
    details: Result | None
    digest: bytes
    reload: Callable[[], object]  # gives a copy that the script cannot have changed


class _Generation(NamedTuple):
    """What identifies and checks the calls of one generation of workers."""

    identities: CallIdentities | str  # or why no call has an identity
    lasting: LastingUses


@dataclass(slots=True)
class Callee:
    """The callable of a `submit` or a `map`, as it was at that moment."""

    generation: _Generation
    label: str
    code: Code | str  # or why it has no identity
    definitions: Definitions | None
    was_saved: bool = False  # by an earlier run


class _Waiting(NamedTuple):
    """Stands for the ticket of a call until its parents are done."""

    identity: bytes
    callee: Callee
    mentions: Mentions
    reach: ReachedCode


class Resumer:
    """Holds a name for one Executor. The user's threads look calls up, and the loop's thread gives `saver` results."""

    def __init__(self, spec: BagSpec, packer: Packer, generations: Generations, workers: WorkerOptions) -> None:
        """Raises InputError and StorageError."""
        self._spec = spec
        self._packer = packer
        self._generations = generations
        self._initializer = workers.initializer, tuple(workers.initargs)
        self._of_initializer: Mentions | None = None  # as at the first call, which is when it is packed
        self._store = CallStore(spec.name, spec.id)
        self.earlier_bags = self._store.earlier_bags
        self._report = ResumeReport(spec.name)
        self._files = CallFilesCheck(self._store, spec.calls.directory)
        self.saver = Saver(self._store, self._files, self._report)
        self._packages = Packages()
        self._occurrences = Occurrences()
        self._lock = threading.RLock()
        self._is_closed = False
        self._by_generation: dict[int, _Generation] = {}
        # By label, for functions that earlier runs saved: False while no call with an object as argument has matched.
        self._has_matched: dict[str, bool] = {}
        self._was_saved = cachetools.LRUCache[bytes, bool](_CODES_REMEMBERED)
        self._earlier_parts = functools.lru_cache(_CODES_REMEMBERED)(self._store.earlier_parts)

    def callee(self, function: object, generation: int, first_args: Sequence[object] | None = None) -> Callee:
        """A `map` gives `first_args`, which may be empty. Its calls then see the script's classes as they are now."""
        with self._lock:
            if generation not in self._by_generation:
                self._by_generation[generation] = self._begin_generation(generation)
            current, definitions = self._by_generation[generation], None if first_args is None else Definitions()
            if isinstance(current.identities, str):
                return Callee(current, label_of(function), current.identities, None)
            try:
                code = current.identities.code(function, definitions)
                if first_args:
                    with contextlib.suppress(Exception):  # `settle_if_saved` meets the same error
                        current.identities.call(code, first_args, {}, definitions)
                return Callee(current, code.label, code, definitions, self._has_earlier_calls(code))
            except Exception as error:
                return Callee(current, label_of(function), _why_unidentified(error), None)

    def settle_if_saved(self, call: Call, callee: Callee, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Otherwise the call gets the ticket with which to save its result."""
        (identities, lasting), code = callee.generation, callee.code
        with self._lock:
            self._report.submitted += 1
            try:
                if isinstance(code, str) or isinstance(identities, str):
                    raise Unidentifiable(code)
                digest, mentions, reach = identities.call(code, args, kwargs, callee.definitions)
                key = b"%s%d" % (digest, self._occurrences.count(digest))
            except Exception as error:
                call.ticket = Ticket(lasting, callee.label, _why_unidentified(error))
                return False
            lasting.note_reach(reach)
            if mentions.futures:
                call.ticket = _Waiting(key, callee, mentions, reach)
                return False
            if (found := self._look_up(call, callee, key, key, mentions, reach)) is None:
                return False
        self.reuse(call, found)
        call.claim()
        call.outcome, call.digest = found.reload, found.digest
        call.settle(found.value, None, found.size_bytes)
        return True

    def find_with_parents(self, call: Call, digests: Mapping[object, bytes]) -> Found | None:
        """For a call whose parents are done, with the digest of each one's value. It gets its ticket too."""
        if not isinstance(waiting := call.ticket, _Waiting):
            return None
        callee, of_values = waiting.callee, [digests.get(future, b"") for future in waiting.mentions.futures]
        if not all(of_values) or len(of_values) != len(digests):
            call.ticket = Ticket(callee.generation.lasting, callee.label, "they take a result that is not saved")
            return None
        key = hashlib.blake2b(b"".join([waiting.identity, *of_values]), digest_size=DIGEST_BYTES).digest()
        with self._lock:
            return self._look_up(call, callee, key, waiting.identity, waiting.mentions, waiting.reach)

    def reuse(self, call: Call, found: Found) -> None:
        with self._lock:
            self._report.reused += 1
        self.saver.note_reuse(call.ticket.key)
        if found.details and (found.details.stdout.inline or found.details.stderr.inline):
            CallOutput(call.context.copy()).show_whole(found.details.stdout.inline, found.details.stderr.inline)

    def digest(self, value: object) -> bytes:
        """Of the value of a future that is not this Executor's. Raises whatever `ValueHasher.digest` does."""
        return ValueHasher().digest(value)

    def close(self) -> None:
        with self._lock:  # a stopped `map` may still be looking a call up
            self._is_closed = True
        self.saver.commit()
        for label in (label for label, has_matched in self._has_matched.items() if not has_matched):
            self._report.runs_again(label, f"their arguments are all new. {_UNSTABLE}")
        if self._store.has_earlier_calls and self._report.submitted:
            self._report.summarize()
        self._occurrences.close()
        with contextlib.suppress(StorageError):  # all that is lost is the dropping of old calls
            self._store.close()

    def _look_up(
        self, call: Call, callee: Callee, key: bytes, identity: bytes, mentions: Mentions, reach: ReachedCode
    ) -> Found | None:
        assert isinstance(callee.code, Code)
        lasting = callee.generation.lasting
        call.ticket = Ticket(lasting, callee.label, "", key, callee.code, mentions.classes, time.time(), identity)
        return self._find(callee, key, mentions, reach) if callee.was_saved and not self._is_closed else None

    def _reload(self, key: bytes, small: bytes, digest: bytes, classes: Collection[type]) -> object:
        if (stored := small or self._store.read_value(key, digest)) is None:
            raise StorageError("the file of a saved value is damaged or gone; run the script again")
        return pickles.load(stored, classes)

    def _find(self, callee: Callee, key: bytes, mentions: Mentions, reach: ReachedCode) -> Found | None:
        try:
            if (call := self._store.find(key)) is None:
                if isinstance(callee.code, Code) and mentions.objects - callee.code.mentions.objects:
                    self._has_matched.setdefault(callee.label, False)
                return None
            self._has_matched[callee.label] = True
            details = Result.FromString(call.details) if call.details else None
            if not (reason := callee.generation.lasting.change(call, reach) or self._changed_file(call, details)):
                value = call.value or self._store.read_value(key, details.value.blob.digest if details else b"")
                if value is not None:
                    digest = details.value.blob.digest if details and not call.value else hashlib.sha256(value).digest()
                    reload = functools.partial(self._reload, key, call.value, digest, mentions.classes)
                    return Found(pickles.load(value, mentions.classes), len(value), details, digest, reload)
                reason = "the file of a saved value is damaged or gone"
        except Exception as error:
            reason = f"a saved result cannot be loaded: {error}"
        self._report.runs_again(callee.label, reason)
        return None

    def _changed_file(self, call: SavedCall, details: Result | None) -> str:
        path = self._files.changed_path(call, details) if details and details.HasField("footprint") else None
        return f"{os.fsdecode(path)} changed" if path else ""

    def _has_earlier_calls(self, code: Code) -> bool:
        if not self._store.has_earlier_calls:
            return False
        if code.digest not in self._was_saved:
            self._was_saved[code.digest] = was_saved = self._store.has_code(code.digest)
            if not was_saved and (changes := _changes(code.parts, versions := self._earlier_parts(code.label))):
                shown = ", ".join(changes[:_CHANGES_NAMED]) + " and more" * (len(changes) > _CHANGES_NAMED)
                hint = f", as in the run before. {_UNSTABLE}" if _always_changes(code, versions) else ""
                self._report.runs_again(code.label, f"{shown} changed{hint}")
        return self._was_saved[code.digest]

    def _begin_generation(self, number: int) -> _Generation:
        generation = self._generations.get(number)
        described: Any = generation.described
        modules = UserModules(generation.modules.find, self._packages)
        lasting = LastingUses(self._store, self._files, modules, described["environment"])
        try:
            common = hash_surroundings(self._spec, described["settings"])
            self._of_initializer = self._of_initializer or CallIdentities(modules, self._packer, Mentions()).hash_parts(
                {"the initializer": self._initializer}
            )
            common.update(self._of_initializer)
        except Exception as error:
            return _Generation(_why_unidentified(error), lasting)
        return _Generation(CallIdentities(modules, self._packer, common), lasting)


def _changes(parts: Mapping[str, bytes], earlier_versions: Sequence[Mapping[str, bytes]]) -> list[str]:
    """The parts in which a function differs from the most similar of its earlier versions."""
    differences = (
        [name for name, digest in parts.items() if not digest.startswith(earlier.get(name, b"?" * 64))]
        or [name for name in earlier if name not in parts]
        for earlier in earlier_versions
    )
    return list(dict.fromkeys(name.removeprefix(VALUE_OF) for name in min(differences, key=len, default=[])))


def _always_changes(code: Code, earlier_versions: Sequence[Mapping[str, bytes]]) -> bool:
    """Whether a value, rather than code, is different in this version and in each of the two before."""
    return any(
        len({code.parts[name][:8], *(each[name] for each in earlier_versions[:2] if name in each)}) == 3
        for name in code.mentions.objects & code.parts.keys()
    )


def _why_unidentified(error: Exception) -> str:
    return (
        str(error)
        if isinstance(error, Unidentifiable | StorageError)
        else f"they cannot be compared with later ones: {error!r}"
    )
