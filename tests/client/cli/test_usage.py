"""Help, and what is refused before anything runs."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from bagflow.cli.group import COMMANDS, bagflow
from bagflow_common.security.keys import write_new_key
from support.harness import free_port


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs a command that needs no agent in this process, which is far quicker than starting one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BAGFLOW_CONNECT", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return lambda *arguments: CliRunner().invoke(bagflow, arguments, catch_exceptions=False)


def test_help_lists_every_command(invoke):
    assert all(f"  {name} " in invoke("--help").stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [("run --help", {"asyncio", "google.protobuf", "grpc"}), ("run --dry-run echo ::: 1", {"asyncio", "grpc"})],
)
def test_a_command_loads_only_what_it_needs(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "bagflow", *arguments.split()]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "click" in loaded and not loaded & unwanted


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples(invoke, command):
    result = invoke(command, "--help")
    assert result.exit_code == 0
    assert f"bagflow {command}" in result.stdout.partition("\n")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run --keep echo ::: 1", "--keep"),
        ("run --load 80% echo ::: 1", "use -j"),
        ("run -kL1 echo ::: 1", "use -N"),
        ("submit --retries=3 echo ::: 1", "use --attempts"),
        ("run --slots 2 --connect localhost:1 echo ::: 1", "--max-running"),
        ("run --local 2 --connect localhost:1 echo ::: 1", "only one"),
        ("run --overlay random --connect localhost:1 echo ::: 1", "--overlay"),
        ("run --connect nowhere echo ::: 1", "HOST:PORT"),
        ("run --local 0 echo ::: 1", "--local"),
        ("run --slots 0 echo ::: 1", "--slots"),
        ("run -j many echo ::: 1", "50%"),
        ("submit echo ::: 1", "no mesh"),
        ("submit --slots 2 --connect localhost:1 echo ::: 1", "--max-running"),
        ("peers", "no mesh"),
        ("overlay --dot --json", "cannot be combined"),
        ("results --csv --trace x", "cannot be combined"),
        ("results absent", "no bag 'absent'"),
        ("run --dry-run --attempts 0 echo ::: 1", "--attempts"),
        ("run --dry-run --attempts 2 --at-most-once echo ::: 1", "--at-most-once"),
        ("run --dry-run --timeout soon echo ::: 1", "--timeout"),
        ("run --dry-run --timeout 0 echo ::: 1", "--timeout"),
        ("run --dry-run --memory lots echo ::: 1", "--memory"),
        ("run --dry-run --cores 99999999999 echo ::: 1", "--cores"),
        ("run --dry-run --require gpu echo ::: 1", "--require"),
        ("run --dry-run --require a=1 --require a=2 echo ::: 1", "both a=1 and a=2"),
        ("run --dry-run --env NO_SUCH_VARIABLE echo ::: 1", "not set"),
        ("run --dry-run --flow queue=1 echo ::: 1", "--policy vector"),
        ("run --dry-run --name= echo ::: 1", "--name"),
        ("run --dry-run --name \udcff echo ::: 1", "UTF-8"),
        ("run --dry-run --input absent.txt true ::: 1", "absent.txt"),
        ("run --dry-run --input {} true ::: . absent.txt", "absent.txt"),
        ("run --dry-run --input /etc/passwd true ::: 1", "relative"),
        ("run --dry-run --output ../{} true ::: 1", "relative"),
        ("run --dry-run --output {} true ::: a .", "whole directory"),
        ("run --dry-run --output out.txt true ::: 1 2", "tasks 1 and 2 both name the output out.txt"),
        ("run --dry-run --output {/} true ::: a/x b/y c/x", "tasks 1 and 3 both name the output x"),
        ("run --dry-run --output {} true ::: a/b ./a", "tasks 1 and 2 both name the output a/"),
        ("run --dry-run --output {} true ::: a a/b", "tasks 1 and 2 both name the output a"),
        ("run --dry-run --workdir /tmp --output o{} true ::: 1", "--workdir"),
        ("run --dry-run echo$(({}+1)) ::: 1 x", "task 2"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(invoke, arguments, cause):
    result = invoke(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_link_to_its_own_directory_is_refused(invoke, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/again").symlink_to(".")
    result = invoke("run", "--dry-run", "--input", "data", "true", ":::", "1")
    assert result.exit_code == 2
    assert "data/again" in result.stderr


def test_a_dry_run_prints_the_commands(invoke, tmp_path):
    result = invoke("run", "--dry-run", "touch", "-c", "{.}-{#}", ":::", "a b.txt", "c")
    assert (result.exit_code, result.stdout) == (0, "touch -c 'a b-1'\ntouch -c c-2\n")
    assert not list(tmp_path.iterdir())


def test_commands_and_options_complete(mesh):
    def complete(*words):
        env = {"_BAGFLOW_COMPLETE": "bash_complete", "COMP_WORDS": " ".join(words), "COMP_CWORD": str(len(words) - 1)}
        return mesh.run(env=env).stdout.replace("plain,", "").split()

    assert complete("bagflow", "re") == ["results", "retry", "report"]
    assert complete("bagflow", "run", "--max-r") == ["--max-replace-args", "--max-running"]
    assert complete("bagflow", "run", "gzip", ":::", "lo") == ["file,lo"]
    assert complete("bagflow", "agent", "--config", "ag") == ["file,ag"]


def test_an_unreachable_mesh_exits_3(mesh):
    assert "refused" in mesh.run("status", "--connect", f"127.0.0.1:{free_port()}", status=3).stderr


def test_a_wrong_or_missing_key_exits_3(shared, tmp_path):
    write_new_key(tmp_path / "other.key")
    (line,) = shared.run("run", "--key-file", "other.key", "echo", ":::", "1", status=3).stderr.splitlines()
    assert "different mesh key" in line
    assert "no mesh key" in shared.run("peers", env={"BAGFLOW_KEY_FILE": "absent.key"}, status=3).stderr
