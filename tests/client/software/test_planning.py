"""What a client sends ahead of a bag, and which `--setup` lines it refuses."""

import pytest

from bagflow.errors import InputError
from bagflow.software.choosing import choose
from bagflow.software.setup_line import MAX_LINE_BYTES, plan_setup
from bagflow.software.sources import source_files
from bagflow_proto.limits import GIB
from bagflow_proto.v1.bag_pb2 import File
from bagflow_proto.v1.software_pb2 import Manifest, Package
from support.environments import write_files


def package(name, size_bytes, *requires):
    roots = [File(path=b"site/" + name.encode())]
    return Package(key=name.encode(), name=name, size_bytes=size_bytes, requires=requires, roots=roots)


@pytest.mark.parametrize(("text", "large"), [(b"import json", set()), (b"import torch.nn", {"torch", "cuda"})])
def test_a_large_package_goes_ahead_only_if_the_bag_names_it_or_what_requires_it(text, large):
    packages = [package("torch", GIB, "cuda"), package("cuda", 4 * GIB), package("small", 10), package("had", 10)]
    chosen = choose(Manifest(packages=packages, places=[b"site"]), {b"torch", b"cuda", b"small"}, [text])
    assert {each.name for each in chosen} == {"small", *large}


def test_an_editable_package_is_its_code_and_data_without_what_git_ignores(tmp_path):
    kept = ["top.py", "pkg/__init__.py", "pkg/data/t.csv", "pkg/fast.so", "pkg/_version.py", "space/a.py"]
    left = ["notes.txt", "pkg/.env", "pkg/credentials.py", "venv/pyvenv.cfg", "venv/lib/a.py"]
    write_files(tmp_path, dict.fromkeys([*kept, *left], "") | {".gitignore": "*.so\n_version.py\ncredentials.py\n"})
    assert sorted(source_files(bytes(tmp_path))) == sorted(bytes(tmp_path / path) for path in kept)


@pytest.mark.parametrize("line", ["", ["module", "load"], "a\0b", "x" * (MAX_LINE_BYTES + 1)], ids=range(4))
def test_a_bad_setup_line_is_refused(line):
    with pytest.raises(InputError, match="--setup"):
        plan_setup(line)
