"""Reads from a client's journals which appends a file at home has. Everything here blocks."""

import contextlib
import hashlib
import os
import sqlite3
import urllib.parse
from typing import Any

from bagflow_common.files.disk import HomeDisk, describe
from bagflow_common.files.inherited.ancestors import ancestors_of
from bagflow_proto.v1.bag_pb2 import File, Result
from bagflow_proto.v1.home_pb2 import Appends, DirectoryListing, HomeAnswer, HomeQuestion
from bagflow_proto.v1.inheritance_pb2 import Ancestor, Inheritance


class Unsettled(Exception):
    """A client is changing the files, or was killed while it did."""


def run_of(result: Result) -> bytes:
    """Tells this run of a task from any other, also once a later bag has reused it."""
    return hashlib.sha256(f"{result.agent} {result.started_unix_s!r} {result.seconds!r}".encode()).digest()[:12]


def hashed(name: bytes) -> str:
    """A journal's folder is named so after its bag's name or id, and its file after the directory."""
    return hashlib.sha256(name).hexdigest()[:32]


def journal_of(inheritance: Inheritance, ancestor: Ancestor) -> bytes:
    name = f"{hashed(ancestor.label.encode())}/{hashed(os.path.realpath(ancestor.directory))}.sqlite"
    return os.path.join(inheritance.journals, name.encode())


def query(journal: bytes, statement: str, *parameters: bytes | str, between_batches: bool = False) -> list[Any]:
    """The rows. Raises Unsettled."""
    if not os.path.exists(journal):
        return []
    address = f"file:{urllib.parse.quote_from_bytes(journal)}?mode=rw"
    try:
        with contextlib.closing(sqlite3.connect(address, uri=True, isolation_level=None)) as database:
            database.execute("BEGIN")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                return []
            if between_batches and database.execute("SELECT 1 FROM batch WHERE is_staged").fetchone():
                raise Unsettled
            return database.execute(statement, parameters).fetchall()
    except sqlite3.Error as error:
        raise Unsettled from error


def answer_appends(disk: HomeDisk, inheritance: Inheritance, question: HomeQuestion) -> HomeAnswer:
    """The file's version and the runs that have appended to it, as of one moment."""
    directory, name = os.path.split(question.file)
    try:
        runs = appended_runs(inheritance, question.file)
        answer = disk.answer(HomeQuestion(directory=directory, name=name, only_name=True, task=question.task)).answer
        if appended_runs(inheritance, question.file) != runs:
            raise Unsettled
    except Unsettled:
        return HomeAnswer(appends=Appends(is_unsettled=True))
    if answer.HasField("refusal") and not answer.refusal.errno:
        return answer
    entries = DirectoryListing.FromString(answer.listing.inline).entries
    version = entries[0] if entries else File(kind=File.KIND_MISSING)
    return HomeAnswer(appends=Appends(version=version, runs=runs))


def all_appends(inheritance: Inheritance) -> list[Appends]:
    """For each file that the ancestors' results have appended to. Raises Unsettled."""
    runs, found = _appended(inheritance), []
    for path in runs:
        version = File(path=path, kind=File.KIND_MISSING)
        with contextlib.suppress(OSError):
            describe(version, os.lstat(path))
        found.append(Appends(version=version, runs=runs[path]))
    if _appended(inheritance) != runs:
        raise Unsettled
    return found


def appended_runs(inheritance: Inheritance, path: bytes) -> set[bytes]:
    """Raises Unsettled."""
    return _appended(inheritance, path).get(path, set())


def _appended(inheritance: Inheritance, path: bytes = b"") -> dict[bytes, set[bytes]]:
    """For one path, the run that last wrote all of it counts too."""
    statement = "SELECT path, run FROM appended"
    if path:
        writers = "SELECT path, run FROM written JOIN applied USING (bag, task) WHERE is_whole AND path = ?1"
        statement += f" WHERE path = ?1 UNION {writers}"
    runs: dict[bytes, set[bytes]] = {}
    for journal in {journal_of(inheritance, ancestor) for ancestor in ancestors_of(inheritance).list}:
        for each, run in query(journal, statement, *[path] * bool(path), between_batches=True):
            runs.setdefault(each, set()).add(run)
    return runs
