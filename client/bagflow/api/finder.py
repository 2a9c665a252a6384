"""Finds the session that serves a bag: that of the mesh, of the temporary agents, or of a name's local store."""

from collections.abc import Callable, Sequence
from pathlib import Path

from bagflow.connecting.named_store import NamedStore, store_path, stores_root
from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError, NotFoundError
from bagflow.planning.options import check_text, is_bag_id
from bagflow.transport.remote import RemoteBag, list_bags
from bagflow.transport.session import Session
from bagflow_proto.v1.client_pb2 import BagStatus


class BagFinder:
    """Looks for bags on the target, and with no mesh also in the named stores on this machine."""

    def __init__(self, target: MeshTarget, tell: Callable[[str], None]) -> None:
        self._target = target
        self.tell = tell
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

    async def find(self, id_or_name: str) -> list[RemoteBag]:
        """The bag with that id, or else all that have the name, oldest first. Raises NotFoundError."""
        if not id_or_name:
            raise InputError("the bag's id or name is empty")
        check_text("the name", id_or_name)
        if found := await self._on_target(id_or_name):
            return _handles(await self._target.open(), found, id_or_name)
        for path in self._store_paths():
            if path == store_path(id_or_name) or is_bag_id(id_or_name):
                store = await self._store(path)
                if any(id_or_name in (bag.bag, bag.spec.name) for bag in await store.bags()):
                    session = await store.open(to_run=False)
                    if found := await list_bags(session, id_or_name):
                        return _handles(session, found, id_or_name)
        where = (
            f"in the mesh at {self._target.address}"
            if self._target.address
            else "on this machine, which keeps only named bags; for a mesh, give --connect or set BAGFLOW_CONNECT"
        )
        raise NotFoundError(f"there is no bag {id_or_name!r} {where}")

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


def _handles(session: Session, found: Sequence[BagStatus], id_or_name: str) -> list[RemoteBag]:
    by_id = [bag for bag in found if bag.bag == id_or_name]
    return [RemoteBag(session, bag.spec) for bag in by_id or found]
