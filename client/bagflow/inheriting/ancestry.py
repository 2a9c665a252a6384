"""Finds a bag's ancestors, and which of their changes have reached this machine."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence

from pyroaring import BitMap

from bagflow.errors import InputError, NotFoundError
from bagflow.inheriting.forgotten import note_at_home, noted_at_home
from bagflow.results import journal
from bagflow.transport.remote import RemoteBag
from bagflow.transport.session import Session
from bagflow_common.background import cancel_all
from bagflow_common.files.directories import directory_fingerprint, directory_of, is_shared
from bagflow_common.files.disk import describe
from bagflow_common.files.inherited.ancestors import ancestors_of, pack_ancestors
from bagflow_common.files.inherited.entries import MISSING, NOTHING, Version
from bagflow_common.files.inherited.journals import Unsettled, journal_of, query, run_of
from bagflow_common.files.inherited.overlay import absolute
from bagflow_common.tasksets import pack, unpack
from bagflow_common.templates.patterns import fixed_directory
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Change, Directory, File, Result
from bagflow_proto.v1.client_pb2 import BagStatus, Row, Watch
from bagflow_proto.v1.inheritance_pb2 import Ancestor, Ancestors, Inheritance, Link
from bagflow_proto.v1.steps_pb2 import Parent

# Each step lists all that come before it, in about 15 bytes each.
MAX_ANCESTORS = 5000
_ASKED_AT_ONCE = 32
_ALWAYS_ASKED = 8  # the nearest; the loss of a further one fails the tasks, and not the submission
_MAX_LINKS = 256  # a task that looks below a further one fails, and says why


def version_here(path: bytes) -> Version:
    try:
        file = describe(File(), os.lstat(path))
        if file.kind == File.KIND_LINK:
            file.inline = os.readlink(path)
    except (OSError, ValueError):
        return NOTHING
    return Version.of(file)


def has_journals(spec: BagSpec) -> bool:
    """Whether this client has the records from which the bag's inheritance was found."""
    return bool(spec.inheritance.journals) and is_shared(
        spec.inheritance.journals, spec.inheritance.journals_fingerprint
    )


async def find_inheritance(session: Session, spec: BagSpec) -> Inheritance:
    """What a bag's agents must know of the steps before it, as they are now."""
    ancestry = await Ancestry.find(session, spec)
    async for _ in ancestry.successes(only_news=True):
        pass
    return ancestry.inheritance


async def note_files_at_home(session: Session, bags: Sequence[BagStatus], later: Sequence[BagSpec]) -> None:
    """Before `bags` are forgotten, note for the steps that stay which of them no task will need."""
    successes = {bag.bag: bag.succeeded for bag in bags}
    for bag in successes.keys() & {parent.bag for spec in later for parent in spec.after}:
        with contextlib.suppress(NotFoundError, InputError):
            found = ancestors_of(await find_inheritance(session, BagSpec(after=[Parent(bag=bag)]))).list
            at_home = (it for it in found if it.is_all_at_home or len(unpack(it.at_home)) == successes.get(it.bag))
            note_at_home(later, (ancestor.bag for ancestor in at_home))


