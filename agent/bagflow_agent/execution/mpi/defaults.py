"""Open MPI's `mpiexec` assumes that it has its hosts to itself. PRTE is its launcher from release 5 on."""

from bagflow_proto.v1.bag_pb2 import BagSpec

# Every `mpiexec` would pin its processes to the same first cores.
_UNPINNED = {b"OMPI_MCA_hwloc_base_binding_policy": b"none", b"PRTE_MCA_hwloc_default_binding_policy": b"none"}
# A host that the host file lists once would get a process for each of its cores.
_ONE_FOR_EACH_LINE = {b"OMPI_MCA_orte_set_default_slots": b"1", b"PRTE_MCA_prte_set_default_slots": b"1"}


def mpi_defaults(spec: BagSpec) -> dict[bytes, bytes]:
    """Variables for tasks that may start MPI processes, unless the user has set them."""
    if spec.HasField("ranks"):
        return _UNPINNED | _ONE_FOR_EACH_LINE
    return dict(_UNPINNED) if spec.needs.cores > 1 else {}
