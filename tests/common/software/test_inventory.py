"""A package's key follows its content, and not where or by what it was installed."""

import os

import pytest

from bagflow_common.software.description import active_software
from bagflow_common.software.inventory import Inventory
from support.environments import VirtualEnvironment, write_files


@pytest.fixture
def keys(monkeypatch):
    def keys(environment):
        for name, value in environment.activated(os.environ).items():
            monkeypatch.setenv(name, value)
        manifest = Inventory(active_software()).manifest
        return {package.name: package.key for package in (manifest.metadata, *manifest.packages)}

    return keys


def filled(prefix, installer):
    environment = VirtualEnvironment(prefix)
    files = {"one.py": "A = 1", "../../../bin/one": f"#!{environment.python}\n# by {installer}"}
    files["one-1.dist-info/INSTALLER"] = installer
    environment.install("one", "1", files, entry_points="[console_scripts]\none = one:main\n")
    environment.install("two", "1", {"two/__init__.py": ""})
    return environment


def test_equal_environments_have_equal_keys(tmp_path, keys):
    assert keys(filled(tmp_path / "here", "pip")) == keys(filled(tmp_path / "elsewhere", "uv"))


def test_an_edit_or_a_new_file_changes_only_its_own_package(tmp_path, keys):
    environment = filled(tmp_path / "env", "pip")
    before = keys(environment)
    write_files(environment.site, {"one.py": "A = 2", "loose.py": "", "two/__pycache__/a.pyc": ""})
    recorded_ns = (environment.site / "one-1.dist-info/RECORD").stat().st_mtime_ns
    os.utime(environment.site / "one.py", ns=(recorded_ns + 10**9,) * 2)  # file times are coarse
    assert {name for name, key in keys(environment).items() if before.get(name) != key} == {
        "one",
        "loose.py",
        "metadata",
    }
