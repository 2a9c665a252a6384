"""The declared inputs of a task that has ancestors: those that were submitted, as its ancestors left them."""

import bisect
import errno
import os
from collections.abc import AsyncIterator, Sequence

from pyroaring import BitMap

from bagflow_agent.daemon.files.inherited.contents import Composer, HomeFiles
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.execution.mirror.home import Content, Withheld
from bagflow_common.files.inherited.declared import fits, inherited_matches, input_patterns, is_link, through_links
from bagflow_common.files.inherited.entries import DIRECTORY, LINK, MISSING, NOTHING, REGULAR, HomeFile, Version
from bagflow_common.files.inherited.overlay import Overlay, absolute
from bagflow_common.files.paths import MAX_LINKS, lineage, shown
from bagflow_common.templates.patterns import WILDCARD, has_wildcard, literal
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, File, Task


class RenewedInputs:
    """What the `--input` options of some tasks matched when they were retried."""

    def __init__(self, tasks: BitMap, files: dict[bytes, File]) -> None:
        self.tasks = tasks
        self._files = files
        self._paths = sorted(files)

    def of(self, spec: BagSpec, task: Task) -> list[File]:
        paths = [spec.inheritance.program] * (spec.inheritance.program in self._files)
        for pattern in input_patterns(spec, task):
            paths += [way + b"/" for way in lineage(literal(pattern)) if way + b"/" in self._files]
            start = b"" if pattern == b"." else WILDCARD.split(pattern)[0].rstrip(b"/")
            for place in range(bisect.bisect_left(self._paths, start), len(self._paths)):
                if not (path := self._paths[place]).startswith(start):
                    break
                paths += [path] * _is_match(path.split(b"/"), pattern.split(b"/"))
        return [self._files[path] for path in paths]


class _SubmittedFiles:
    """The `HomeFiles` of a private directory. A declared path is as it was submitted, so no home need be there."""

    def __init__(self, home: HomeFiles, view: HomeView, files: dict[bytes, File], declared: set[bytes]) -> None:
        self._home, self._view, self._files, self._declared = home, view, files, declared

    async def version(self, path: bytes, *, is_fresh: bool) -> Version:
        if is_fresh or not (path in self._files or path in self._declared):
            return await self._home.version(path, is_fresh=is_fresh)
        return Version.of(self._files[path]) if path in self._files else NOTHING

    async def appends(self, path: bytes, *, is_fresh: bool) -> HomeFile:
        return await self._home.appends(path, is_fresh=is_fresh)

    async def read(self, path: bytes, version: Version) -> Content:
        if (file := self._files.get(path)) is None or not Version.of(file).is_same(version):
            return await self._home.read(path, version)
        described = version.as_file(path)
        described.digest = file.blob.digest or file.digest
        return Content(described, await self._view.client.bring(file.blob) if file.HasField("blob") else file.inline)


