"""A worker process: runs the calls of one bag, one at a time, until its agent lets go of it."""

import contextlib
import ctypes
import errno
import functools
import marshal
import os
import pickle
import select
import socket
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from bagflow_agent.execution.mirror.end_of_task import end_task
from bagflow_common.calls import frames, lending, settings, surroundings, values
from bagflow_common.calls.frames import BytesOrFile
from bagflow_common.calls.loading import functions, initializer, parents, unpacking
from bagflow_common.calls.loading.imports import after_import
from bagflow_common.calls.loading.references import WrongMachine
from bagflow_proto.limits import MAX_INLINE_BYTES

if TYPE_CHECKING:
    from bagflow_agent.execution.footprints.calls.observer import CallObserver
    from bagflow_common.calls.encryption import Cipher

_SOCKET_DESCRIPTOR = 3  # where the launcher puts it
_IMPORT_FILTERS = warnings.filters
_C_LINE_BUFFERED = 1  # _IOLBF
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Worker:
    """Takes batches from the agent, and answers for each call. `frames` describes the messages."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._agent = os.environ["BAGFLOW_AGENT"]
        self._bag = os.environ["BAGFLOW_BAG"]
        self._pid = os.getpid()
        self._files_written = 0
        self._is_prepared = False
        self._returned: bytes | None = None  # by the last call, if a child in the same batch can take it
        self._observer: CallObserver | None = None
        self._initializer_failure: initializer.InitializerFailed | None = None
        libc = ctypes.CDLL(None, use_errno=True)
        self._flush_c_streams = libc.fflush
        self._socket = socket.socket(fileno=_SOCKET_DESCRIPTOR)
        self._tickets, self._replies, self._modules = socket.recv_fds(self._socket, 1, 3)[1]
        self._orders = self._socket.makefile("rb")
        for descriptor in (_SOCKET_DESCRIPTOR, self._tickets, self._replies, self._modules):
            os.set_inheritable(descriptor, False)
        # Descriptors of our own, in case a call closes or redirects the standard ones.
        self._stdout = self._open_spool(frames.STDOUT)
        self._stderr = self._open_spool(frames.STDERR)
        os.dup2(self._stdout, 1)
        os.dup2(self._stderr, 2)
        for stream in (sys.stdout, sys.stderr):
            # By lines, so that what a call prints can be watched, and survives a crash or a time-out.
            stream.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _C_LINE_BUFFERED, ctypes.c_size_t(0))

    def _open_spool(self, name: str) -> int:
        return os.open(os.path.join(self._folder, name), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)

    def serve(self) -> None:
        is_set_up = False
        while header := self._orders.read(frames.HEADER_BYTES):
            message = marshal.loads(self._orders.read(int.from_bytes(header)))
            if is_set_up:
                self._run_batch(*message)
            else:
                (described, root, is_named, key), modules = message, socket.socket(fileno=self._modules)
                self._settings, self._initializer = surroundings.adopt(described, root or "", modules)
                lending.channel = modules
                self._cipher = functools.cache(functools.partial(_cipher_of, key))
                self._is_mirrored = root is not None
                self._call_filters = settings.warnings_filters(self._settings)
                if is_named:
                    from bagflow_agent.execution.footprints.calls import observer

                    definitions = unpacking.loaded_definitions()
                    self._observer = observer.CallObserver(self._folder, root, definitions, bool(self._initializer))
                is_set_up = True

    def _run_batch(
        self,
        payloads: list[bytes],
        blobs: dict[str, BytesOrFile],
        delivered: list[list[parents.Source]],
        bag: str,
        timed: bool,
        last_resort: bool,
    ) -> None:
        unpacking.blobs = blobs
        if bag != self._bag:
            self._bag = os.environ["BAGFLOW_BAG"] = bag
        returned: list[bytes | None] = []
        sources: Sequence[parents.Source] = ()
        for position, payload in enumerate(payloads):
            if delivered:
                sources = [
                    (parents.PICKLE, returned[content]) if kind == parents.EARLIER else (kind, content)
                    for kind, content in delivered[position]
                ]
                if (parents.PICKLE, None) in sources:
                    break
            if position and not self._take_ticket():
                break
            if self._run_call(payload, sources, timed) == frames.CANNOT_LOAD and not last_resort:
                break
            if delivered:
                returned.append(self._returned)
        self._reply(frames.BATCH_ENDED)
        self._ring()

    def _take_ticket(self) -> bool:
        try:
            return bool(os.read(self._tickets, 1))
        except BlockingIOError:
            return False

    def _run_call(self, payload: bytes, sources: Sequence[parents.Source], timed: bool) -> int:
        started_unix_s, started, modules = time.time(), time.monotonic(), len(sys.modules)
        function = self._returned = None
        try:
            if not self._is_prepared:
                self._prepare()
                modules = 0
            # The script's filters are not for its imports, which it may have made before it set them.
            warnings.filters = _IMPORT_FILTERS
            if parents.has_parents(payload):
                function, args, kwargs = parents.ParentValues(sources, self._cipher).load_call(payload)
            else:
                function, args, kwargs = unpacking.load_call(payload)
            warnings.filters = self._call_filters
            if len(sys.modules) != modules:  # imports say nothing about how long calls take
                started_unix_s, started = time.time(), time.monotonic()
            if timed:
                self._reply(frames.STARTED, time.monotonic())
            if self._observer:
                self._observer.begin()
            error, (kind, value) = "", self._pack(function(*args, **kwargs))
        except BaseException as raised:
            from bagflow_agent.execution.calls.outcomes import dump_exception

            kind = frames.FAILED
            if self._observer:
                self._observer.end(has_succeeded=False)
            if isinstance(raised, ImportError) and (function is None or raised.name):
                raised.msg = f"{raised} on agent {self._agent} ({sys.executable})"
                raised.args = (raised.msg,)
            if function is None and isinstance(raised, ImportError | WrongMachine):
                kind = frames.CANNOT_LOAD
            if function is None and isinstance(raised, values.DamagedValue):
                kind = frames.LACKS_VALUE
            assert raised.__traceback__ is not None
            failure = raised.with_traceback(raised.__traceback__.tb_next)
            if function is None and self._is_prepared and kind == frames.FAILED:
                message = f"cannot unpickle the call on agent {self._agent}: {raised!r}"
                failure = unpacking.CannotUnpickle(message, type(raised))
                failure.__cause__ = raised
            error, pickled = dump_exception(failure)
            value = str(raised) if kind == frames.LACKS_VALUE else self._content(pickled)
        seconds = time.monotonic() - started
        printed: tuple[BytesOrFile, BytesOrFile] = b"", b""
        try:
            try:
                self._flush_streams()
            finally:
                if os.getpid() != self._pid:  # the call forked, and its child returned too
                    os._exit(0)
            printed = self._take_printed(self._stdout), self._take_printed(self._stderr)
        except OSError as trouble:
            kind, error, value = frames.FAILED, f"cannot keep its output in {self._folder}: {trouble.strerror}", b""
            self._returned = None
            for spool in (self._stdout, self._stderr):
                os.ftruncate(spool, 0)
        if self._is_mirrored:
            end_task()
        self._reply(kind, started_unix_s, seconds, error, value, *printed)
        return kind

    def _pack(self, value: object) -> tuple[int, BytesOrFile]:
        if self._observer:  # a named Executor saves every value, so none stays here
            return frames.SUCCEEDED, self._content(_dump_value(value) + self._observer.end(has_succeeded=True))
        if type(value) in unpacking.SCALARS:
            pickled, buffers = pickle.dumps(value), []
        else:
            from bagflow_agent.execution.calls.outcomes import dump_parts

            pickled, *buffers = dump_parts(value)
        if not buffers and len(pickled) <= values.MAX_SENT_BYTES:
            self._returned = pickled
            return frames.SUCCEEDED, pickled
        if functions.mirror_root and os.fsencode(functions.mirror_root) in pickled:  # the agent must see that
            return frames.SUCCEEDED, self._content(pickled)
        return frames.KEPT, self._write_file(values.encode([pickled, *buffers], self._cipher()))

    def _prepare(self) -> None:
        """Until it succeeds, each call tries again and meets the same error."""
        if self._initializer_failure:
            raise self._initializer_failure
        settings.adopt(self._settings, (self._stdout, self._stderr))
        if self._initializer:
            initialize = initializer.load(lambda: unpacking.load_call(self._initializer))
            warnings.filters = self._call_filters
            try:
                initialize()
            except initializer.InitializerFailed as failure:
                self._initializer_failure = failure
                raise
        self._is_prepared = True

    def _flush_streams(self) -> None:
        """Raises OSError if the disk is full."""
        if self._flush_c_streams(None) and (code := ctypes.get_errno()) in _NO_ROOM:
            raise OSError(code, os.strerror(code))
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError) as error:  # the call may have closed or replaced it
                if getattr(error, "errno", None) in _NO_ROOM:
                    raise

    def _take_printed(self, spool: int) -> BytesOrFile:
        size_bytes = os.lseek(spool, 0, os.SEEK_END)
        if not size_bytes:
            return b""
        printed: BytesOrFile
        if size_bytes <= MAX_INLINE_BYTES:
            printed = os.pread(spool, size_bytes, 0)
        else:
            import shutil

            # A copy, because children of the call may go on writing to the spool.
            printed = self._new_file_name()
            name = frames.STDOUT if spool == self._stdout else frames.STDERR
            shutil.copyfile(os.path.join(self._folder, name), os.path.join(self._folder, printed))
        os.ftruncate(spool, 0)
        return printed

    def _content(self, data: bytes) -> BytesOrFile:
        return data if len(data) <= MAX_INLINE_BYTES else self._write_file([data])

    def _write_file(self, pieces: Iterable[bytes | memoryview]) -> str:
        name = self._new_file_name()
        path = os.path.join(self._folder, name)
        try:
            with open(path, "wb") as file:
                file.writelines(pieces)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(path)
            raise OSError(error.errno, f"cannot store the result: {error.strerror}", self._folder) from None
        return name

    def _new_file_name(self) -> str:
        self._files_written += 1
        return str(self._files_written)

    def _reply(self, *message: object) -> None:
        unsent = frames.encode(message)
        while True:
            try:
                unsent = unsent[os.write(self._replies, unsent) :]
                if not unsent:
                    return
            except BlockingIOError:
                self._ring()
                room = select.poll()
                room.register(self._replies, select.POLLOUT)
                room.poll()

    def _ring(self) -> None:
        self._socket.send(b"!")


def _cipher_of(key: bytes) -> "Cipher | None":
    if not key:
        return None
    from bagflow_common.calls.encryption import Cipher  # most workers never need it

    return Cipher(key)


def _dump_value(value: object) -> bytes:
    if type(value) in unpacking.SCALARS:
        return pickle.dumps(value)
    from bagflow_agent.execution.calls.outcomes import dump_value

    return dump_value(value)


def _leave_shared_memory_to_the_client(tracker: Any) -> None:
    """A worker's own resource tracker would delete every segment that a call had opened when the worker ends."""

    def except_memory(function: Any) -> Any:
        return lambda name, kind: None if kind == "shared_memory" else function(name, kind)

    tracker.register, tracker.unregister = except_memory(tracker.register), except_memory(tracker.unregister)


def _pose_as_a_child(process: Any) -> None:
    """Scripts tell workers apart by `current_process()`, and from the main process by `parent_process()`."""
    current = process.current_process()
    current.name, current._identity = f"BagflowProcess-{os.getpid()}", (os.getpid(),)
    process._parent_process = process._ParentProcess("MainProcess", os.getppid(), os.pipe()[0])


def main() -> None:
    vars(sys.modules["__main__"])["__getattr__"] = unpacking.find_in_main
    after_import("multiprocessing.resource_tracker", _leave_shared_memory_to_the_client)
    after_import("multiprocessing.process", _pose_as_a_child)
    Worker(sys.argv[1]).serve()
