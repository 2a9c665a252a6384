"""Which bags have a home that answers for their files."""

from bagflow_proto.v1.bag_pb2 import BagSpec, Directory


def serves_files(spec: BagSpec) -> bool:
    """A bag with private directories does only if an earlier step may write its inputs at home."""
    kind = spec.command.directory.kind
    has_inputs = bool(spec.inheritance.inputs or spec.inheritance.program)
    is_asked = kind == Directory.KIND_SUBMITTERS or (kind == Directory.KIND_PRIVATE and has_inputs)
    return spec.HasField("command") and is_asked
