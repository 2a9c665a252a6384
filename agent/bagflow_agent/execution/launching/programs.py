"""Finding and starting a program, and saying what to do when that fails."""

import errno
import os
import stat
from collections.abc import Sequence
from typing import Any

from bagflow_agent.execution.launching.messages import Redirection

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # a shell's exit codes
_SHOWN_BYTES = 200
_MAX_SEARCHES = 1000
# Searches in these folders are cached. Tasks may write programs into any other folder on the PATH.
_SYSTEM_FOLDERS = frozenset(
    b"%b/%b" % (root, name) for root in (b"", b"/usr", b"/usr/local") for name in (b"bin", b"sbin")
)
_BUILTINS = (b".", b"cd", b"eval", b"exec", b"export", b"for", b"if", b"set", b"source", b"ulimit", b"while")


class CannotStart(Exception):
    """A program could not be started. The message tells the user what to do."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # set if the fault lies with the program


class Programs:
    """Starts programs in one environment, from the current directory."""

    def __init__(self, environment: dict[bytes, bytes], descriptors: dict[int, int]) -> None:
        self._environment = environment
        self._actions = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()]
        self._folders = environment.get(b"PATH", os.defpath.encode()).split(b":")
        # For each name, the paths that must be tried anew, and the system's program that comes after them.
        self._searches: dict[bytes, tuple[list[bytes], bytes]] = {}
        self._known_to_shell = False

    def start(self, argv: list[bytes], variables: dict[bytes, bytes]) -> int:
        """Start a process that leads a new group, and return its pid."""
        path = b""
        try:
            path = self._find(argv[0])
            try:
                return self._spawn(path, argv, variables)
            except OSError as error:
                if error.errno != errno.ENOEXEC or b"\0" in _first_line(path):
                    raise
                # It has no #! line; execvp does the same.
                return self._spawn(b"/bin/sh", [b"/bin/sh", path, *argv[1:]], variables)
        except ValueError as error:
            raise CannotStart("a command cannot contain a NUL byte") from error
        except OSError as error:
            self._searches.pop(argv[0], None)
            raise (_explain(error, path, argv) if _is_program(path) else self._absence(argv[0])) from error

    def try_to_start(
        self, argv: list[bytes], variables: dict[bytes, bytes], redirections: Sequence[Redirection]
    ) -> int:
        """Like `start`, but returns 0 in any case that a shell would have to handle or explain."""
        try:
            if not all(_opens_at_once(path) for _, path, _ in redirections if path):
                return 0
            actions = [
                (os.POSIX_SPAWN_OPEN, descriptor, path, how, 0o666) if path else (os.POSIX_SPAWN_DUP2, how, descriptor)
                for descriptor, path, how in redirections
            ]
            return self._spawn(self._find(argv[0]), argv, variables, actions)
        except (CannotStart, OSError, ValueError):
            self._searches.pop(argv[0], None)
            return 0

    def check_first_word(self, shell: list[bytes], word: bytes) -> None:
        """Raise unless the shell has a program or function of that name."""
        if b"/" in word:
            if not _is_program(word):
                raise self._absence(word)
        elif not self._known_to_shell:
            try:
                self._find(word)
            except CannotStart:
                question = [*shell, b"-c", b'exec >/dev/null 2>&1; command -v -- "$0"', word]
                if os.waitpid(self.start(question, {}), 0)[1]:
                    raise
                self._known_to_shell = True

    def _spawn(
        self, path: bytes, argv: list[bytes], variables: dict[bytes, bytes], actions: Sequence[tuple[Any, ...]] = ()
    ) -> int:
        environment = {**self._environment, **variables, b"_": path}  # as a shell sets it
        return os.posix_spawn(path, argv, environment, file_actions=[*self._actions, *actions], setpgroup=0)

    def _find(self, name: bytes) -> bytes:
        if b"/" in name:
            return name
        if name not in self._searches:
            if len(self._searches) >= _MAX_SEARCHES:
                self._searches.clear()
            self._searches[name] = self._plan_search(name)
        changeable, fixed = self._searches[name]
        if path := next(filter(_is_program, changeable), fixed):
            return path
        del self._searches[name]
        raise self._absence(name)

    def _plan_search(self, name: bytes) -> tuple[list[bytes], bytes]:
        changeable: list[bytes] = []
        for folder in self._folders:
            path = os.path.join(folder or b".", name)
            if folder not in _SYSTEM_FOLDERS:
                changeable.append(path)
            elif _is_program(path):
                return changeable, path
        return changeable, b""

    def _absence(self, name: bytes) -> CannotStart:
        shown = _show(name)
        for folder in [b""] if b"/" in name else self._folders:
            if os.path.isfile(path := os.path.join(folder, name)):
                return CannotStart(f"{shown} is not executable; try: chmod +x {_show(path)}", NOT_EXECUTABLE)
        if b"/" in name:
            if os.path.isdir(name):
                return CannotStart(f"{shown} is a directory, not a program", NOT_EXECUTABLE)
            return CannotStart(f"{shown}: no such file", NOT_FOUND)
        advice = f"; to run the file in this directory, write ./{shown}" if os.path.isfile(name) else ""
        if not advice and self._needs_shell(name):
            advice = "; it needs a shell, and several words run without one"
        return CannotStart(f"{shown}: command not found{advice}", NOT_FOUND)

    def _needs_shell(self, name: bytes) -> bool:
        """Whether only a shell runs it: 'wc -l' {}, an assignment, a builtin, or a function from `export -f`."""
        return b" " in name or b"=" in name or name in _BUILTINS or b"BASH_FUNC_%b%%%%" % name in self._environment


def _opens_at_once(path: bytes) -> bool:
    """Opening a pipe or a terminal can wait for ever, and this process would wait with its child."""
    if path == b"/dev/null":
        return True
    try:
        descriptor = os.open(path, os.O_PATH)  # unlike `stat`, it does not count as a look at the file's version
    except FileNotFoundError:
        return True
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    finally:
        os.close(descriptor)


def _is_program(path: bytes) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _explain(error: OSError, path: bytes, argv: list[bytes]) -> CannotStart:
    shown = _show(argv[0])
    if error.errno == errno.E2BIG:
        return CannotStart(
            f"the command is too long for this system: {sum(map(len, argv)):,} bytes, "
            f"with an argument of {max(map(len, argv)):,}; pass long values in a file"
        )
    if error.errno == errno.ENOENT and (line := _first_line(path)).startswith(b"#!"):
        if line.endswith(b"\r\n"):
            return CannotStart(f"{shown} has Windows line endings; try: dos2unix {shown}", NOT_EXECUTABLE)
        return CannotStart(f"{shown}: its interpreter is missing: {_show(line[2:].strip())}", NOT_EXECUTABLE)
    exit_codes = {errno.ENOENT: NOT_FOUND, errno.EACCES: NOT_EXECUTABLE, errno.ENOEXEC: NOT_EXECUTABLE}
    return CannotStart(f"cannot start {shown}: {error.strerror}", exit_codes.get(error.errno or 0))


def _first_line(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(_SHOWN_BYTES)
    except OSError:
        return b""


def _show(name: bytes) -> str:
    return name[:_SHOWN_BYTES].decode(errors="backslashreplace") + "..." * (len(name) > _SHOWN_BYTES)
