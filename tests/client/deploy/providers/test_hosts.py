"""Lists of SSH hosts."""

import pytest

from bagflow.deploy.providers.hosts import read_hosts
from bagflow.errors import InputError


def test_hosts_as_people_save_them(tmp_path):
    (path := tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# lab\r\n lab1 \r\n\r\nme@far:2222 # slow\r\n")
    assert read_hosts(path) == ["lab1", "ssh://me@far:2222"]


@pytest.mark.parametrize("line", ["-v", "My hosts", "a;b"])
def test_what_is_no_host_is_refused(tmp_path, line):
    (path := tmp_path / "hosts").write_text(f"lab1\n{line}\n")
    with pytest.raises(InputError, match="line 2"):
        read_hosts(path)
