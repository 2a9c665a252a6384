"""The client for programs that are not asynchronous. Each method waits for its twin on a background loop."""

import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

from bagflow.api.bag import AsyncBag
from bagflow.api.client import AsyncClient
from bagflow.api.loop import BackgroundLoop
from bagflow.errors import Error
from bagflow.inspecting.records import Explanation, Result, TaskExplanation
from bagflow.planning.options import CommandLine, Options

P = ParamSpec("P")
T = TypeVar("T")


class _Blocking:
    """Runs the coroutines of an asynchronous twin on the background loop, and waits for them."""

    _twin: Any
    _loop: BackgroundLoop

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._loop.closed or self._loop.is_current:
            coroutine.close()
            raise Error("the client is closed" if self._loop.closed else "a callback cannot use a Client or a Bag")
        return self._loop.run(coroutine)

    def _iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """The loop closes a generator that is dropped before its end."""

        async def advance() -> T | None:
            return await anext(items, None)

        while (item := self._run(advance())) is not None:
            yield item


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[_Blocking, P], T]:
    @functools.wraps(method)
    def call(self: _Blocking, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self._run(method(self._twin, *arguments, **keywords))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[_Blocking, P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: _Blocking, /, *arguments: P.args, **keywords: P.kwargs) -> Iterator[T]:
        return self._iterate(method(self._twin, *arguments, **keywords))

    return call


class Bag(_Blocking):
    """A bag to look at or steer. It comes from `Client.submit` or `Client.bag`, and works while that is open."""

    _twin: AsyncBag

    def __init__(self, client: "Client", twin: AsyncBag) -> None:
        self.id: str = twin.id
        self.name: str | None = twin.name
        self.columns: list[str] = twin.columns
        self._client = client  # a client closes itself once nothing refers to it
        self._twin = twin
        self._loop = client._loop

    def __repr__(self) -> str:
        return repr(self._twin)

    status = _blocking(AsyncBag.status)
    wait = _blocking(AsyncBag.wait)
    running = _blocking(AsyncBag.running)
    output = _blocking(AsyncBag.output)
    stream_output = _iterating(AsyncBag.stream_output)
    output_by_task = _iterating(AsyncBag.output_by_task)
    trace = _iterating(AsyncBag.trace)
    fetch = _blocking(AsyncBag.fetch)
    fetch_by_task = _iterating(AsyncBag.fetch_by_task)
    report = _blocking(AsyncBag.report)
    cancel = _blocking(AsyncBag.cancel)
    retry = _blocking(AsyncBag.retry)
    forget = _blocking(AsyncBag.forget)

    def results(self) -> Iterator[Result]:
        """The tasks that have finished so far, in task order."""
        for page in self._iterate(self._twin._result_pages()):
            yield from page

    @overload
    def explain(self, task: None = None) -> Explanation: ...
    @overload
    def explain(self, task: int) -> TaskExplanation: ...
    def explain(self, task: int | None = None) -> Explanation | TaskExplanation:
        """Why the bag's tasks wait and why they failed, or where one task ran and how it came there."""
        return self._run(self._twin.explain()) if task is None else self._run(self._twin.explain(task))


class Client(_Blocking):
    """`AsyncClient` without `await`. Any thread may use it."""

    _twin: AsyncClient

    def __init__(
        self,
        connect: str | None = None,
        *,
        local: int | None = None,
        slots: int | str | None = None,
        overlay: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._twin = AsyncClient(connect, local=local, slots=slots, overlay=overlay, key_file=key_file)
        self.address = self._twin.address
        self._loop = BackgroundLoop()
        self._finalizer = weakref.finalize(self, _close, self._twin, self._loop, os.getpid())

    def __enter__(self) -> Self:
        try:
            self._run(self._twin.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Bags on a mesh go on. Those on temporary agents stop."""
        self._finalizer()

    run = _blocking(AsyncClient.run)
    dry_run = _iterating(AsyncClient.dry_run)
    forget = _blocking(AsyncClient.forget)
    overview = _blocking(AsyncClient.overview)
    status = _blocking(AsyncClient.status)
    peers = _blocking(AsyncClient.peers)
    overlay = _blocking(AsyncClient.overlay)

    def submit(self, command: CommandLine, values: Iterable[object] | None = None, **options: Unpack[Options]) -> Bag:
        return Bag(self, self._run(self._twin.submit(command, values, **options)))

    def bag(self, id_or_name: str, *, only_looks: bool = False) -> Bag:
        return Bag(self, self._run(self._twin.bag(id_or_name, only_looks=only_looks)))

    submit.__doc__ = AsyncClient.submit.__doc__
    bag.__doc__ = AsyncClient.bag.__doc__


def _close(client: AsyncClient, loop: BackgroundLoop, pid: int) -> None:
    if pid != os.getpid():
        return  # a forked copy has no loop, and the agents are its parent's
    if loop.is_current:  # the garbage collector may run on any thread
        loop.submit(client.close()).add_done_callback(lambda _: loop.close())
        return
    try:
        loop.run(client.close())
    finally:
        loop.close()
