"""The files that users write, that bagflow stores, and that it ships."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bagflow.deploy.hosts import read_hosts
from bagflow.deploy.launches import read_launches
from bagflow.deploy.pools import read_pools
from bagflow.errors import InputError, StorageError
from support.isolation import isolated, require

SCRIPTS = Path(__file__).parents[3] / "scripts"


def test_systemd_accepts_the_unit(tmp_path):
    require(shutil.which("systemd-analyze"), "systemd-analyze is not installed")
    unit = tmp_path / "bagflow.service"
    unit.write_text((SCRIPTS / unit.name).read_text().replace("/opt/bagflow/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


@isolated(network=True)
def test_cloud_init_accepts_its_file():
    require(shutil.which("cloud-init"), "cloud-init is not installed")
    subprocess.run(["cloud-init", "schema", "--config-file", SCRIPTS / "cloud-init.yaml"], check=True)


def test_hosts_as_people_save_them(tmp_path):
    (path := tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# lab\r\n lab1 \r\n\r\nme@far:2222 # slow\r\n")
    assert read_hosts(path) == ["lab1", "ssh://me@far:2222"]


@pytest.mark.parametrize("line", ["-v", "My hosts", "a;b"])
def test_what_is_no_host_is_refused(tmp_path, line):
    (path := tmp_path / "hosts").write_text(f"lab1\n{line}\n")
    with pytest.raises(InputError, match="line 2"):
        read_hosts(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[pool]\nprovider = "ray"', "start each pool"),
        ('[[pool]]\nprovider = "aws"', "'aws' is no provider"),
        ('[[pool]]\nprovider = "ray"', "needs a limit"),
        ('[[pool]]\nprovider = "ray"\nlimt = 1', "did you mean limit"),
        ('[[pool]]\nprovider = "ray"\nlimit = 1\nsbatch = "-p a"', "only for slurm"),
        ('[[pool]]\nprovider = "slurm"\nlimit = 1\nsbatch = "-N4"', "leave out -N4"),
        ('[[pool]]\nprovider = "slurm"\nlimit = 1\nsbatch = "--array=1-9"', "leave out --array"),
        ('[[pool]]\nprovider = "ray"\nlimit = 1\n' * 2, "its own name"),
    ],
)
def test_bad_pools_name_the_cause(tmp_path, text, cause):
    (path := tmp_path / "pools.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_pools(path)


def test_version_1_is_read_and_a_newer_one_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (path := tmp_path / "bagflow/launches/0a1b2c3d.json").parent.mkdir(parents=True)
    stored = {"version": 1, "provider": "ssh", "place": "lab1", "mesh": "m", "key_file": "/k", "addresses": ["a:1"]}
    stored |= {"pool": "", "ledger": "", "python": "", "id": "0a1b2c3d", "started_unix_s": 1.0}
    path.write_text(json.dumps(stored))
    assert [launch.place for launch in read_launches()] == ["lab1"]
    path.write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(StorageError, match="newer"):
        read_launches()