class Ancestry:
    """The steps before one bag. `find` makes an instance, and `successes` completes its `inheritance`."""

    def __init__(self, session: Session, spec: BagSpec, inheritance: Inheritance, parents: Sequence[BagSpec]) -> None:
        self._is_new = not inheritance.ancestors
        self._ancestors = _ancestors(spec, {it.id: it for it in parents}) if self._is_new else ancestors_of(inheritance)
        self.ancestors = self._ancestors.list
        self.inheritance = inheritance
        self.parents = parents
        self.have_succeeded: list[bool] = []  # for each ancestor, whether all of its tasks have
        self._session = session
        self._forgotten_at_home = noted_at_home([spec, *parents])
        self._lacking = BitMap()  # the places of the ancestors with successes that the home may lack

    @classmethod
    async def find(cls, session: Session, spec: BagSpec) -> "Ancestry":
        """A bag that has been submitted keeps the ancestors that it has."""
        found = await asyncio.gather(*(_spec_of(session, it.bag) for it in spec.after if not it.is_elsewhere))
        inheritance, parents = Inheritance(), [each for each in found if each is not None]
        inheritance.CopyFrom(spec.inheritance)
        with contextlib.suppress(OSError):
            inheritance.journals = os.fsencode(journal.made_folder())
            inheritance.journals_fingerprint = directory_fingerprint(inheritance.journals)
        return cls(session, spec, inheritance, parents)

    async def successes(
        self, *, only_news: bool = False, only_at_home: bool = False
    ) -> AsyncIterator[tuple[int, list[tuple[Row, bool]]]]:
        """Pages of each ancestor's successes so far, with its place in the list. The flag says that one is at home.

        With `only_news`, the ancestors are left out that were wholly at home for an earlier step.
        With that or `only_at_home`, so may distant ones be, of which nothing more can have come home.
        """
        ancestors, unstarted = self.ancestors, BitMap()
        asking: dict[int, asyncio.Task[BagStatus | None]] = {}

        unfetched = await asyncio.to_thread(self._unfetched, only_news) if only_news or only_at_home else BitMap()
        succeeded = unpack(self._ancestors.succeeded)
        self._lacking |= unfetched

        def is_known(index: int) -> bool:
            if index in unfetched:
                return True
            ancestor = ancestors[index]
            return (only_news and ancestor.is_all_at_home) or unpack(ancestor.follows).intersect(unstarted)

        try:
            for index, ancestor in enumerate(ancestors):
                if is_known(index):
                    self.have_succeeded.append(ancestor.is_all_at_home or index in unfetched)
                    continue
                # More are asked ahead the more have started, since nothing after an unstarted one need be.
                for ahead in range(index, min(len(ancestors), index + 1 + min(len(asking), _ASKED_AT_ONCE))):
                    if ahead not in asking and not is_known(ahead):
                        asking[ahead] = asyncio.create_task(self._status(ancestors[ahead]))
                status, at_home, lacked = await asking[index], BitMap(), BitMap()
                if status and status.total and not status.succeeded:
                    unstarted.add(index)
                if status and status.succeeded:
                    applied = await asyncio.to_thread(_AppliedResults, self.inheritance, ancestor)
                    with contextlib.suppress(NotFoundError):
                        async for page in self._remote(ancestor).pages(with_output=False):
                            rows = [row for row in page if row.result.state == TASK_STATE_SUCCEEDED]
                            flags = await asyncio.to_thread(self._are_at_home, ancestor, applied, rows)
                            for row, is_at_home in zip(rows, flags, strict=True):
                                (at_home if is_at_home else lacked).add(row.result.task)
                            yield index, list(zip(rows, flags, strict=True))
                if lacked:
                    self._lacking.add(index)
                is_done = status is None or (status.HasField("seal") and len(at_home | lacked) == status.total)
                if status or not ancestor.directory:
                    ancestor.is_all_at_home = is_done and not lacked
                    ancestor.at_home = b"" if ancestor.is_all_at_home else pack(at_home)
                self.have_succeeded.append(is_done)
                if status and is_done:
                    succeeded.add(index)
            self._ancestors.succeeded = pack(succeeded)
            self.inheritance.ancestors = pack_ancestors(self._ancestors)
        finally:
            await cancel_all(asking.values())

    def _unfetched(self, may_be_partly_at_home: bool) -> BitMap:
        """The distant ancestors that had succeeded for an earlier step, and that no client here has applied."""
        places = unpack(self._ancestors.succeeded) & BitMap(range(len(self.ancestors) - _ALWAYS_ASKED))
        return BitMap(
            place
            for place in places
            if not (ancestor := self.ancestors[place]).is_all_at_home
            and (may_be_partly_at_home or not ancestor.at_home)
            and ancestor.bag not in self._forgotten_at_home
            and not os.path.exists(journal_of(self.inheritance, ancestor))
        )

    def _remote(self, ancestor: Ancestor) -> RemoteBag:
        return RemoteBag(self._session, BagSpec(id=ancestor.bag))

    async def _status(self, ancestor: Ancestor) -> BagStatus | None:
        try:
            return (await self._remote(ancestor).ask(watch=Watch())).news.status if ancestor.directory else None
        except NotFoundError as error:
            ancestor.is_all_at_home |= ancestor.bag in self._forgotten_at_home
            if self._is_new and not ancestor.is_all_at_home:
                raise NotFoundError(
                    f"this bag would need the files of {ancestor.label}, which have not all come here, but {error}; "
                    "submit the steps again from that one"
                ) from None
            return None

    def _are_at_home(self, ancestor: Ancestor, applied: "_AppliedResults", rows: Sequence[Row]) -> list[bool]:
        # A reused result's changes lie on top of those of its own ancestors, which may be waiting to be put back.
        is_on_top = unpack(ancestor.follows).intersect(self._lacking)
        return [applied.has(row.result, trusts_earlier_bags=not is_on_top) for row in rows]


