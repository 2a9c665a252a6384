"""Small virtual environments and packages, made without an installer so that they cost next to nothing."""

import base64
import functools
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

import uv
from packaging.requirements import Requirement
from packaging.tags import sys_tags

from bagflow_common.software.editable import BAGFLOW_PACKAGES
from support.isolation import require

NATIVE_TAG = str(next(iter(sys_tags())))
EXTENSION_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
_ONLY_FOR_REPORTS = ("matplotlib", "numpy")
_EXTENSION = """
#include <Python.h>
int answer(void);
static PyObject *ask(PyObject *self, PyObject *unused) { return PyLong_FromLong(answer()); }
static PyMethodDef methods[] = {{"ask", ask, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core", NULL, -1, methods};
PyMODINIT_FUNC PyInit__core(void) { return PyModule_Create(&module); }
"""


def compile_c(source, *options):
    """The bytes of what gcc makes of the source."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-x", "c", "-", "-x", "none", "-o", f"{folder}/out", *options]
        try:
            subprocess.run(command, input=source, text=True, check=True)
        except FileNotFoundError:
            require(False, "gcc is not installed")
        return Path(folder, "out").read_bytes()


@functools.cache
def compiled_package(name, answer):
    """The files of a package whose extension module loads a library from NAME.libs, as after auditwheel."""
    library = compile_c(f"int answer(void) {{ return {answer}; }}", "-shared", "-fPIC", f"-Wl,-soname,lib{name}.so")
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        options = [f"-I{sysconfig.get_path('include')}", file.name, f"-Wl,-rpath,$ORIGIN/../{name}.libs"]
        extension = compile_c(_EXTENSION, "-shared", "-fPIC", *options)
    return {
        f"{name}/__init__.py": "from ._core import ask\n",
        f"{name}/_core{EXTENSION_SUFFIX}": extension,
        f"{name}.libs/lib{name}.so": library,
    }


def wheel_files(name, version, files, *, requires=(), tag="py3-none-any", entry_points=""):
    """The files with their metadata, by their paths from the site directory."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = files | {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        f"{info}/entry_points.txt": entry_points,
    }
    contents = {path: text.encode() if isinstance(text, str) else text for path, text in files.items()}
    rows = [
        f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for path, data in contents.items()
    ]
    return contents | {f"{info}/RECORD": "".join([*rows, f"{info}/RECORD,,\n"]).encode()}


def write_wheel(folder, name, version, files, tag):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        for path, content in wheel_files(name, version, files, tag=tag).items():
            wheel.writestr(path, content)


def write_files(top, files):
    for path, content in files.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_bytes(content := content.encode() if isinstance(content, str) else content)
        if content.startswith((b"#!", b"\x7fELF")):
            (top / path).chmod(0o755)


class VirtualEnvironment:
    def __init__(self, prefix):
        self.prefix = prefix
        self.python = prefix / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
        venv.create(prefix, symlinks=True)

    def install(self, name, version, files, **metadata):
        write_files(self.site, wheel_files(name, version, files, **metadata))

    def with_bagflow(self):
        """Links to bagflow and to what it needs, from the environment that runs the tests."""
        for name in map(bytes.decode, BAGFLOW_PACKAGES):
            (self.site / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
        self.install("bagflow", importlib.metadata.version("bagflow"), {})
        (self.prefix / "bin" / "uv").symlink_to(uv.find_uv_bin())
        dependencies = tomllib.loads(_PYPROJECT.read_text())["project"]["dependencies"]
        return self.with_packages(*dependencies, without=_ONLY_FOR_REPORTS)

    def with_packages(self, *requirements, without=()):
        """Links to these packages and to what they need, from the environment that runs the tests."""
        for path in _dependency_paths(requirements, without):
            if not (self.site / path.name).exists():
                (self.site / path.name).symlink_to(path)
        return self

    def activated(self, environment):
        return {"VIRTUAL_ENV": str(self.prefix), "PATH": f"{self.prefix}/bin:{environment['PATH']}"}

    def as_python(self):
        """A prefix for `Mesh.start` that puts this environment's Python in the place of the tests' own."""
        return ["sh", "-c", 'shift; exec "$0" "$@"', str(self.python)]


@functools.cache
def _dependency_paths(requirements, without):
    pending = list(map(Requirement, requirements))
    seen, paths = set(without), set()
    while pending:
        requirement = pending.pop()
        if requirement.name not in seen and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            seen.add(requirement.name)
            distribution = importlib.metadata.distribution(requirement.name)
            pending += map(Requirement, distribution.requires or ())
            tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
            paths.update(Path(distribution.locate_file(top)) for top in tops)
    return paths
