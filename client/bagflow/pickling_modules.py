"""Finds the modules beside the script, which travel with its calls."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from bagflow_agent.execution.calls.shipped import Sources
from bagflow_agent.execution.calls.surroundings import is_installed
from bagflow_proto.limits import MIB

# Modules that are not imported yet are a guess at what a function may import, so the guess is bounded.
MAX_GUESSED_BYTES = 8 * MIB
MAX_GUESSED_MODULES = 2000

_ON_EVERY_AGENT = frozenset({"bagflow", "bagflow_agent", "bagflow_overlay", "bagflow_proto", "__main__", "__mp_main__"})


def collect_sources() -> Sources:
    home = _script_directory()
    sources: Sources = {}
    for name, path in _imported_modules(home):
        _add(sources, name, path)
    guessed_bytes = 0
    for count, (name, path) in enumerate(_importable_modules(home)):
        if count >= MAX_GUESSED_MODULES or guessed_bytes >= MAX_GUESSED_BYTES:
            break
        guessed_bytes += _add(sources, name, path)
    for name in list(sources):
        while name := name.rpartition(".")[0]:
            sources.setdefault(name, ("", b""))
    return sources


def _add(sources: Sources, name: str, path: str) -> int:
    if name not in sources and name.partition(".")[0] not in _ON_EVERY_AGENT:
        with contextlib.suppress(OSError):  # an agent that needs it will say that it is missing
            sources[name] = (path, Path(path).read_bytes())
            return len(sources[name][1])
    return 0


def _script_directory() -> Path:
    """Under `python -m`, an installed command or a notebook, the working directory stands in."""
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", "")
    if script and main.__spec__ is None and os.path.isfile(script):
        directory = Path(script).resolve().parent
        if directory != Path(sys.executable).parent.resolve():
            return directory
    return Path.cwd()


def _is_beside(home: Path, path: str) -> bool:
    return (path + os.sep).startswith(os.path.join(home, "")) and not is_installed(path)


def _imported_modules(home: Path) -> Iterator[tuple[str, str]]:
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(AttributeError):
            # Plain attribute access would make a lazy module load.
            path = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(path, str) and path.endswith(".py") and _is_beside(home, path):
                yield name, path


def _importable_modules(home: Path) -> Iterator[tuple[str, str]]:
    packages = []
    for entry in dict.fromkeys(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)):
        if _is_beside(home, entry):
            for name, path, is_package in _modules_in(entry):
                spec = PathFinder.find_spec(name)
                if spec and spec.origin == path and name not in _ON_EVERY_AGENT:  # nothing shadows it
                    yield name, path
                    if is_package:
                        packages.append((name, path))
    for package, init_path in packages:  # grows as it goes, so shallow modules come first
        for name, path, is_package in _modules_in(os.path.dirname(init_path)):
            yield f"{package}.{name}", path
            if is_package:
                packages.append((f"{package}.{name}", path))


def _modules_in(directory: str) -> Iterator[tuple[str, str, bool]]:
    with contextlib.suppress(OSError):
        for file_name in sorted(os.listdir(directory)):
            name = file_name.removesuffix(".py")
            if name.isidentifier() and name != "__init__":
                is_package = name == file_name
                path = os.path.join(directory, file_name, "__init__.py") if is_package else f"{directory}/{file_name}"
                if os.path.isfile(path):
                    yield name, path, is_package
