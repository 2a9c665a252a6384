"""The public way to run an agent in this process, and to make a mesh's key. It is cheap to import."""

import os
from collections.abc import Mapping
from pathlib import Path

from bagflow.errors import as_input_error
from bagflow_common.security.keys import default_key_path, write_new_key


def run(options: Mapping[str, object], config: str | os.PathLike[str] | None = None) -> int:
    """Be an agent until SIGTERM or Ctrl-C, and return the exit status. Call it on the main thread.

    `options` has the keys of a config file, and overrides the file `config`. Raises InputError.
    """
    from bagflow_common.config.agent import resolve_settings

    with as_input_error():
        settings = resolve_settings(options, None if config is None else Path(config))
        from bagflow_agent.daemon.main import run_agent  # only now, so that bad options are refused quickly

        return run_agent(settings)


def new_key(path: str | os.PathLike[str] | None = None) -> Path:
    """Write a new mesh key to `path` or to the default place, and return where. It never overwrites a file."""
    with as_input_error():
        write_new_key(path := Path(path or default_key_path()))
    return path
