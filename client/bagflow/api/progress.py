"""Feeds an `on_progress` callback."""

import asyncio
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Self

from bagflow.errors import Error
from bagflow.inspecting.health import health_obstacles
from bagflow.inspecting.obstacles import is_stalled, missing_ancestors, obstacles_of
from bagflow.inspecting.records import Obstacle, Progress, status_of
from bagflow.submit.serving import hide_told_pauses
from bagflow.transport.remote import RemoteBag, finished_count, is_running, list_peers
from bagflow_common.background import cancel_all
from bagflow_proto.v1.client_pb2 import News

# Looking for obstacles asks every agent, so the looks become rare.
_LOOK_AT_S = (1, 2, 4, 8, 16)
_LOOK_EVERY_S = 30
# A task that is overdue sooner than this has cost too little to be mentioned unasked.
_OVERDUE_FROM_S = 4.0
_LASTING_OBSTACLES = ("grantor", "unfit", "paused", "home")


class ProgressReporter:
    """Calls `on_progress` with each piece of news and, so that a clock keeps running, once a second."""

    def __init__(self, bag: RemoteBag, on_progress: Callable[[Progress], object] | None) -> None:
        self._bag = bag
        self._on_progress = on_progress
        self._news: News | None = None
        self._heard_at = 0.0
        self._reused = 0
        self._obstacles: list[Obstacle] = []

    async def __aenter__(self) -> Self:
        self._tickers = [asyncio.create_task(self._tick())] if self._on_progress else []
        return self

    async def __aexit__(self, error_type: object, *exception: object) -> None:
        await cancel_all(self._tickers)
        if error_type is None:
            self._raise_failure()

    def update(self, news: News, reused: int = 0) -> None:
        self._raise_failure()
        self._news, self._heard_at, self._reused = news, time.monotonic(), reused
        self._report()

    def _raise_failure(self) -> None:
        """Raise what `on_progress` raised between two pieces of news."""
        for ticker in self._tickers:
            if ticker.done() and not ticker.cancelled():
                ticker.result()

    def _report(self) -> None:
        if not (self._on_progress and self._news):
            return
        status, obstacles = status_of(self._news.status, self._bag.spec), self._obstacles[:]
        obstacles += health_obstacles(self._news.status, _OVERDUE_FROM_S)
        if status.eta_s and not self._news.status.health.overdue:
            status = dataclasses.replace(status, eta_s=max(0.0, status.eta_s - (time.monotonic() - self._heard_at)))
        if trouble := self._news.storage_trouble:
            obstacles.append(Obstacle("storage", f"no results are recorded for now: {trouble}", "free some space"))
        self._on_progress(Progress(status, self._reused, obstacles))

    async def _tick(self) -> None:
        for second in itertools.count(1):
            await asyncio.sleep(1)
            if second in _LOOK_AT_S or second % _LOOK_EVERY_S == 0:
                with contextlib.suppress(Error):
                    self._obstacles = await self._look()
            self._report()

    async def _look(self) -> list[Obstacle]:
        status = await self._bag.status()
        if not is_running(status) or finished_count(status) == status.total:
            return []
        hide_told_pauses(self._bag.session, status)
        obstacles = obstacles_of(status, await list_peers(self._bag.session) if is_stalled(status) else [])
        lasting = [obstacle for obstacle in obstacles if obstacle.kind in _LASTING_OBSTACLES]
        return [*lasting, *missing_ancestors(status)]
