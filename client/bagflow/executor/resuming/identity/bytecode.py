"""Finds the globals, modules and attributes that compiled code refers to."""

import dis
import functools
from collections import defaultdict
from types import CodeType

# The parts of a dotted name, such as ("helpers", "Model", "fit").
Dotted = tuple[str, ...]

# As the last part of a dotted name, it says that the module is only imported.
ONLY_IMPORTED = ""

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL")
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


class CodeNames:
    """The names in a code object and in those nested in it, each with the chains of attributes that follow it.

    An empty chain means that the code uses the value itself, and so may reach any of its attributes.
    """

    def __init__(self, code: CodeType, package: str) -> None:
        self.globals: dict[str, set[Dotted]] = defaultdict(set)
        self.locals: dict[str, set[Dotted]] = defaultdict(set)
        self.imported: set[Dotted] = set()
        self.assigned = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}
        self.words: set[str] = set()  # every global and attribute name
        self._package = package
        self._local_imports: list[tuple[str, Dotted]] = []
        self._scan(code)
        for name, target in self._local_imports:
            self.imported.update(target + chain for chain in self.locals.get(name, ()))

    def _scan(self, code: CodeType) -> None:
        self.words.update(code.co_names)
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in _GLOBAL_LOADS:
                self.globals[step.argval].add(_attributes_after(steps, index))
            elif step.opname.startswith(_LOCAL_LOADS) or step.opname == "STORE_FAST_LOAD_FAST":
                *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
                self.locals[last].add(_attributes_after(steps, index))
                for name in others:
                    self.locals[name].add(())
            elif step.opname == "IMPORT_NAME":
                self._scan_import(steps, index)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._scan(constant)

    def _scan_import(self, steps: list[dis.Instruction], index: int) -> None:
        level, members = steps[index - 2].argval, steps[index - 1].argval
        module = absolute_name(steps[index].argval, level if isinstance(level, int) else 0, self._package)
        self.imported.add((*module, ONLY_IMPORTED))
        after = steps[index + 1]
        if members:
            self.imported.update(module if member == "*" else (*module, member) for member in members)
        elif after.opname in ("STORE_FAST", "STORE_DEREF"):
            self._local_imports.append((after.argval, module[:1]))
        else:
            self.imported.update([module] if after.opname == "IMPORT_FROM" else [module, module[:1]])


@functools.lru_cache(1024)
def names_in(code: CodeType, package: str) -> CodeNames:
    return CodeNames(code, package)


def absolute_name(name: str, level: int, package: str) -> Dotted:
    """Of the module that an import statement in that package names."""
    base = package.rsplit(".", level - 1)[0] if level else ""
    return tuple(filter(None, f"{base}.{name}".split(".")))


def _attributes_after(steps: list[dis.Instruction], index: int) -> Dotted:
    end = index + 1
    while end < len(steps) and steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return tuple(step.argval for step in steps[index + 1 : end])
