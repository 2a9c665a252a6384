"""This process's environment, without what Python added to it."""

import os

# Started in the C locale, Python sets LC_CTYPE to one of these, for itself and all that it starts (PEP 538).
_COERCED = (b"C.UTF-8", b"C.utf8", b"UTF-8")


def inherited_environment() -> dict[bytes, bytes]:
    environment = dict(os.environb)
    if environment.get(b"LC_CTYPE") in _COERCED:
        del environment[b"LC_CTYPE"]
        with open("/proc/self/environ", "rb") as at_start:
            for setting in at_start.read().split(b"\0"):
                if setting.startswith(b"LC_CTYPE="):
                    environment[b"LC_CTYPE"] = setting.partition(b"=")[2]
    return environment
