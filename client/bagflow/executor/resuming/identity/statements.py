"""Splits one of the user's modules into top-level statements, each with a digest that ignores layout and comments."""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from bagflow.executor.resuming.identity.bytecode import ONLY_IMPORTED, CodeNames, Dotted, absolute_name

# These only wrap what they decorate. Any other decorator may register it somewhere.
_WRAPPING_DECORATORS = frozenset(
    {"asynccontextmanager", "cache", "contextmanager", "dataclass", "final", "jit", "lru_cache", "njit", "overload"}
    | {"runtime_checkable", "singledispatch", "total_ordering", "unique", "vectorize", "wraps"}
)
_MAIN_GUARD = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(slots=True, eq=False)
class Statement:
    """A top-level statement, or one name of a top-level import."""

    position: int
    digest: bytes
    binds: set[str]
    has_effects: bool = False  # importing the module may do more with it than bind those names
    is_subclass: bool = False
    names: CodeNames | None = None
    target: Dotted = ()  # what an import binds its name to


@dataclass(slots=True, eq=False)
class ModuleText:
    """The statements of a module's text."""

    name: str
    path: str
    statements: list[Statement] = field(default_factory=list)
    by_name: dict[str, list[Statement]] = field(default_factory=lambda: defaultdict(list))
    imports: set[Dotted] = field(default_factory=set)
    unused_imports: list[Dotted] = field(default_factory=list)  # so they are there for their side effects
    starred: list[Dotted] = field(default_factory=list)  # the modules of `from ... import *`

    @property
    def is_package(self) -> bool:
        return not self.path or self.path.endswith("/__init__.py")


def parse_module(name: str, path: str, text: bytes) -> ModuleText:
    module = ModuleText(name, path)
    package = name if module.is_package else name.rpartition(".")[0]
    try:
        tree = ast.parse(text, path)
        for node in tree.body:
            module.statements += _statements(node, module, package)
        module.unused_imports = list(_unused_imports(tree))
    except (SyntaxError, ValueError, RecursionError):
        module.statements = [Statement(0, hashlib.sha256(text).digest(), set(), has_effects=True)]
    for position, statement in enumerate(module.statements):
        statement.position = position
        for bound in statement.binds:
            module.by_name[bound].append(statement)
    return module


def _statements(node: ast.stmt, module: ModuleText, package: str) -> Iterator[Statement]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            imported = tuple(alias.name.split("."))
            module.imports.add((*imported, ONLY_IMPORTED))
            yield _import(alias.asname or imported[0], imported if alias.asname else imported[:1])
    elif isinstance(node, ast.ImportFrom) and node.module != "__future__":
        source = absolute_name(node.module or "", node.level, package)
        for alias in node.names:
            module.imports.add((*source, alias.name, ONLY_IMPORTED))  # the name may be a submodule
            if alias.name == "*":
                module.starred.append(source)
                yield Statement(0, _digest(("*", source)), set(), has_effects=True)
            else:
                yield _import(alias.asname or alias.name, (*source, alias.name))
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        yield Statement(0, _digest(node.value.value), {"__doc__"})
    elif not (isinstance(node, ast.If) and not node.orelse and ast.dump(node.test) == _MAIN_GUARD):
        names = CodeNames(compile(ast.Module([node], []), module.path, "exec", dont_inherit=True), package)
        is_subclass = isinstance(node, ast.ClassDef) and bool(node.bases)
        yield Statement(0, _digest(ast.dump(node)), names.assigned, _has_effects(node), is_subclass, names)


def _unused_imports(tree: ast.Module) -> Iterator[Dotted]:
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    for node in tree.body:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                dotted = absolute_name(f"{getattr(node, 'module', '')}.{alias.name}", 0, "")
                if (alias.asname or dotted[-1]) not in words:
                    yield dotted


def _import(name: str, target: Dotted) -> Statement:
    return Statement(0, _digest((name, target)), {name}, target=target)


def _has_effects(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        changes_object = any(isinstance(each, ast.Attribute | ast.Subscript) for t in targets for each in ast.walk(t))
        return changes_object or _calls_anything(node)
    if not isinstance(node, _DEFINITIONS):
        return True
    if not _WRAPPING_DECORATORS.issuperset(map(_decorator_name, node.decorator_list)):
        return True
    if isinstance(node, ast.ClassDef):
        return bool(node.keywords) or any(getattr(each, "name", "") == "__init_subclass__" for each in node.body)
    return node.name == "__getattr__" or _calls_anything(node.args)


def _calls_anything(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _decorator_name(node: ast.expr) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()
