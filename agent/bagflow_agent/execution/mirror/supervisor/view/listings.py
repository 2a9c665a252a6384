"""What the home has said so far. What it has not is asked for, and the call that needs it is tried again later."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bagflow_agent.execution.mirror.messages import (
    CONTENT,
    DIRECTORY,
    ENTRY,
    LISTING,
    MISSING,
    NOTHING,
    SOFTWARE,
    Entry,
    Plain,
    PlainListing,
    Question,
    TaskBrief,
)
from bagflow_common.files.paths import shown


class Pending(Exception):
    """The answer is on its way."""


class CallAnswered(Exception):
    """The supervisor answers the call in the kernel's place, with the error that it would get at home, or 0."""

    def __init__(self, error_number: int) -> None:
        self.error_number = error_number


class WrongView(Exception):
    """The task cannot be shown what it would see at home. The message names the path."""


class FetchedFile(NamedTuple):
    """A file's content, waiting to be put into its stub."""

    entry: Entry
    digest: bytes
    data: bytes | str


class Listings:
    """Caches the home's answers, and raises Pending while one is awaited."""

    def __init__(self, ask: Callable[[Question], None], absent_paths: Iterable[bytes]) -> None:
        self._ask = ask
        self._absent_paths = set(absent_paths)
        self._listings: dict[bytes, PlainListing] = {}
        self._plain_directory = Entry(DIRECTORY, 0o755, 0, time.time_ns())
        self.task = 0
        # Of the current task
        self._asked: set[Question] = set()
        self._refusals: dict[Question, tuple[int, str]] = {}
        self._given: dict[bytes, Entry] = {}
        self._contents: dict[bytes, FetchedFile] = {}
        self._inherited: dict[bytes, Entry | None] = {}  # these prevail over the listings; None is yet to be asked for
        self._implied: set[bytes] = set()  # directories that are there even if no listing has them
        self._inherited_names: dict[bytes, list[bytes]] = {}  # of both, by directory

    def begin(self, brief: TaskBrief) -> list[bytes]:
        """Returns the paths at which this task or the last inherits anything, parents first."""
        self.task = brief.number
        for each in (self._asked, self._refusals, self._given, self._contents):
            each.clear()
        for path, entry, digest, data in brief.files:
            if entry is not None:
                self._given[path] = Entry(*entry)
                if data is not None:
                    self._contents[path] = FetchedFile(self._given[path], digest, data)
                continue
            # The home shows some files only to a task that names them.
            directory, _, name = path.rpartition(b"/")
            if (listing := self._listings.get(directory)) and name not in listing.entries:
                self.forget(directory)
        if brief.is_untraced:
            self._listings.clear()
        return self._inherit(brief) if brief.inherited or self._inherited else []

    def _inherit(self, brief: TaskBrief) -> list[bytes]:
        earlier = [*self._inherited, *self._implied]
        self._inherited = {path: Entry(*entry) if entry else None for path, entry in brief.inherited.items()}
        self._implied = {path for path in brief.implied if path and path not in self._inherited}
        self._inherited_names = {}
        for path in (*self._inherited, *self._implied):
            directory, _, name = path.rpartition(b"/")
            self._inherited_names.setdefault(directory, []).append(name)
        return sorted({*earlier, *self._inherited, *self._implied})

    def inherits_directory(self, path: bytes) -> bool:
        return path in self._implied or (self._inherited.get(path) or NOTHING).kind == DIRECTORY

    def forget(self, directory: bytes) -> None:
        self._listings.pop(directory, None)

    def entry(self, directory: bytes, name: bytes) -> Entry:
        path = directory + b"/" + name
        if given := self._given.get(path) or self._inherited.get(path):
            return given
        if path in self._inherited:
            raise self._unanswered((ENTRY, path, None))
        entry = Entry(*self._listing(directory, name).entries.get(name, NOTHING))
        if entry.kind == DIRECTORY or path not in self._implied:
            return entry
        if entry.kind != MISSING:
            raise WrongView(
                f"an earlier step wrote into {shown(path)}, which is no directory on the submitter's machine"
            )
        return self._plain_directory

    def as_of(self, directory: bytes, name: bytes) -> int:
        """The last task for which the entry that was just given holds."""
        listing = self._listings.get(directory)
        return self.task if listing is None or directory + b"/" + name in self._given else listing.as_of

    def names(self, directory: bytes) -> list[bytes]:
        names = [name for name, entry in self._listing(directory, None).entries.items() if entry != NOTHING]
        if not (inherited := self._inherited_names.get(directory)):
            return names
        is_there = dict.fromkeys(names, True) | {
            name: self.entry(directory, name).kind != MISSING for name in inherited
        }
        return [name for name in is_there if is_there[name]]

    def version(self, directory: bytes) -> object:
        """An object whose identity changes when the directory is listed anew."""
        return self._listing(directory, None)

    def is_shared(self, directory: bytes) -> bool:
        """Whether the agent sees the very same directory."""
        return (self._listings.get(directory) or self._listing(directory, b".")).is_shared

    def has_applied(self, turn: int, directory: bytes, name: bytes) -> bool:
        listing = self._listing(directory, name)
        return turn <= listing.ended_count and turn not in listing.unapplied

    def take_content(self, path: bytes) -> FetchedFile:
        if path not in self._contents:
            raise self._unanswered((CONTENT, path, None))
        return self._contents.pop(path)

    def require_software(self, path: bytes) -> None:
        """Call it before looking at a path of the agent's."""
        if path in self._absent_paths:
            raise self._unanswered((SOFTWARE, path, None))

    def hear_software(self, question: Question) -> None:
        self._asked.discard(question)
        self._absent_paths.discard(question[1])

    def hear_listing(self, question: Question, listing: PlainListing) -> None:
        self._asked.discard(question)
        _, directory, name = question
        if not listing.is_whole and name is not None:
            listing.entries.setdefault(name, NOTHING)
            known = self._listings.get(directory)
            if known and known[2:] == listing[2:]:
                known.entries.update(listing.entries)
                return
        self._listings[directory] = listing

    def hear_entry(self, question: Question, entry: Plain) -> None:
        if question in self._asked:
            self._asked.discard(question)
            self._inherited[question[1]] = Entry(*entry)

    def hear_content(self, question: Question, entry: Plain, digest: bytes, data: bytes | str) -> None:
        if question not in self._asked:  # an earlier task asked, which may have inherited another version
            return
        self._asked.discard(question)
        self._contents[question[1]] = FetchedFile(Entry(*entry), digest, data)
        directory, _, name = question[1].rpartition(b"/")
        if question[1] in self._inherited:
            self._inherited[question[1]] = Entry(*entry)
        elif listing := self._listings.get(directory):
            listing.entries[name] = entry  # it may have changed since it was listed

    def hear_refusal(self, question: Question, error_number: int, message: str) -> None:
        self._asked.discard(question)
        self._refusals[question] = error_number, message

    def _listing(self, directory: bytes, name: bytes | None) -> PlainListing:
        listing = self._listings.get(directory)
        if listing and listing.as_of >= self.task and (listing.is_whole or name in listing.entries):
            return listing
        raise self._unanswered((LISTING, directory, name))

    def _unanswered(self, question: Question) -> Exception:
        if question in self._refusals:
            error_number, message = self._refusals[question]
            return CallAnswered(error_number) if error_number else WrongView(message)
        if question not in self._asked:
            self._asked.add(question)
            self._ask(question)
        return Pending()
