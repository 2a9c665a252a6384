"""What a mirror needs to know of a bag's home: the machine and directory from which it was submitted."""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from bagflow_proto.v1 import bag_pb2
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

    def free(self, bag: str) -> None:
        """The bag has no more work on this agent."""
