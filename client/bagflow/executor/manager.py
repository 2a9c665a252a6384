"""Takes an Executor's calls from any thread, gives each to its bag, and ends the Executor."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from bagflow.api.loop import BackgroundLoop
from bagflow.connecting.target import MeshTarget
from bagflow.errors import Error, InputError
from bagflow.executor.bags.sender import BagSender
from bagflow.executor.bags.surroundings import Surroundings, WorkerOptions
from bagflow.executor.calls import Call, CallFuture
from bagflow.executor.graph.graph import CallGraph
from bagflow.executor.jobs import Jobs
from bagflow.pickling.packer import Packer, Parents
from bagflow.transport.remote import list_peers
from bagflow.transport.session import Session
from bagflow_common.calls import lending
from bagflow_common.calls.encryption import Cipher, NoCipher
from bagflow_proto.v1.bag_pb2 import BagSpec

if TYPE_CHECKING:
    from bagflow.executor.resuming.resumer import Resumer
    from bagflow.inspecting.records import Peer

MAX_BAGS = 1000
_FIRST_START_S = 5.0  # far more than a temporary agent takes to start its first call


class CallManager:
    """Holds one Executor's parts. `max_workers` caps the calls of all bags that ask for a cap."""

    def __init__(self, target: MeshTarget, spec: BagSpec, workers: WorkerOptions, max_workers: int) -> None:
        self._target, self._max_workers = target, max_workers
        self._is_temporary = not target.address
        self._pid = os.getpid()
        self.packer = Packer(Cipher() if target.address else NoCipher())
        self.surroundings = Surroundings(spec, self.packer, workers, self._is_temporary)
        self.lock = threading.RLock()  # that of `_changed`, and quicker to enter
        self._changed = threading.Condition(self.lock)
        self._senders: dict[bytes, BagSender] = {}  # by their options
        self._is_capped = False
        self.resumer: Resumer | None = None
        self._jobs = Jobs(self._advance)
        try:
            if spec.name:
                from bagflow.executor.resuming import resumer  # most Executors never need it

                self.resumer = resumer.Resumer(spec, self.packer, self.surroundings.generations, workers)
            self._session = self._jobs.background.run(self._connect())
            self.graph = CallGraph(self._jobs, self._session, self.surroundings, self._changed, self.resumer)
            self.first = self._add_sender(spec)
            if self.resumer and target.address:
                self._jobs.background.run(self._take_name(self.resumer.earlier_bags))
        except BaseException:
            if self.resumer:
                self.resumer.close()
            self._jobs.close()
            raise
        self.finished = self._jobs.background.submit(self._serve())

    # On the user's threads

    def sender_for(self, spec: BagSpec) -> BagSender:
        """The one whose calls have the options of this spec. Its bag is created by its first call."""
        with self.lock:
            if sender := self._senders.get(_options_of(spec)):
                return sender
            self.first.backlog.check_open()
            if len(self._senders) >= MAX_BAGS:
                raise InputError(
                    f"an Executor takes at most {MAX_BAGS:,} different sets of options, as each has a bag;"
                    " round values such as `memory` or `priority` to fewer steps"
                )
            return self._add_sender(spec)

    def submit(
        self, sender: BagSender, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> CallFuture:
        future = CallFuture(sender)
        parents: Parents = {}
        error = None
        if self.resumer:
            with self.lock:
                generation = self.admit(sender)
            if self.resumer.settle_if_saved(future, self.resumer.callee(function, generation), args, kwargs):
                return future
        try:
            future.payload, future.blobs = self.packer.pack(function, args, kwargs, None, parents)
        except Exception as raised:
            error = raised
        linked = self.graph.link(parents) if parents and error is None else None
        with self.lock:
            future.generation = self.admit(sender)
            if linked:
                self.graph.add(future, sender, linked)
            elif error is None:
                sender.backlog.add(future)
        if error is not None and future.claim():
            future.was_refused = True
            future.fail(error)
        return future

    def withdraw(self, is_unwanted: Callable[[Call], bool]) -> None:
        """Cancel such calls, unless they have started."""
        self._jobs.soon(lambda: self._withdraw(is_unwanted))

    def interrupt(self, calls: Collection[Call]) -> None:
        """Cancel these calls, started or not."""
        self._jobs.soon(functools.partial(self._interrupt, set(calls).__contains__))

    def catch_up(self) -> bool:
        """Returns whether later calls will run as those of a new Executor would."""
        with self.lock:
            return not (self.first.backlog.is_closing or self._jobs.failure) and self.surroundings.catch_up()

    def count_slots(self) -> int:
        return self.first.bag.slots or self._jobs.background.run(self.first.bag.count_slots())

    def peers(self) -> "list[Peer]":
        from bagflow.inspecting.records import peers_of

        with self.lock:
            self.first.backlog.check_open()
        return peers_of(self._jobs.background.run(list_peers(self._session)))

    def close(self) -> None:
        """Take no more calls, and end once the others are settled."""
        if os.getpid() == self._pid:
            with self.lock:
                for sender in self._senders.values():
                    sender.backlog.close()

    def abort(self) -> None:
        """Cancel everything, running or not."""
        self._jobs.soon(self._jobs.done.set)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid or self.finished.done():
            for sender in self._senders.values():
                sender.backlog.refuse_calls()
            return
        wait = wait and self._jobs.may_block
        # This thread keeps the last handle on the loop, so that it is the one that joins the loop's thread.
        with contextlib.closing(BackgroundLoop()):
            if cancel_futures:
                self._cancel_all()
            self.close()
            if wait:
                try:
                    self.finished.result()
                except KeyboardInterrupt:
                    self.abort()
                    self.finished.result()
                    raise
                self._jobs.join_callbacks()
                for thread in (each for sender in self._senders.values() for each in sender.backlog.feeder_threads):
                    thread.join(0.1)  # a stopped feeder may be blocked in its input for ever

    def admit(self, sender: BagSender) -> int:
        """Returns the generation of a call that is about to be added. The caller holds `backlog.changed`."""
        sender.backlog.check_open()
        if os.getpid() != self._pid:
            raise Error("an Executor cannot be used in a forked process; start that with 'spawn', and make one there")
        return self.surroundings.describe()

    def _add_sender(self, spec: BagSpec) -> BagSender:
        saver = self.resumer.saver if self.resumer else None
        sender = BagSender(spec, self._session, self.surroundings, self._jobs, self._changed, self.graph, saver)
        self._is_capped |= bool(self._senders and spec.max_running)
        self._senders = self._senders | {_options_of(spec): sender}  # the loop's thread may be reading the old one
        return sender

    def _cancel_all(self) -> None:
        # A standard pool has a worker free for its first call, and so runs it. Temporary agents do the same.
        with self.lock:
            senders = self._senders.values()
            spares_first = self._is_temporary and not any(sender.bag.total for sender in senders)
            unsent = [
                call for each in senders for call in each.backlog.close_and_empty(spares_first and each is self.first)
            ]
        for call in unsent:
            call.abandon()
        self._jobs.wake()
        self.withdraw(lambda call: not (self._is_temporary and call.number == 1))
        if self._is_temporary:
            loop = self._jobs.background.loop
            self._jobs.soon(lambda: loop.call_later(_FIRST_START_S, self.withdraw, lambda call: True))

    # On the loop's thread

    async def _connect(self) -> Session:
        try:
            return await self._target.open()
        except BaseException:
            await self._target.close()
            raise

    async def _take_name(self, earlier_bags: Collection[str]) -> None:
        try:
            await self.first.bag.take_name(earlier_bags)
        except BaseException:
            await self._target.close()
            raise

    async def _serve(self) -> None:
        jobs = self._jobs
        try:
            await jobs.done.wait()
            with self.lock:
                senders = list(self._senders.values())
                unfinished = [call for sender in senders for call in sender.backlog.end()]
            await jobs.stop()
            unfinished += self.graph.stop()
            if self.resumer:
                self.resumer.saver.commit()
            failure = jobs.failure
            jobs.settle(
                (call, functools.partial(call.fail, failure) if failure else call.abandon) for call in unfinished
            )
            self.first.backlog.announce()
            try:
                await self._close_bags(senders)
            finally:
                await self._target.close()
        finally:
            self.graph.close()
            if self.resumer:
                self.resumer.close()
            lending.set_waiting(self, False)
            jobs.close()

    async def _close_bags(self, senders: Sequence[BagSender]) -> None:
        await asyncio.gather(*(sender.bag.close(cancel=sender.backlog.was_cut_short) for sender in senders))
        await self.graph.values.leave([sender.bag.spec.id for sender in senders if sender.bag.total])

    def _withdraw(self, is_unwanted: Callable[[Call], bool]) -> None:
        def is_withdrawn(call: Call) -> bool:
            # A call without a context is run again for a future that is done already.
            return call.context is not None and is_unwanted(call)

        if not self._jobs.done.is_set():
            self.graph.withdraw(is_withdrawn)
            for sender in self._senders.values():
                sender.cancellations.withdraw(is_withdrawn)
            self._advance()

    def _interrupt(self, is_unwanted: Callable[[Call], bool]) -> None:
        if not self._jobs.done.is_set():
            self.graph.withdraw(is_unwanted)
            for sender in self._senders.values():
                sender.cancellations.interrupt(is_unwanted)
            self._advance()

    def _advance(self) -> None:
        if self._jobs.done.is_set():
            return
        self.graph.advance()
        with self.lock:
            senders = self._senders.values()
            if self._is_capped:
                self._share_workers()
            else:
                for sender in senders:
                    sender.advance(None)
            is_over = all(sender.backlog.is_over for sender in senders)
        if is_over and self._jobs.is_idle and self.graph.wind_down():
            self._jobs.done.set()
        if lending.channel and not self._is_temporary:
            lending.set_waiting(self, any(sender.backlog.sent for sender in senders))

    def _share_workers(self) -> None:
        """The mesh caps each bag by itself. While several have calls, no more are sent than may run at once."""
        senders = sorted(self._senders.values(), key=lambda each: (-each.bag.spec.priority, len(each.backlog.sent)))
        busy = [sender for sender in senders if sender.backlog.sent or sender.has_waiting]
        room = self._max_workers - sum(len(sender.backlog.sent) for sender in busy)
        for sender in senders:
            sent_before = len(sender.backlog.sent)
            sender.advance(None if busy == [sender] else max(room, 0))
            room -= len(sender.backlog.sent) - sent_before


def _options_of(spec: BagSpec) -> bytes:
    options = BagSpec(needs=spec.needs, attempts=spec.attempts or 1, timeout_s=spec.timeout_s, priority=spec.priority)
    options.speculate, options.needs.cores = spec.speculate, spec.needs.cores or 1
    options.estimate_s = spec.estimate_s
    return options.SerializeToString(deterministic=True)
