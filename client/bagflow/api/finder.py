"""Finds the session that serves a bag: that of the mesh, of the temporary agents, or of a name's local store."""

from collections.abc import Callable, Sequence
from pathlib import Path

from bagflow.api.naming import LAST, exactly, loosely, may_start_an_id
from bagflow.connecting.named_store import NamedStore, store_path, stores_root
from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError, NotFoundError
from bagflow.planning.options import check_text, is_bag_id, submitter
from bagflow.transport.remote import RemoteBag, list_bags
from bagflow.transport.session import Session
from bagflow_proto.v1.client_pb2 import BagStatus, ListBags, Request


class BagFinder:
    """Looks for bags on the target, and with no mesh also in the named stores on this machine."""

    def __init__(self, target: MeshTarget, tell: Callable[[str], None]) -> None:
        self._target = target
        self.tell = tell
        self.is_on_mesh = bool(target.address)
        self._stores: dict[Path, NamedStore] = {}

    async def session_to_run(self, name: str) -> Session:
        """The session in which a bag with that name can run. The name may be empty."""
        if self._target.address or not name:
            return await self._target.open()
        return await (await self._store(store_path(name))).open(to_run=True)

    async def bags(self) -> list[BagStatus]:
        """Every bag, oldest first."""
        bags = list(await self._on_target(""))
        for path in self._store_paths():
            bags += await (await self._store(path)).bags()
        return sorted(bags, key=lambda bag: bag.created_unix_s)

    async def find(self, text: str, *, is_exact: bool = False, only_looks: bool = False) -> list[RemoteBag]:
        """The bags that `resolve` gives, each with its whole spec."""
        meant = await self.resolve(text, is_exact=is_exact, only_looks=only_looks)
        session, newest = await self.session_of(meant[-1]), meant[-1]
        # Only a listing by id or name has whole specs.
        if not self.is_on_mesh or text not in (newest.bag, newest.spec.name):
            exact = text if text == newest.spec.name else newest.bag
            if not (meant := exactly(exact, await list_bags(session, exact))):
                raise self._not_found(text)
        return [RemoteBag(session, bag.spec) for bag in meant]

    async def resolve(
        self, text: str, *, among: Sequence[BagStatus] | None = None, is_exact: bool = False, only_looks: bool = False
    ) -> list[BagStatus]:
        """The bag with that id, or all that have the name, oldest first, or else the one that it loosely means.

        `among` saves asking, where the caller has every bag. Raises NotFoundError.
        """
        if not text:
            raise InputError("the bag's id or name is empty")
        check_text("the name", text)
        if meant := exactly(text, await self._named(text) if among is None else among):
            return meant
        if not is_exact and (text == LAST or may_start_an_id(text)):
            candidates = await self._candidates(text) if among is None else among
            meant = loosely(text, candidates, is_on_mesh=self.is_on_mesh, only_looks=only_looks)
        if not meant:
            raise self._not_found(text)
        return meant

    async def session_of(self, bag: BagStatus) -> Session:
        if self.is_on_mesh or not bag.spec.name or await self._on_target(bag.bag):
            return await self._target.open()
        return await (await self._store(store_path(bag.spec.name))).open(to_run=False)

    async def close(self) -> None:
        try:
            for store in self._stores.values():
                await store.close()
        finally:
            await self._target.close()

    async def _on_target(self, id_or_name: str) -> Sequence[BagStatus]:
        is_there = self._target.address or self._target.has_started
        return await list_bags(await self._target.open(), id_or_name) if is_there else []

    def _store_paths(self) -> list[Path]:
        return [] if self._target.address else sorted(stores_root().glob("*/"))

    async def _store(self, path: Path) -> NamedStore:
        """Turning to one name frees the others, or a program that goes through many would pile up agents."""
        for other in [store for where, store in self._stores.items() if where != path]:
            await other.release(only_if_idle=True)
        return self._stores.setdefault(path, NamedStore(path, self._target.shape, self.tell))

    async def _named(self, id_or_name: str) -> Sequence[BagStatus]:
        if found := await self._on_target(id_or_name):
            return found
        for path in self._store_paths():
            may_have_it = path == store_path(id_or_name) or is_bag_id(id_or_name)
            if may_have_it and (found := exactly(id_or_name, await (await self._store(path)).bags())):
                return found
        return []

    async def _candidates(self, text: str) -> Sequence[BagStatus]:
        if not self.is_on_mesh:
            return await self.bags()
        wanted = ListBags(last_of=submitter()) if text == LAST else ListBags(id_start=text)
        return (await (await self._target.open()).ask(Request(list_bags=wanted))).bags.bags

    def _not_found(self, text: str) -> NotFoundError:
        if not self.is_on_mesh:
            where = "on this machine, which keeps only named bags; for a mesh, give --connect or set BAGFLOW_CONNECT"
            return NotFoundError(f"there is no bag {text!r} {where}")
        why = f": it means the newest bag that {submitter()} has submitted" if text == LAST else ""
        return NotFoundError(f"there is no bag {text!r} in the mesh at {self._target.address}{why}")
