"""Tasks see the surroundings of the user's shell, with nothing of Python's added."""

import os
import subprocess

import pytest

from bagflow_common.environment.surroundings import CARRIED_VARIABLES, describe_surroundings
from bagflow_proto.v1.bag_pb2 import Surroundings
from support.isolation import require

BERLIN = Surroundings(time_zone="Europe/Berlin", time_zone_rule="CET-1CEST,M3.5.0,M10.5.0/3")
JULY_2020 = "@1593561600"  # midnight in UTC


def without_locale(mesh):
    mesh.env = {name: value for name, value in mesh.env.items() if name.encode() not in CARRIED_VARIABLES}


@pytest.mark.parametrize("where", [[], ["--local", 2]], ids=["no mesh", "local"])
def test_a_task_has_the_shells_environment_and_only_the_documented_more(mesh, where):
    without_locale(mesh)
    mesh.env |= {"PWD": str(mesh.cwd), "_": "/usr/bin/env", "LC_CTYPE": "POSIX"} if where else {}
    printed = mesh.run("run", *where, "/usr/bin/env", ":::", "-0").stdout
    seen = dict(setting.split("=", 1) for setting in printed.split("\0") if "=" in setting)
    ours = [name for name in seen if name.startswith(("BAGFLOW_", "PARALLEL_")) or name.endswith("_NUM_THREADS")]
    assert seen == mesh.env | {"PWD": str(mesh.cwd), "_": "/usr/bin/env"} | {name: seen[name] for name in ours}


def test_a_mesh_has_the_submitters_locale_zone_and_umask_and_not_its_secrets(mesh):
    without_locale(mesh)
    mesh.start(env={"LC_ALL": "C.UTF-8", "TZ": "AGENT-3", "TIME_STYLE": "iso"})
    (mesh.cwd / "latin").write_bytes(b"caf\xe9\n")
    line = f"grep -c 'caf.$' latin; date -d {JULY_2020} +%H; echo ${{LC_CTYPE-}}$TIME_STYLE$TOKEN; touch {{}}"
    home = {"TZ": "HOME-5", "TOKEN": "secret"}
    assert mesh.run("run", line, ":::", "a", env=home, umask=0o077).stdout == "1\n05\n\n"
    home["LANG"] = "C.UTF-8"
    assert mesh.run("run", "--env", "TZ=SET-7", line, ":::", "b", env=home, umask=0o002).stdout == "0\n07\n\n"
    assert [(mesh.cwd / name).stat().st_mode & 0o777 for name in "ab"] == [0o600, 0o664]


async def test_an_agent_that_lacks_the_locale_runs_nothing_in_another(rig, tmp_path, monkeypatch):
    require(os.path.exists("/usr/share/i18n/locales/de_DE"), "the locales package is not installed")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "xx_DE"], check=True)
    monkeypatch.delenv("LC_ALL", raising=False)
    monkeypatch.setenv("LC_COLLATE", "xx_DE")
    monkeypatch.setenv("LANG", "C")
    line = "printf '%s\\n' B a | sort # {}"
    assert (await rig.result(rig.spec(line, surroundings=describe_surroundings([])))).stdout.inline == b"B\na\n"

    monkeypatch.setenv("LOCPATH", str(tmp_path))
    home = describe_surroundings([])
    assert (await rig.result(rig.spec(line, surroundings=home))).stdout.inline == b"a\nB\n"

    monkeypatch.delenv("LOCPATH")
    news = await rig.run(rig.spec(line, surroundings=home))
    assert (news.results, news.unstarted) == ([], [1])
    assert "lacks the submitter's locale xx_DE" in news.unfit
    assert (await rig.result(rig.spec(line, surroundings=home, env=[b"LC_ALL=C"]))).stdout.inline == b"B\na\n"


@pytest.mark.parametrize("has_files", [True, False])
async def test_a_task_is_in_the_zone_of_the_submitters_machine(rig, monkeypatch, has_files):
    require(os.path.exists("/usr/share/zoneinfo/Europe/Berlin"), "tzdata is not installed")
    described = describe_surroundings([b"TZ=:/usr/share/zoneinfo/Europe/Berlin"])
    assert (described.time_zone, described.time_zone_rule) == (BERLIN.time_zone, BERLIN.time_zone_rule)
    if not has_files:
        monkeypatch.setenv("TZDIR", str(rig.here))
    result = await rig.result(rig.spec("date", "+%H %Z", "-d", "{}", surroundings=BERLIN), JULY_2020)
    assert result.stdout.inline == b"02 CEST\n"
