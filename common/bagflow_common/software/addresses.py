"""Where an agent keeps software, and the paths under which it asks a bag's home for it."""

CACHE_NAME = "software"  # in the state directory, beside the work directory
# No disk has these.
MANIFEST = b"/.bagflow-software/manifest"
SOURCES = b"/.bagflow-software/sources"  # of the editable packages, for tasks that run without a mirror
_FOLDER = b"/.bagflow-software/"


def address_of(key: bytes) -> bytes:
    return _FOLDER + key.hex().encode()


def is_software_address(path: bytes) -> bool:
    return path.startswith(_FOLDER)
