"""Scripts and binaries that name their environment's path work from a replica's."""

import os
import subprocess
import sys

import pytest

from bagflow_agent.execution.software.replication.relocation import Relocation
from bagflow_proto.v1.bag_pb2 import Software


def rewritten(tmp_path, prefix, path, content, is_conda=False):
    (tmp_path / "original").write_bytes(content)
    return Relocation(Software(), [], prefix).rewritten(path, bytes(tmp_path / "original"), [b"/opt/env"], is_conda)


@pytest.mark.parametrize("folder", ["plain", "with space", "long" * 40])
@pytest.mark.parametrize(
    "header", [b"#!/opt/env/bin/python3.11\n", b"#!/bin/sh\n'''exec' '/my env/bin/python' \"$0\" \"$@\"\n' '''\n"]
)
def test_a_console_script_starts_the_replicas_python(tmp_path, folder, header):
    (prefix := tmp_path / folder).joinpath("bin").mkdir(parents=True)
    (prefix / "bin/python").symlink_to(os.path.realpath(sys.executable))
    script = prefix / "bin/script"
    body = b"import sys; print(sys.executable)\n"
    script.write_bytes(rewritten(tmp_path, bytes(prefix), b"bin/script", header + body))
    script.chmod(0o755)
    assert subprocess.check_output([script], text=True) == f"{prefix}/bin/python\n"


def test_a_string_in_a_conda_binary_grows_only_into_its_padding(tmp_path):
    content = b"/opt/env/lib:/opt/env/x".ljust(40, b"\0") + b"/opt/env2\0\0\0\0\0\0\0\0/opt/env/tight\0next"
    expected = b"/a/replica/lib:/a/replica/x".ljust(40, b"\0") + content[40:]
    assert rewritten(tmp_path, b"/a/replica", b"lib/a.so", content, is_conda=True) == expected
