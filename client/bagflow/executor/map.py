"""`Executor.map`: a thread that feeds calls as there is room, and an iterator over their results."""

import contextlib
import contextvars
import logging
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from bagflow.executor.bags.sender import BagSender
from bagflow.executor.calls import Cancelled, Deferred
from bagflow.executor.inputs import MapInput
from bagflow.executor.manager import CallManager
from bagflow.pickling.packer import MapDefinitions, Parents, SharedBlob
from bagflow_proto.limits import MIB

# How far the calls may run ahead of a reader who has begun.
_WINDOWS_AHEAD = 2
_MAX_UNREAD_BYTES = 256 * MIB

_log = logging.getLogger("bagflow")


class _MappedCall:
    """A call of a `map`. It is a tenth of the size of a Future, and much quicker to make."""

    __slots__ = (
        "__weakref__",
        "_index",
        "blobs",
        "context",
        "digest",
        "generation",
        "mapper",
        "node",
        "number",
        "origin",
        "outcome",
        "payload",
        "ticket",
    )
    has_callbacks = False

    def __init__(self, mapper: "Mapper", index: int) -> None:
        self.number = 0
        self.mapper = mapper
        self.context = mapper.context
        self.generation = mapper.generation
        self._index = index
        self.payload = b""
        self.blobs: Sequence[SharedBlob] = ()
        self.ticket: Any = None
        self.digest = b""
        self.origin = mapper.sender
        self.node: Any = None
        self.outcome: Any = None

    def claim(self) -> bool:
        return True

    def settle(self, value: object, error: BaseException | None, size_bytes: int) -> None:
        mapper = self.mapper
        mapper.settled += 1
        if mapper.has_reader:
            mapper.received_bytes += size_bytes
            mapper.outcomes[self._index] = (value, error, size_bytes)

    def defer(self, value: Deferred) -> bool:
        self.mapper.note_graph()
        return False

    def fail(self, error: BaseException) -> None:
        self._end(error, error)

    def abandon(self) -> None:
        self._end(Cancelled(), CancelledError())

    def _end(self, outcome: BaseException, error: BaseException) -> None:
        self.outcome = outcome
        if self.node is not None:
            self.origin.note_end(self)
        self.settle(None, error, 0)


