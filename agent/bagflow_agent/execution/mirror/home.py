"""What a mirror needs to know of a bag's home: the machine and directory from which it was submitted."""

from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from bagflow_proto.v1 import bag_pb2, inheritance_pb2
from bagflow_proto.v1.home_pb2 import AgentNotice


class Withheld(Exception):
    """The home answered, and cannot or will not give what was asked for. The message names the path."""

    def __init__(self, message: str, errno: int = 0) -> None:
        super().__init__(message)
        self.errno = errno  # set if a task at home would have got this error too


@dataclass(frozen=True)
class Listing:
    """Entries of one directory. Each has its name for a path, and only a link has content."""

    entries: Sequence[bag_pb2.File]
    is_whole: bool  # otherwise it speaks only for the name that was asked for
    as_of: int  # it is fresh enough for the tasks up to this number
    fingerprint: bytes  # of the directory, to tell whether this machine shares it
    applied: Container[int] = ()  # the calls whose changes the client had applied before it read this


@dataclass(frozen=True)
class Content:
    """A regular file, as the home gave it."""

    file: bag_pb2.File  # the version that this is, with its digest; it may be newer than the listed one
    data: bytes | Path  # a path in the content store, which the mirror copies at once


class Home(Protocol):
    """Answers a mirror's questions about the submitter's files.

    Paths are absolute, as at home, and lead through no link. A call waits for as long as no home answers.
    """

    async def list(self, task: bag_pb2.Task, directory: bytes, name: bytes | None) -> Listing:
        """All of a directory. Given a name, it may leave out the others, as for a huge directory."""

    async def read(self, task: bag_pb2.Task, path: bytes) -> Content:
        """A regular file's content."""

    async def repaired(self, task: bag_pb2.Task, files: Sequence[bag_pb2.File]) -> Sequence[bag_pb2.File]:
        """A task's declared inputs, with the new versions that a retry has sent."""

    async def ask(self, question: bytes) -> bytes:
        """What only the client knows, and no disk may hold."""

    async def software(self, task: bag_pb2.Task, address: bytes) -> Content:
        """The list of the submitter's packages, or an archive of one."""

    def preparing(self, what: str) -> AbstractContextManager[None]:
        """Meanwhile the bag's tasks wait for software: other bags may use their cores, and `explain` says why."""

    async def tell(self, notice: AgentNotice) -> None:
        """Tell the bag's client, if it is there."""


@dataclass(frozen=True)
class OwnChanges:
    """What one task inherits beyond what all tasks of its bag do."""

    entries: Mapping[bytes, bag_pb2.File | None]  # None where `TaskView.entry` must be asked
    directories: Collection[bytes]  # those that hold some of them
    pending: Collection[bytes]  # the paths that the home may lack a change at or below
    is_untraced: bool  # its ancestors changed the home in unknown ways, so no earlier listing holds


class TaskView(Protocol):
    """What a task sees that comes after others: its home, with what its ancestors changed. Calls raise Withheld."""

    def is_pending(self, directory: bytes = b"") -> bool:
        """Whether the home may lack one of those changes, in that directory or anywhere."""

    def covers(self, path: bytes) -> bool:
        """Whether the file that was sent ahead for a path may be outdated."""

    def parents_results(self) -> Sequence[inheritance_pb2.InheritedResults]:
        """Those whose changes it shows, so that a client can tell if one is replaced later."""

    def own_changes(self) -> OwnChanges: ...

    async def list(self, directory: bytes, name: bytes | None) -> Listing:
        """As all tasks of the bag see it, so without `own_changes`."""

    async def entry(self, path: bytes) -> bag_pb2.File: ...

    async def read(self, path: bytes) -> Content: ...

    async def inputs(self, submitted: Sequence[bag_pb2.File]) -> Sequence[bag_pb2.File]:
        """The files that its `--input` options match now."""


class MirroredSoftware(Protocol):
    """What a mirror needs to know of the software that this agent has prepared for a bag."""

    shared_sources: list[bytes]  # the directories of editable packages that this agent sees
    lacked_sources: list[bytes]  # and the others

    def changed_variables(self) -> dict[bytes, bytes]: ...

    def agent_paths(self) -> list[bytes]:
        """Where that software is."""

    def absent_paths(self) -> list[bytes]:
        """No task may look at or below these before `bring` has returned."""

    async def bring(self, path: bytes) -> None:
        """Raises Unfit."""


class Homes(Protocol):
    """The homes of all bags that have work on this agent."""

    def of(self, spec: bag_pb2.BagSpec) -> Home: ...

    async def inherited_by(self, spec: bag_pb2.BagSpec, task: bag_pb2.Task) -> TaskView:
        """For a bag that has ancestors. Raises Withheld."""

    async def has_later_steps(self, spec: bag_pb2.BagSpec) -> bool:
        """Whether some bag comes after this one, as far as can be told at once."""

    async def expects_later_steps(self, spec: bag_pb2.BagSpec) -> bool:
        """The same, or the bag is so new here that the next one may be on its way."""

    def free(self, bag: str) -> None:
        """The bag has no more work on this agent."""
