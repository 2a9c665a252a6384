"""What of this agent's own machine a mirror must leave in sight."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import bagflow_agent
import bagflow_common
from bagflow_agent.execution.mirror.home import MirroredSoftware
from bagflow_agent.execution.mirror.messages import MirrorConfig
from bagflow_common.files.directories import directory_of
from bagflow_proto.v1.bag_pb2 import BagSpec

_SEARCH_VARIABLES = (b"PATH", b"LD_LIBRARY_PATH", b"PYTHONPATH", b"PERL5LIB", b"R_LIBS", b"R_LIBS_USER", b"CLASSPATH")
_GIT = b"GIT_CONFIG_PARAMETERS"


def configure(spec: BagSpec, is_shared: bool, state_paths: Iterable[Path], software: MirroredSoftware) -> MirrorConfig:
    """May block."""
    directory = directory_of(spec)
    agent_home = os.fsencode(os.path.realpath(os.path.expanduser("~")))
    packages = [*bagflow_agent.__path__, *bagflow_common.__path__]
    own = [*map(str, state_paths), sys.prefix, sys.base_prefix, *packages, os.environ.get("TMPDIR", "")]
    environments = (os.environb, software.changed_variables())
    folders = [
        folder for each in environments for name in _SEARCH_VARIABLES for folder in each.get(name, b"").split(b":")
    ]
    # A program finds its libraries from where it lies, so the whole installation is the agent's.
    prefixes = [os.path.dirname(folder) for folder in folders if folder.endswith(b"/bin")]
    folders += [prefix for prefix in prefixes if os.path.isdir(prefix + b"/lib") and prefix != agent_home]
    return MirrorConfig(
        directory.path,
        is_shared,
        directory.user_home,
        agent_home,
        _existing([*map(os.fsencode, own), *software.agent_paths()]),
        _existing([*folders, *map(os.fsencode, sys.path)]),
        is_live=spec.HasField("calls"),
        notes_reads=bool(spec.name),
        absent_paths=software.absent_paths(),
    )


def git_settings(spec: BagSpec) -> dict[bytes, bytes]:
    """Git tells by inodes and change times whether a file was edited, and a mirror has its own. See git-config(1)."""
    given = dict(setting.partition(b"=")[::2] for setting in spec.env).get(_GIT, os.environb.get(_GIT, b""))
    return {_GIT: b"'core.checkstat=minimal' 'core.trustctime=false' %b" % given}


def _existing(paths: Iterable[bytes]) -> list[bytes]:
    """Each path that exists, both as it is written and with its links resolved."""
    found = [path for path in paths if os.path.isabs(path) and os.path.exists(path)]
    return sorted({*map(os.path.normpath, found), *map(os.path.realpath, found)})
