"""Gathers what the tasks of one bag inherit."""

import asyncio
import contextlib
import operator
from collections.abc import Mapping

from pyroaring import BitMap

from bagflow_agent.daemon.files.inherited.contents import Composer
from bagflow_agent.daemon.files.inherited.inputs import RenewedInputs
from bagflow_agent.daemon.files.inherited.rows import AncestorRows, RowCache
from bagflow_agent.daemon.files.inherited.view import InheritedView
from bagflow_agent.daemon.files.snapshots import Renewals
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.background import SingleFlight, cancel_all
from bagflow_common.files.inherited.ancestors import ancestors_of
from bagflow_common.files.inherited.overlay import Overlay
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory, Task


class _Ancestors:
    """A bag's ancestors as one submission or retry found them, and the changes that all of its tasks inherit."""

    def __init__(self, spec: BagSpec, renewals: Renewals) -> None:
        inheritance = renewals.inheritance or spec.inheritance
        self.all = ancestors = ancestors_of(inheritance).list
        self.renewed = RenewedInputs(unpack(inheritance.renewed), renewals.inputs) if renewals.inheritance else None
        # Of those that the home lacks anything of, the tasks that it has.
        self.lacked: dict[int, BitMap] = {}
        self.common = Overlay(ancestors)

    def starts_with(self, other: "_Ancestors") -> bool:
        return all(map(operator.eq, self.all, other.all))


class Ancestry:
    """Makes the views of one bag's tasks. Whole bags are read once, and a task's own chain as it starts."""

    def __init__(self, spec: BagSpec, home: HomeView, blobs: BlobStore, others: Mapping[str, "Ancestry"]) -> None:
        """`others` are those of the bags here. The steps of a chain have most of their ancestors in common."""
        other = next(iter(others.values()), None)
        self._others = others
        self._labels: dict[str, str] = other._labels if other else {}
        self._cache: RowCache = other._cache if other else RowCache()
        self._home = home
        self._spec = spec
        self._rows = AncestorRows(home.client, self._labels, self._cache)
        self._composer = Composer(home.client, self._rows, blobs)
        self._ancestors: _Ancestors | None = None
        self._round = 0
        self._flights = SingleFlight()

    async def view_of(self, task: Task) -> InheritedView:
        """Raises Withheld."""
        while self._ancestors is None or self._round < task.round:
            await self._flights.join(None, lambda: self._load(task))
        ancestors, number = self._ancestors, task.number
        own = [at for at, at_home in ancestors.lacked.items() if ancestors.all[at].each and number not in at_home]
        readings = [asyncio.ensure_future(self._rows.one(ancestors.all[at].bag, number)) for at in own]
        overlay = Overlay(ancestors.all, ancestors.common)
        try:
            for at, reading in zip(own, readings, strict=True):
                overlay.add(at, await reading)
        finally:
            await cancel_all(readings)
        home, renewed = self._home, ancestors.renewed
        # A retry has looked at the home anew, but not for the inputs of this task, which was not due then.
        is_outdated = (
            self._spec.command.directory.kind == Directory.KIND_PRIVATE and renewed and number not in renewed.tasks
        )
        if overlay.is_untraced or ancestors.common.is_untraced or is_outdated:
            home = home.fresh(for_one_task=overlay.is_untraced)
        return InheritedView(self._spec, task, home, overlay, self._composer, renewed)

    async def _load(self, task: Task) -> None:
        ancestors = _Ancestors(self._spec, await self._home.renewals(task))
        known = self._take_over(ancestors)
        for at, each in enumerate(ancestors.all[known:], known):
            self._labels[each.bag] = each.label
            if not each.is_all_at_home:
                ancestors.lacked[at] = unpack(each.at_home)
        places = {ancestors.all[at].bag: at for at in ancestors.lacked if not ancestors.all[at].each}
        async with contextlib.aclosing(self._rows.pages(list(places))) as pages:
            async for bag, rows in pages:
                for row in rows:
                    if row.result.task not in ancestors.lacked[places[bag]]:
                        ancestors.common.add(places[bag], row)
        self._ancestors, self._round = ancestors, task.round

    def _take_over(self, ancestors: _Ancestors) -> int:
        """Go on from the overlay of the latest step that has run here and succeeded. Returns how many it covers."""
        for at in reversed(range(len(ancestors.all))):
            ancestor = ancestors.all[at]
            other = None if ancestor.each else self._others.get(ancestor.bag)
            if other and (common := other._give_up(ancestors, at)):
                common.extend_to(ancestors.all)
                ancestors.common = common
                return at
        return 0

    def _give_up(self, later: _Ancestors, count: int) -> Overlay | None:
        own = self._ancestors
        if own is None or len(own.all) != count or not later.starts_with(own):
            return None
        self._ancestors = None
        return own.common
