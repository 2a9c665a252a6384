"""A package's key follows its content, and not where or by what it was installed."""

import os

import pytest

from bagflow_common.software.description import active_software
from bagflow_common.software.inventory import Inventory
from support.environments import VirtualEnvironment, write_files


@pytest.fixture
def scan(monkeypatch):
    def scan(environment):
        for name, value in environment.activated(os.environ).items():
            monkeypatch.setenv(name, value)
        return Inventory(active_software())

    return scan


@pytest.fixture
def keys(scan):
    def keys(environment):
        manifest = scan(environment).manifest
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


def test_a_console_script_that_calls_another_function_is_another_package(tmp_path, keys):
    environment, found = VirtualEnvironment(tmp_path / "env"), set()
    for target in ("mine:main", "mine.cli:main"):
        files = {"../../../bin/mine": f"#!{environment.python}\n# {target}"}
        environment.install("mine", "0", files, entry_points=f"[console_scripts]\nmine = {target}\n")
        found.add(keys(environment)["mine"])
    assert len(found) == 2


def test_another_platform_gets_its_own_build_of_a_program_but_not_of_an_edited_package(tmp_path, scan):
    environment = VirtualEnvironment(tmp_path / "env")
    environment.install("tool", "1", {"../../../bin/tool": b"\x7fELF"}, tag="py3-none-linux_sparc64")
    environment.install("patched", "1", {"patched.py": ""})
    write_files(environment.site, {"patched.py": "A = 1"})
    found = {each.name: (each.is_compiled, each.version) for each in scan(environment).manifest.packages}
    assert (found["tool"], found["patched"]) == ((True, "1"), (False, ""))


def test_the_hidden_files_of_a_linked_checkout_stay_at_home(tmp_path, scan):
    environment = VirtualEnvironment(tmp_path / "env")
    write_files(tmp_path / "mine", {"__init__.py": "", ".env": "hunter2", ".libs/libmine.so": "needed"})
    (environment.site / "mine").symlink_to(tmp_path / "mine")
    inventory = scan(environment)
    packed = b"".join(chunk for each in inventory.manifest.packages for chunk in inventory.archive(each.key).chunks())
    assert (b"hunter2" in packed, b"needed" in packed) == (False, True)
