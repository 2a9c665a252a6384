"""The mesh key: 32 random bytes, kept as hexadecimal text so that it survives being pasted."""

import functools
import os
from pathlib import Path
from typing import NamedTuple, TypeAlias

from bagflow_common.errors import BadInput

KEY_BYTES = 32
_MAX_FILE_BYTES = 4096
# The name in every certificate. Members are told apart from others by the key, not by host name.
MEMBER_NAME = "member.bagflow.invalid"


class Identity(NamedTuple):
    """What TLS needs to prove membership of a mesh, and to check a peer's."""

    authority_pem: bytes
    private_key_pem: bytes
    certificate_pem: bytes


# A temporary agent is given its client's identity, which spares it the import of `cryptography`.
Secret: TypeAlias = bytes | Identity


@functools.lru_cache(maxsize=8)
def identity_of(secret: Secret) -> Identity:
    if isinstance(secret, Identity):
        return secret
    from bagflow_common.security.certificates import issue

    return Identity(*issue(secret, MEMBER_NAME))


def default_key_path() -> Path:
    """The file that BAGFLOW_KEY_FILE names, or else the one in the user's configuration directory."""
    if named := os.environ.get("BAGFLOW_KEY_FILE"):
        return Path(named).expanduser()
    return configured_key_path()


def configured_key_path() -> Path:
    import platformdirs

    return platformdirs.user_config_path("bagflow") / "mesh.key"


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def write_new_key(path: Path) -> bytes:
    """Write a fresh key that only its owner can read. Raises BadInput rather than overwrite."""
    import tempfile

    key = new_key()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linked into place, so that agents which start together never see half a key.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".key-") as draft:
            print(key.hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except OSError as error:
        if os.path.lexists(path):
            raise BadInput(f"{path} already exists, and a key is never overwritten") from None
        raise BadInput(f"cannot write a mesh key to {path}: {error.strerror}") from None
    return key


def read_key(path: Path) -> bytes:
    """Raises BadInput, with advice, if the file is missing or holds no key."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
    except FileNotFoundError:
        raise BadInput(
            f"there is no mesh key at {path}. Copy it from a machine of the mesh, for example with\n"
            f"  mkdir -p {path.parent} && scp -p HOST:.config/bagflow/mesh.key {path}\n"
            "or name its file with --key-file or BAGFLOW_KEY_FILE. `bagflow key new` makes the key of a new mesh."
        ) from None
    except OSError as error:
        raise BadInput(f"cannot read the mesh key {path}: {error.strerror}") from None
    try:
        key = bytes.fromhex(content.decode("utf-8-sig"))
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise BadInput(f"{path} is not a mesh key: it should hold {2 * KEY_BYTES} hexadecimal digits as plain text")
    return key
