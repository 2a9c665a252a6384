"""What an agent and a mirror's supervisor say to each other, as marshalled tuples.

Paths are absolute, as at home.
"""

from typing import Any, NamedTuple

# To a supervisor: (CONFIGURE, *MirrorConfig), (BEGIN, briefs), (END, task number), (STOP_WAITING,), and for each
# question (LISTING, question, *PlainListing), (CONTENT, question, entry, digest, bytes or a file's path),
# (ENTRY, question, entry), (SOFTWARE, question) or (REFUSAL, question, errno or 0, message).
CONFIGURE, BEGIN, END, STOP_WAITING, LISTING, CONTENT, ENTRY, SOFTWARE, REFUSAL = range(9)
# From it: (READY, whether it has a namespace) or (FAILED, why), then (ASK, task number, question),
# (TROUBLE, task number) and (ENDED, task number, whether the mirror is damaged, *TaskReport).
READY, FAILED, ASK, TROUBLE, ENDED = range(9, 14)

# (LISTING, directory, a name in it or None for all), (CONTENT, path, None), (ENTRY, inherited path, None)
# or (SOFTWARE, absent path, None)
Question = tuple[int, bytes, bytes | None]

REGULAR, DIRECTORY, LINK, SPECIAL, MISSING = range(1, 6)  # as in File.Kind


class Entry(NamedTuple):
    """One version of what is at a path."""

    kind: int
    mode: int = 0
    size_bytes: int = 0
    mtime_ns: int = 0
    target: bytes = b""  # of a link


NOTHING = Entry(MISSING)
Plain = tuple[Any, ...]  # a named tuple as marshal takes it


class MirrorConfig(NamedTuple):
    """What a supervisor must know of the bag and of the agent's machine."""

    directory: bytes
    is_shared: bool  # the agent sees that directory, and lacks only others
    user_home: bytes
    agent_home: bytes
    agent_paths: list[bytes]  # what the agent itself runs on
    software_paths: list[bytes]  # where its environment looks for programs and libraries
    is_live: bool  # tasks see the home as it was when they were submitted, and each other's changes
    notes_reads: bool
    absent_paths: list[bytes]  # placeholders for packages that the agent fetches when a task looks there


class TaskBrief(NamedTuple):
    """What is known of a task before it starts."""

    number: int
    words: bytes  # to search for names
    directories: list[bytes]  # outside the bag's, in which it names something
    shared_directories: list[bytes]  # the same, but the agent sees them
    files: list[tuple[bytes, Plain | None, bytes, bytes | None]]  # path; entry, digest and content where known
    # What its own ancestors changed, beyond what listings show
    inherited: dict[bytes, Plain | None]  # None where the entry must be asked for
    implied: list[bytes]  # the directories that hold any of that
    unshared: list[bytes]  # the paths at or below which a shared disk may lack some of it
    is_untraced: bool  # they changed the home in unknown ways


class PlainListing(NamedTuple):
    """A directory's entries at home, in the form that a supervisor reads."""

    entries: dict[bytes, Plain]
    is_whole: bool
    as_of: int
    is_shared: bool
    unapplied: list[int]  # the turns, from 1, of this mirror's calls whose changes the home lacks
    ended_count: int  # the turns that the agent had heard of; the home lacks later ones too


class Change(NamedTuple):
    """What a task did at one path."""

    path: bytes
    before: Plain
    before_digest: bytes
    after: Plain
    content: bytes | str | None = None  # the bytes, or the path of a file that the agent must take away
    is_appended: bool = False
    was_read: bool = False
    moved_from: bytes = b""
    source: Plain = tuple(NOTHING)


class Read(NamedTuple):
    """The version of a path that a task saw."""

    entry: Plain
    digest: bytes = b""
    names: list[bytes] | None = None  # of a directory that was listed
    is_for_imports: bool = False  # only Python listed it, to find modules


class TaskReport(NamedTuple):
    """What one task read and changed."""

    changes: list[Plain]
    reads: dict[bytes, Plain]
    shared_writes: dict[bytes, Plain]  # what is now at the paths that it wrote in directories shared with the home
    is_isolated: bool  # it wrote at no such path
    trouble: str  # why it did not see what it would have at home
