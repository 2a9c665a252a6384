"""What earlier tasks left at one path, and how to put its content together."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bagflow_proto.v1.bag_pb2 import File

REGULAR, DIRECTORY, LINK, MISSING = File.KIND_REGULAR, File.KIND_DIRECTORY, File.KIND_LINK, File.KIND_MISSING


class Version(NamedTuple):
    """What a listing says of a path. It is much smaller than a message, and keeps none alive."""

    kind: File.Kind = MISSING
    mode: int = 0
    size_bytes: int = 0
    mtime_ns: int = 0
    target: bytes = b""  # of a link

    @classmethod
    def of(cls, file: File) -> "Version":
        has_content = file.HasField("blob") or file.HasField("inline")
        kind = file.kind or (REGULAR if has_content else DIRECTORY)
        size_bytes = file.size_bytes or file.blob.size_bytes or len(file.inline)
        return cls(kind, file.mode, size_bytes * (kind == REGULAR), file.mtime_ns, file.inline * (kind == LINK))

    def as_file(self, path: bytes) -> File:
        file = File(path=path, kind=self.kind, mode=self.mode, size_bytes=self.size_bytes, mtime_ns=self.mtime_ns)
        if self.kind == LINK:
            file.inline = self.target
        return file

    def is_same(self, other: "Version") -> bool:
        if self.kind == other.kind == REGULAR:
            return (self.size_bytes, self.mtime_ns) == (other.size_bytes, other.mtime_ns)
        return (self.kind, self.target) == (other.kind, other.target)


NOTHING = Version()


class Piece(NamedTuple):
    """Content that is stored with a task's row: a whole file, or what the task appended to one."""

    bag: str
    task: int
    size_bytes: int
    digest: bytes
    is_blob: bool
    inline: bytes | None  # None if it is a blob, or if the row must be read again for it
    run: bytes = b""  # of the task that appended it


class Place(NamedTuple):
    """A path at which the home has a file's content, or will once the client has applied a rename."""

    path: bytes
    version: Version
    appends: int = 0  # how many of the entry's appends that version includes


# By a path, a size and a time: the runs that renamed such a file to there, each with the file's first path.
Arrivals = dict[tuple[bytes, int, int], dict[bytes, bytes]]


class Composition(NamedTuple):
    """A file's content: that of a file of the home's, if any, followed by some pieces."""

    version: Version
    start: Place | None
    pieces: Sequence[Piece]


class HomeFile(NamedTuple):
    """What the home has at a place."""

    version: Version
    runs: Container[bytes] | None = None  # those that wrote it or appended to it, if the journals were asked


class JournalsNeeded(Exception):
    """Only the client's journals can tell which changes the home has."""


@dataclass(slots=True)
class Entry:
    """What the earlier tasks left at one path. A regular file starts with `piece`, or with the file at `places`."""

    version: Version
    writer: tuple[int, int]  # the ancestor's place in the list, and the task
    before: Version = NOTHING  # what that task found
    source: Version = NOTHING  # the version that it renamed, or whose mode or time it set
    digest: bytes = b""  # if it is known
    piece: Piece | None = None
    places: tuple[Place, ...] = ()  # the first is the oldest
    arrivals: Arrivals | None = None  # of all renames, if this file was renamed
    appends: list[Piece] | None = None
    is_pending: bool = True  # the home may lack it
    is_in_place: bool = False  # a task changed it at home, so what was cached or sent ahead may be older
    is_exact: bool = True  # otherwise only the home knows the version
    clash: str = ""  # why no one content is right

    @property
    def needs_home(self) -> bool:
        """Whether the version depends on what the home has now."""
        return not self.is_exact or bool(self.places and self.appends)

    def compose(self, home: Mapping[bytes, HomeFile]) -> Composition | None:
        """`home` has all of `places`. None if the content is no longer at any of them. Raises JournalsNeeded."""
        appends = self.appends or []
        if not self.places:
            return Composition(self.version, None, [self.piece, *appends] if self.piece else appends)
        for place in self.places:
            found = home[place.path]
            if self._has_given_way(place, found):
                continue
            if (lacked := self._lacked(place, found, appends[place.appends :])) is not None:
                start = Place(place.path, found.version) if found.version.kind == REGULAR else None
                return Composition(self._composed(found.version, lacked), start, lacked)
        return None

    def _has_given_way(self, place: Place, found: HomeFile) -> bool:
        """Whether a rename has put there another file of the same size and time, as a swap may."""
        key = place.path, found.version.size_bytes, found.version.mtime_ns
        origins = self.arrivals.get(key, {}) if self.arrivals and place is not self.places[-1] else {}
        if not (rivals := [run for run, origin in origins.items() if origin != self.places[0].path]):
            return False
        if found.runs is None:
            raise JournalsNeeded
        return any(run in found.runs for run in rivals)

    def _lacked(self, place: Place, found: HomeFile, appends: list[Piece]) -> list[Piece] | None:
        """The appends that the home's file lacks, or None if it is not this file."""
        is_renamed = len(self.places) > 1
        if found.version.is_same(place.version):
            return appends
        if found.version.kind != REGULAR or not appends:
            return None if is_renamed else appends
        whole_bytes = place.version.size_bytes + sum(piece.size_bytes for piece in appends)
        if (found.version.size_bytes, found.version.mtime_ns) == (whole_bytes, self.version.mtime_ns):
            return []
        if found.runs is None:
            raise JournalsNeeded
        lacked = [piece for piece in appends if piece.run not in found.runs]
        return None if is_renamed and place is not self.places[0] and len(lacked) == len(appends) else lacked

    def _composed(self, start: Version, pieces: Sequence[Piece]) -> Version:
        if not self.appends:
            return self.version if len(self.places) > 1 else start
        size_bytes = start.size_bytes + sum(piece.size_bytes for piece in pieces)
        # The client gives the file the same time as it appends, so a task that replaces the file finds no conflict.
        mtime_ns = self.version.mtime_ns if len(self.places) > 1 else max(start.mtime_ns, self.version.mtime_ns)
        return self.version._replace(kind=REGULAR, size_bytes=size_bytes, mtime_ns=mtime_ns)