class _AppliedResults:
    """What a journal says of one ancestor."""

    def __init__(self, inheritance: Inheritance, ancestor: Ancestor) -> None:
        path = journal_of(inheritance, ancestor)
        self._directory = ancestor.directory
        self._runs: set[bytes] = set()  # also of the earlier bags of its name
        self._tasks, self._set_aside = BitMap(), BitMap()
        with contextlib.suppress(Unsettled):
            for bag, task, run in query(path, "SELECT bag, task, run FROM applied WHERE succeeded"):
                self._runs.add(run)
                if bag == ancestor.bag:
                    self._tasks.add(task)
            # A private task's file that was set aside only gave way to an older one.
            statement = "SELECT task FROM problems WHERE bag = ? AND NOT is_conflict"
            self._set_aside.update([task for (task,) in query(path, statement, ancestor.bag)])

    def has(self, result: Result, *, trusts_earlier_bags: bool) -> bool:
        if result.task in self._tasks:
            return not (result.files and result.task in self._set_aside)
        if not result.reused:
            return not (result.changes or result.files)
        changes = [*result.changes, *(Change(after=file) for file in result.files)]
        is_known = trusts_earlier_bags and (not changes or run_of(result) in self._runs)
        return is_known and not any(map(self._is_undone, changes))

    def _is_undone(self, change: Change) -> bool:
        """Whether `wait` would put it back."""
        here, after = version_here(absolute(self._directory, change.after.path)), Version.of(change.after)
        is_as_before = change.HasField("before") and here.is_same(Version.of(change.before))
        return not here.is_same(after) and (here.kind == MISSING or is_as_before)


async def _spec_of(session: Session, bag: str) -> BagSpec | None:
    try:
        return (await RemoteBag(session, BagSpec(id=bag)).status()).spec
    except NotFoundError:
        return None


def _output_links(spec: BagSpec) -> list[Link]:
    """The folders of its outputs, and those at the top, that lead through links. The longest come first."""
    directory = spec.command.directory.path
    folders = {os.path.normpath(fixed_directory(output.partition(b"{")[0])) for output in spec.command.outputs}
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        folders.update(entry.name for entry in entries if entry.is_symlink() and entry.is_dir())
    links = (Link(path=each, real_path=os.path.realpath(absolute(directory, each))) for each in sorted(folders))
    return [link for link in links if link.real_path != absolute(directory, link.path)][::-1][:_MAX_LINKS]


def _ancestors(spec: BagSpec, parents: dict[str, BagSpec]) -> Ancestors:
    """A parent that this mesh lacks has no directory. It ran with no mesh, so its files are at home."""
    first, *others = (_through(it, parents.get(it.bag, BagSpec(id=it.bag, name=it.name))) for it in spec.after)
    found = first.list
    place_of = {each.bag: place for place, each in enumerate(found)} if others else {}
    for other in others:
        places: list[int] = []  # in the new list, of those in the parent's
        for each in other.list:
            if each.bag not in place_of:
                each.follows = pack(BitMap(places[index] for index in unpack(each.follows)))
                place_of[each.bag] = len(found)
                found.append(each)
            places.append(place := place_of[each.bag])
            found[place].each &= each.each
            found[place].is_all_at_home |= each.is_all_at_home
    if len(found) > MAX_ANCESTORS:
        raise InputError(
            f"a bag may come after {MAX_ANCESTORS:,} others, directly or not, and this one would come after "
            f"{len(found):,}; make fewer and larger steps, or `bagflow wait` for those and submit it without --after"
        )
    return first


def _through(link: Parent, parent: BagSpec) -> Ancestors:
    """The parent's ancestors and then itself, as those of its child."""
    ancestors, directory = ancestors_of(parent.inheritance), directory_of(parent)
    for ancestor in ancestors.list if not link.each and any(it.each for it in parent.after) else ():
        ancestor.each = False
    follows = pack(BitMap(range(len(ancestors.list))))
    itself = ancestors.list.add(bag=parent.id, label=parent.name or parent.id, each=link.each, follows=follows)
    itself.directory, itself.is_private = directory.path, directory.kind == Directory.KIND_PRIVATE
    itself.links.extend(_output_links(parent) if itself.is_private else ())
    return ancestors
