"""Where bash keeps the functions that it exports with `export -f`."""

import re

FUNCTION_VARIABLE = re.compile(rb"BASH_FUNC_(.+)%%")


def function_variable(name: bytes) -> bytes:
    return b"BASH_FUNC_%b%%%%" % name
