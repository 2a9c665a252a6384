"""Python lists a script's directory to find modules. A new file there matters only if the script would import it."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Sequence

from bagflow.reuse.file_view import FileView
from bagflow_common.files.imports import is_installed, module_name

_REMEMBERED = 1024
_IMPORT = re.compile(rb"\bfrom[ \t]+([\w.]*)[ \t]+import[ \t]*(\([^)]*|(?:\\\n|.)*)|\bimport[ \t]+((?:\\\n|.)*)")
_QUOTED_NAME = re.compile(rb"""["']([\w.]+)["']""")
_WORD = re.compile(rb"\w+")


class ImportCheck:
    """Finds new modules in a folder that a task imported from, and tells whether the task would import them."""

    def __init__(self, view: FileView) -> None:
        self._view = view
        self.new_modules = functools.lru_cache(_REMEMBERED)(self._find_new_modules)
        self._names_in = functools.lru_cache(_REMEMBERED)(self._find_names_in)

    def would_import(self, path: bytes, modules: Iterable[bytes], values: Sequence[bytes]) -> bool:
        """Whether a task that loaded those modules may have asked for a module named like `path`."""
        name = module_name(os.path.basename(path))
        if os.fsdecode(name) in sys.stdlib_module_names or name == b"__init__" or name in values:
            return True
        for module in modules:
            if name in map(module_name, module.split(b"/")[-2:]):
                return True
            if module.endswith(b".py") and not is_installed(module) and name in self._names_in(module):
                return True
        return False

    def _find_new_modules(self, directory: bytes, *listed: bytes) -> list[bytes]:
        seen = {name for part in listed for name in part.split(b"\0")}
        names = (name for name in sorted(self._view.names(directory) - seen) if module_name(name))
        return [os.path.normpath(os.path.join(directory, name)) for name in names if name != b"__pycache__"]

    def _find_names_in(self, module: bytes) -> frozenset[bytes]:
        """The names in a module's import statements and, if the module imports by name, in its strings."""
        text = self._view.text(module)
        parts = [part for match in _IMPORT.findall(text) for part in match]
        if b"import_module" in text or b"__import__" in text or b"find_spec" in text:
            parts += _QUOTED_NAME.findall(text)
        return frozenset(_WORD.findall(b" ".join(parts)))
