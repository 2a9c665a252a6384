"""Finding and starting a program, and saying what to do when that fails."""

import errno
import os

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # a shell's exit codes
_SHOWN_BYTES = 200
_BUILTINS = (b".", b"cd", b"eval", b"exec", b"export", b"for", b"if", b"set", b"source", b"ulimit", b"while")


class CannotStart(Exception):
    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # set if the fault lies with the program


class Programs:
    """Starts programs in one environment, from the current directory."""

    def __init__(self, environment: dict[bytes, bytes], descriptors: dict[int, int]) -> None:
        self._environment = environment
        self._actions = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()]
        self._paths: dict[bytes, bytes] = {}
        self._known_to_shell = False

    def start(self, argv: list[bytes], variables: dict[bytes, bytes]) -> int:
        """Start a process that leads a new group, and return its pid."""
        path = self._paths.get(argv[0]) or self._find(argv[0])
        environment = self._environment | variables
        try:
            try:
                return os.posix_spawn(path, argv, environment, file_actions=self._actions, setpgroup=0)
            except OSError as error:
                if error.errno != errno.ENOEXEC or b"\0" in _first_line(path):
                    raise
                script = [b"/bin/sh", path, *argv[1:]]  # it has no #! line; execvp does the same
                return os.posix_spawn(script[0], script, environment, file_actions=self._actions, setpgroup=0)
        except ValueError as error:
            raise CannotStart("a command cannot contain a NUL byte") from error
        except OSError as error:
            self._paths.pop(argv[0], None)
            raise _explain(error, path, argv) from error

    def check_first_word(self, shell: list[bytes], word: bytes) -> None:
        """Raise unless the shell has a program, builtin, keyword or function of that name."""
        if self._known_to_shell or word in self._paths:
            return
        try:
            self._find(word)
        except CannotStart:
            if b"/" in word:
                raise
            question = [*shell, b"-c", b'exec >/dev/null 2>&1; command -v -- "$0"', word]
            if os.waitpid(self.start(question, {}), 0)[1]:
                raise
            self._known_to_shell = True

    def _find(self, name: bytes) -> bytes:
        if b"\0" in name:
            raise CannotStart("a command cannot contain a NUL byte")
        folders = [b""] if b"/" in name else self._environment.get(b"PATH", os.defpath.encode()).split(b":")
        files = [path for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
        for path in files:
            if os.access(path, os.X_OK):
                if b"/" not in name and os.path.isabs(path):
                    self._paths[name] = path
                return path
        shown = _show(name)
        if files:
            raise CannotStart(f"{shown} is not executable; try: chmod +x {_show(files[0])}", NOT_EXECUTABLE)
        if b"/" in name:
            if os.path.isdir(name):
                raise CannotStart(f"{shown} is a directory, not a program", NOT_EXECUTABLE)
            raise CannotStart(f"{shown}: no such file", NOT_FOUND)
        advice = f"; to run the file in this directory, write ./{shown}" if os.path.isfile(name) else ""
        if not advice and self._needs_shell(name):
            advice = "; it needs a shell, and several words run without one"
        raise CannotStart(f"{shown}: command not found{advice}", NOT_FOUND)

    def _needs_shell(self, name: bytes) -> bool:
        """What works under GNU parallel: 'wc -l' {}, an assignment, a builtin, or a function from `export -f`."""
        return b" " in name or b"=" in name or name in _BUILTINS or b"BASH_FUNC_%b%%%%" % name in self._environment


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