class DeclaredInputs:
    """Finds one task's inputs. Raises Withheld and OSError."""

    def __init__(
        self, spec: BagSpec, task: Task, overlay: Overlay, view: HomeView, home: HomeFiles, composer: Composer
    ) -> None:
        self._task, self._overlay, self._view, self._home, self._composer = task, overlay, view, home, composer
        self._directory = spec.command.directory.path
        self._patterns = input_patterns(spec, task)
        self._program = spec.inheritance.program

    async def find(self, submitted: Sequence[File]) -> list[File]:
        directory = self._directory
        self._overlay = overlay = through_links(self._overlay, directory, submitted)
        submitted = [file for file in submitted if not is_link(file)]
        given = {} if self._view.is_fresh else {absolute(directory, file.path): file for file in submitted}
        files = {path: file for path, file in given.items() if not overlay.covers(path)}
        matches = {pattern: list(inherited_matches(overlay, directory, pattern)) for pattern in self._patterns}
        if not self._view.is_fresh:
            declared = {path for paths in matches.values() for path in paths}
            self._home = _SubmittedFiles(self._home, self._view, given, declared)
        for pattern, paths in matches.items():
            if self._view.is_fresh:
                paths += [path async for path in self._match(directory, pattern.split(b"/"))]
            for path in dict.fromkeys(paths):
                # Below a directory, the submitted files stand for those of the home.
                async for each, file in self._files_at(path, path, walks=self._view.is_fresh):
                    files[each] = file
        program = absolute(directory, self._program)
        if self._program and (self._view.is_fresh or overlay.get(program)):
            files |= {path: file async for path, file in self._files_at(program, program, walks=False)}
        found = [path.removeprefix(os.path.join(directory, b"")).split(b"/") for path in files]
        for pattern in self._patterns:
            if not any(_is_match(parts, pattern.split(b"/")) for parts in found):
                cause = "no earlier step made it, and it was not there when the bag was submitted"
                raise Withheld(f"cannot read the input {shown(literal(pattern))}: {cause}", errno.ENOENT)
        return [file for _, file in sorted(files.items())]

    async def _files_at(
        self, path: bytes, source: bytes, *, walks: bool, depth: int = 0
    ) -> AsyncIterator[tuple[bytes, File]]:
        """The task gets copies of what links lead to."""
        source, version = await self._resolve(source)
        file = version.as_file(os.path.relpath(path, self._directory))
        if version.kind == REGULAR:
            entry = self._overlay.get(source)
            content = await (
                self._composer.read(self._home, source, entry) if entry else self._home.read(source, version)
            )
            file.size_bytes, file.digest = content.file.size_bytes, content.file.digest
            if isinstance(content.data, bytes):
                file.inline = content.data
            else:
                file.blob.CopyFrom(Blob(digest=file.digest, size_bytes=file.size_bytes))
            yield path, file
        elif version.kind == DIRECTORY:
            if depth > MAX_LINKS and source != path:
                raise Withheld(f"the input {shown(path)} is a symbolic link to a directory that holds it")
            yield path, file
            for name in await self._names(source) if walks or source != path else ():
                async for each in self._files_at(path + b"/" + name, source + b"/" + name, walks=True, depth=depth + 1):
                    yield each

    async def _resolve(self, path: bytes) -> tuple[bytes, Version]:
        """Where a path leads through links, and what is there."""
        is_inside = path.startswith(self._directory + b"/")
        here = self._directory if is_inside else b""
        ahead, version, links = path[len(here) :].split(b"/")[::-1], Version(DIRECTORY, 0o755), 0
        while ahead and version.kind == DIRECTORY and links <= MAX_LINKS:
            if (name := ahead.pop()) in (b"", b".", b".."):
                here = here.rpartition(b"/")[0] if name == b".." else here
            elif (version := await self._version(here + b"/" + name)).kind == LINK:
                here, links = b"" if version.target.startswith(b"/") else here, links + 1
                ahead += version.target.split(b"/")[::-1]
                version = Version(DIRECTORY, 0o755)
            else:
                here += b"/" + name
        return here, NOTHING if any(ahead) else version

    async def _version(self, path: bytes) -> Version:
        if entry := self._overlay.get(path):
            return await self._composer.version(self._home, path, entry)
        if self._overlay.is_implied(path):
            return Version(DIRECTORY, 0o755)
        return await self._home.version(path, is_fresh=False)

    async def _names(self, directory: bytes) -> list[bytes]:
        names = self._overlay.names_in(directory)
        if (await self._home.version(directory, is_fresh=False)).kind == DIRECTORY:
            names += [file.path for file in (await self._view.find(self._task, directory, None)).entries]
        return sorted(set(names))

    async def _match(self, here: bytes, parts: Sequence[bytes]) -> AsyncIterator[bytes]:
        """What a pattern matches at home now."""
        source, version = await self._resolve(here)
        if not parts and version.kind != MISSING:
            yield here
        if not parts or version.kind != DIRECTORY:
            return
        steps = [(here, parts[1:])] * (parts[0] in (b"**", b"."))
        if parts[0] == b"**":
            steps += [(here + b"/" + name, parts) for name in await self._names(source) if not name.startswith(b".")]
        elif parts[0] != b".":
            names = await self._names(source) if has_wildcard(parts[0]) else [literal(parts[0])]
            steps += [(here + b"/" + name, parts[1:]) for name in names if fits(name, parts[0])]
        for path, rest in steps:
            async for each in self._match(path, rest):
                yield each


def _is_match(names: Sequence[bytes], parts: Sequence[bytes]) -> bool:
    """Whether a path is at or below a match."""
    if not parts or parts[0] == b".":
        return True
    if parts[0] == b"**":
        return any(_is_match(names[skipped:], parts[1:]) for skipped in range(len(names) + 1))
    return bool(names) and fits(names[0], parts[0]) and _is_match(names[1:], parts[1:])
