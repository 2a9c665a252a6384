"""The list of a bag's ancestors, as its spec stores it."""

import zlib

from bagflow_proto.v1.inheritance_pb2 import Ancestors, Inheritance

# Names, directories and links repeat from entry to entry, so the quickest level leaves little but the ids.
_LEVEL = 1


def ancestors_of(inheritance: Inheritance) -> Ancestors:
    return Ancestors.FromString(zlib.decompress(inheritance.ancestors) if inheritance.ancestors else b"")


def pack_ancestors(ancestors: Ancestors) -> bytes:
    return zlib.compress(ancestors.SerializeToString(), _LEVEL) if ancestors.list else b""
