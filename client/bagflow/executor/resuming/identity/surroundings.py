"""The digests of what a worker takes over from the script's process, as far as that can change a result."""

import pickle
import sys

from bagflow.executor.resuming.identity.values import Mentions, ValueHasher
from bagflow.reuse.file_view import content_digest
from bagflow_common.calls.settings import Settings, library_options
from bagflow_proto.v1.bag_pb2 import BagSpec

# These decide what a call shows, or whether it fails, but not what it returns.
_HARMLESS_SETTINGS = ("logging", "warnings", "recursion_limit", "int_max_str_digits")
_HARMLESS_OPTIONS = ("csv", "socket")


def hash_surroundings(spec: BagSpec, settings: Settings) -> Mentions:
    """`settings` are those that `bagflow_common.calls.settings` describes."""
    of_python = {name: value for name, value in settings.items() if name not in (*_HARMLESS_SETTINGS, "options")}
    of_python["errors"] = [each for each in settings["warnings"] if each[0] == "error"]
    # Importing `decimal` changes no setting.
    if "decimal" in settings and repr(pickle.loads(settings["decimal"])) == repr(sys.modules["decimal"].DefaultContext):
        del of_python["decimal"]
    directory = spec.calls.directory
    parts = {
        "Python's version": (sys.implementation.name, tuple(sys.version_info), sys.flags.optimize),
        "a setting of Python": sorted(of_python.items()),
        "the setup line": spec.setup.line,
        "a file of the setup line": [(file.path, content_digest(file)) for file in spec.setup.files],
        "the directory": b"" if directory.kind == directory.KIND_PRIVATE else directory.path,
        "the locale or the time zone": [
            each for each in spec.surroundings.variables if not each.startswith(b"PYTHONHASHSEED=")
        ],
    }
    return Mentions(
        parts={label: ValueHasher().digest(value) for label, value in parts.items()},
        library_settings={
            (package, f"an option of {package}"): ValueHasher().digest(options)
            for package, options in library_options(settings).items()
            if package not in _HARMLESS_OPTIONS
        },
    )
