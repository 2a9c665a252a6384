"""The variables that a task sees."""

from collections.abc import Sequence

from bagflow_agent.execution.allowance import Allowance
from bagflow_agent.execution.mpi.defaults import mpi_defaults
from bagflow_common.environment.inherited import inherited_environment
from bagflow_common.environment.surroundings import adopt_time_zone, adopt_variables, parse_settings
from bagflow_proto.v1.bag_pb2 import BagSpec

# Left alone, each library starts a thread for every core of the machine, in every task.
_THREAD_VARIABLES = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS", b"NUMBA_NUM_THREADS")


def bag_environment(spec: BagSpec, agent_name: str) -> dict[bytes, bytes]:
    environment = mpi_defaults(spec) | inherited_environment()
    if spec.HasField("surroundings"):
        adopt_variables(environment, spec.surroundings)
    environment |= parse_settings(spec.env)
    adopt_time_zone(environment, spec.surroundings)
    for name in _THREAD_VARIABLES:
        environment.setdefault(name, b"%d" % (spec.needs.cores or 1))
    environment[b"BAGFLOW_BAG"] = spec.id.encode()
    environment[b"BAGFLOW_AGENT"] = agent_name.encode()
    return environment


def bag_umask(spec: BagSpec) -> int | None:
    return spec.umask & 0o777 if spec.HasField("umask") else None


def gpu_environment(allowance: Allowance, positions: Sequence[int]) -> dict[bytes, bytes]:
    """A task that asked for no GPU sees the GPUs that the agent sees, as it would under a shell."""
    if not positions:
        return {}
    ids = ",".join(allowance.gpu_ids[position] for position in positions).encode()
    return {name.encode(): ids for name in allowance.gpu_variables}
