"""--emulate-rtt: agents on one machine play a wide-area mesh by holding back what they send."""

from collections.abc import Callable

from bagflow_common.errors import BadInput
from bagflow_common.settings import AgentSettings
from bagflow_proto.v1.agent_pb2 import AgentInfo


def emulated_delay(settings: AgentSettings) -> Callable[[AgentInfo], float]:
    """The one-way delay to an agent, in seconds. There is none to an agent whose site is not in the matrix."""
    delays_s: dict[str, float] = {}
    if settings.emulate_rtt:
        from bagflow_common.tables import read_rtt_matrix

        matrix = read_rtt_matrix(settings.emulate_rtt)
        site = settings.labels.get("site", "")
        if site not in matrix.sites:
            sites = ", ".join(matrix.sites[:20]) + (", ..." if len(matrix.sites) > 20 else "")
            raise BadInput(f"--emulate-rtt needs --label site=SITE, with a site of {settings.emulate_rtt}: {sites}")
        delays_s = {other: rtt_ms / 2000 for other, rtt_ms in matrix.rtt_ms[site].items()}
    return lambda peer: delays_s.get(peer.labels.get("site", ""), 0.0)
