"""Keeps tasks out of a namesake: another environment that an agent has at the path of the submitter's."""

import os
import re

from bagflow_common.files.directories import directory_of
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory

# Python imports this as it starts, however it was reached: by a script's first line, say, or by a subprocess.
_SITE_CUSTOMIZE = """\
import os, sys
if os.path.realpath(sys.prefix) == {namesake!a}:
    if not hasattr(sys, "orig_argv"):
        sys.exit("bagflow: " + sys.prefix + " on this agent is not the submitter's environment")
    os.execv({python!a}, [{python!a}] + sys.orig_argv[1:])
sys.path.remove(os.path.dirname(__file__))
del sys.modules["sitecustomize"]
import sitecustomize  # the one that this hides; Python does not mind if there is none
"""


def program_paths(spec: BagSpec) -> re.Pattern[bytes]:
    """Matches the submitter's prefix where it begins a path to one of the environment's programs."""
    home, directory = spec.software.prefix.path, directory_of(spec)
    spellings = [home]
    if directory.kind == Directory.KIND_SUBMITTERS:
        spellings += [relative := os.path.relpath(home, directory.path), b"./" + relative]
    return re.compile(rb"""(?<![^\s;&|(`"'=:])(?:%b)(?=/bin/)""" % b"|".join(map(re.escape, spellings)))


def write_redirection(folder: bytes, namesake: bytes, python: bytes) -> None:
    """With `folder` on PYTHONPATH, the namesake's Python makes way for `python`. It blocks."""
    os.mkdir(folder)
    with open(folder + b"/sitecustomize.py", "w", encoding="ascii") as file:
        file.write(_SITE_CUSTOMIZE.format(namesake=os.fsdecode(os.path.realpath(namesake)), python=os.fsdecode(python)))