class Mapper:
    """One call of `Executor.map`."""

    def __init__(
        self,
        manager: CallManager,
        sender: BagSender,
        fn: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        ahead: int | None,
    ) -> None:
        self._manager = manager
        self.sender = sender
        self._backlog = sender.backlog
        self._function = fn
        self._input = MapInput(iterables, is_lazy=ahead is not None)
        self._definitions = MapDefinitions()
        self._input_error: BaseException | None = None
        self._max_ahead = ahead
        self.outcomes: dict[int, tuple[object, BaseException | None, int]] = {}
        self.received_bytes = 0
        self.settled = 0
        self._uses_graph = False
        self.generation = 0
        self.has_reader = True
        self.is_stopped = False
        self._fed = 0
        self._is_fed = False
        self._read = 0
        self._read_bytes = 0
        self._is_being_read = False
        self._awaits_reader = False
        self.context = contextvars.copy_context()
        self.thread = threading.Thread(
            target=self.context.copy().run, args=[self._feed], name="bagflow-map", daemon=True
        )

    def start(self, timeout_s: float | None) -> Iterator[Any]:
        results = self._results(None if timeout_s is None else time.monotonic() + timeout_s)
        self._backlog.check_open()
        first_args = self._input.peek()
        with contextlib.suppress(Exception):  # each call meets the same error, and reports it
            packer = self._manager.packer
            self._definitions.function = packer.define(self._function, for_many_calls=True)
            if first_args:  # the arguments' classes are read now too, before the script can change them
                packer.pack(self._function, first_args, {}, self._definitions, {})
        if resumer := self._manager.resumer:
            with self._backlog.changed:
                generation = self._manager.admit(self.sender)
            self._callee = resumer.callee(self._function, generation, first_args or ())
        with self._backlog.changed:
            self.generation = self._manager.admit(self.sender)
            self._backlog.add_feeder(self)
        weakref.finalize(results, self._lose_reader)
        self._input.read_ahead()
        return results

    def note_graph(self) -> None:
        self._uses_graph = True

    def stop(self) -> None:
        """Feed no more."""
        with self._backlog.changed:
            self.is_stopped = True
            self._backlog.remove_feeder(self)

    def _feed(self) -> None:
        backlog, pack = self._backlog, self._manager.packer.pack
        inputs, resumer = self._input.arguments(), self._manager.resumer
        graph, lock = self._manager.graph, self._manager.lock
        try:
            while not self.is_stopped:
                if backlog.is_full or self._is_ahead(1.0) or (self._uses_graph and self._fills_graph()):
                    self._input.note_pause()
                    self._pause()
                    continue
                args = next(inputs, None)
                if args is None:
                    self._is_fed = True
                    break
                call = _MappedCall(self, self._fed)
                if resumer and resumer.settle_if_saved(call, self._callee, args, {}):
                    self._fed += 1
                    backlog.announce()
                    continue
                parents: Parents = {}
                try:
                    call.payload, call.blobs = pack(self._function, args, {}, self._definitions, parents)
                except Exception as error:
                    call.settle(None, error, 0)
                    self._fed += 1
                    backlog.announce()
                    continue
                linked = graph.link(parents) if parents else None
                with lock:
                    if self.is_stopped:
                        break
                    if linked:
                        self.note_graph()
                        graph.add(call, self.sender, linked)
                    else:
                        backlog.add(call)
                    self._fed += 1
        except BaseException as error:
            self._input_error = error
            self._is_fed = True
            self._log_unheard_error()
        finally:
            backlog.remove_feeder(self)

    def _fills_graph(self) -> bool:
        """The backlog counts neither the calls that wait for parents, nor those whose values are on their way."""
        return self._fed - self.settled >= self._backlog.window

    def _is_ahead(self, share: float) -> bool:
        if not self.has_reader or self._backlog.is_closing:
            return False
        if self._max_ahead is not None:
            return self._fed - self._read >= self._max_ahead
        return self._is_being_read and (
            self._fed - self._read >= share * _WINDOWS_AHEAD * self._backlog.window
            or self.received_bytes - self._read_bytes >= share * _MAX_UNREAD_BYTES
        )

    def _pause(self) -> None:
        with self._backlog.changed:
            self._awaits_reader = True
            if self.is_stopped:
                return
            if not self._is_ahead(1.0):
                self._awaits_reader = False
                if not (self._backlog.is_full or (self._uses_graph and self._fills_graph())):
                    return
            self._backlog.changed.wait()

    def _results(self, deadline: float | None) -> Generator[Any, None, None]:
        self._is_being_read = True
        outcomes = self.outcomes
        try:
            while self._read in outcomes or self._await_next(deadline):
                value, error, size_bytes = outcomes.pop(self._read)
                self._read += 1
                self._read_bytes += size_bytes
                if self._awaits_reader and not self._is_ahead(0.75):
                    self._awaits_reader = False
                    self._backlog.announce()
                if error is not None:
                    raise error
                # Through a list, so that this frame does not keep the value alive.
                held, value = [value], None
                yield held.pop()
            error, self._input_error = self._input_error, None
            if error is not None:
                raise error
        finally:
            if not (self._is_fed and self._read == self._fed):
                # As in the standard pool, a reader who gives up cancels the rest.
                self.stop()
                self._manager.withdraw(lambda call: getattr(call, "mapper", None) is self)

    def _await_next(self, deadline: float | None) -> bool:
        """Returns False at the end."""
        with self._backlog.changed:
            while self._read not in self.outcomes:
                if self._is_fed and self._read == self._fed:
                    return False
                if self.is_stopped and self._read == self._fed:
                    raise self._backlog.failure or CancelledError()
                if not self._backlog.changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise TimeoutError
        return True

    def _lose_reader(self) -> None:
        self.has_reader = False
        self.outcomes.clear()
        self._log_unheard_error()
        self._backlog.announce()

    def _log_unheard_error(self) -> None:
        with self._backlog.changed:
            if self._input_error is not None and not self.has_reader and not self._is_being_read:
                _log.error("bagflow: the input of a map that nobody read ended with %r", self._input_error)
                self._input_error = None
