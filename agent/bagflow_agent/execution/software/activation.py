"""Sets a task's variables as activating an environment would."""

import os
import re
from collections.abc import Container, Mapping

from bagflow_common.environment.surroundings import parse_settings
from bagflow_common.files.paths import is_within
from bagflow_common.software.description import PREFIX_VARIABLES, is_search_path
from bagflow_proto.v1.bag_pb2 import Software

# Through these, the agent's own packages would come before the submitter's.
_AGENTS_OWN = (b"PYTHONHOME", b"PYTHONPATH", *PREFIX_VARIABLES.values())


def activated(
    environment: Mapping[bytes, bytes], software: Software, prefix: bytes, given: Container[bytes]
) -> dict[bytes, bytes]:
    """`prefix` is where the environment is on this machine. The variables in `given` are the user's, from `--env`."""
    home = software.prefix.path
    result = {name: value for name, value in environment.items() if name not in _AGENTS_OWN or name in given}
    for name, value in parse_settings(software.variables).items():
        if name in given and not is_search_path(name):
            continue
        value = re.sub(re.escape(home) + rb"(?![\w.-])", lambda _: prefix, value)
        if is_search_path(name):
            old = result.get(name, os.defpath.encode() if name == b"PATH" else b"").split(b":")
            if name in given and not any(is_within(folder, home) for folder in old):
                continue
            value = b":".join([value, *(folder for folder in old if folder and not is_within(folder, home))])
        result[name] = value
    if prefix != home and software.kind != Software.KIND_SYSTEM and b"PATH" in result:
        # The agent may have another environment at the submitter's path.
        result[b"PATH"] = b":".join(each for each in result[b"PATH"].split(b":") if each != home + b"/bin")
    if prefix != home and software.kind == Software.KIND_CONDA:
        result[b"PYTHONNOUSERSITE"] = b"1"  # the submitter's own user site is part of the replica
    return result
