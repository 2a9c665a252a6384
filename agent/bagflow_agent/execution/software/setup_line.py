"""Runs a bag's `--setup` line, and reads the environment that it leaves."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping

from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.software.processes import run_to_end
from bagflow_common.environment.surroundings import parse_settings
from bagflow_common.files.directories import Unfit
from bagflow_proto.v1.bag_pb2 import SetupLine

_NAME = re.compile(rb"[A-Za-z_]\w*")
# Each shell sets these for itself.
_OF_THE_SHELL = (b"_", b"OLDPWD", b"PWD", b"SHLVL")
_READ_ONLY = (b"BASHOPTS", b"BASHPID", b"EUID", b"PPID", b"SHELLOPTS", b"UID")
# The script comes through a socket, since it holds the environment and a command line is public.
_BOOT = b'IFS= read -r -d "" bagflow_script <&3; exec {bagflow_reply}>&3 3>&-; eval "$bagflow_script"'
# The profile may have moved the shell and replaced PATH. What it added there comes last.
_SCRIPT = b"""
cd -- %(directory)b || exit
bagflow_path=%(path)b
IFS=: read -r -a bagflow_folders <<<"$PATH"
for bagflow_folder in "${bagflow_folders[@]}"; do
    case ":$bagflow_path:" in *":$bagflow_folder:"*) ;; *) bagflow_path=$bagflow_path:$bagflow_folder ;; esac
done
export %(settings)b PATH="$bagflow_path"
bagflow_report() { %(env)b -0 >&$bagflow_reply; printf 'end\\0' >&$bagflow_reply; }
trap bagflow_report EXIT
eval %(line)b
bagflow_status=$?
bagflow_report
exit $bagflow_status
"""


async def run_setup(
    launcher: Launcher, setup: SetupLine, environment: Mapping[bytes, bytes], directory: bytes, umask: int | None
) -> dict[bytes, bytes]:
    """It runs in a login shell, whose profile defines functions such as `module`. Raises Unfit and ShepherdLost."""
    if not (bash := shutil.which(b"bash")):
        raise Unfit("--setup needs bash, which this agent lacks")
    kept = {name for name in environment if _NAME.fullmatch(name)}.difference(_OF_THE_SHELL, _READ_ONLY)
    script = _SCRIPT % {
        b"directory": _quote(directory),
        b"path": _quote(environment.get(b"PATH", os.defpath.encode())),
        b"settings": b" ".join(_quote(name + b"=" + environment[name]) for name in sorted(kept)),
        b"env": _quote(shutil.which(b"env") or b"/usr/bin/env"),
        b"line": _quote(setup.line),
    }
    argv = [bash, b"--login", b"-c", _BOOT, b"--setup"]
    ending = await run_to_end(launcher, argv, dict(environment), directory, script + b"\0", umask)
    if ending.failure:
        raise Unfit(f"its --setup line {ending.failure}")
    settings = ending.reply.split(b"\0")
    if b"end" not in settings:
        raise Unfit("its --setup line replaced its shell, so the environment that it left cannot be read")
    left = parse_settings(settings[: settings.index(b"end")])
    return {name: value for name, value in left.items() if name not in _OF_THE_SHELL and name[:8] != b"bagflow_"}


def place_files(setup: SetupLine, directory: bytes) -> None:
    """Stand in for the bag's directory. It blocks."""
    for file in setup.files:
        if not (os.path.isabs(file.path) or b".." in file.path.split(b"/")):
            os.makedirs(os.path.dirname(path := os.path.join(directory, file.path)), exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, file.mode & 0o777), "wb") as sink:
                sink.write(file.inline)


def _quote(text: bytes) -> bytes:
    return os.fsencode(shlex.quote(os.fsdecode(text)))
