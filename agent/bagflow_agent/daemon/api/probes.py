"""Takes a client's probes to an agent that has their directory, and answers those that come here."""

import asyncio
import os

from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_common.files.paths import shown
from bagflow_common.files.probes import read_all
from bagflow_proto.v1.client_pb2 import Failure
from bagflow_proto.v1.probe_pb2 import Probes, Readings
from bagflow_proto.v1.relay_pb2 import Finding, Question


async def send_probes(relay: Relay, probes: Probes) -> Readings:
    """Raises `Failed`."""
    question = Question(probe=Probes(directory=probes.directory, host=probes.host))
    findings = (await relay.survey(question)).findings
    if not findings:
        raise Failed(Failure.KIND_NOT_FOUND, f"no agent has the directory {shown(probes.directory)}")
    best = min(findings, key=lambda finding: (not finding.decisive, finding.rtt_s))
    return (await relay.ask(list(best.path), Question(probe=probes))).readings


async def answer_probe(question: Question) -> Finding | None:
    if not await asyncio.to_thread(os.path.isdir, question.probe.directory):
        return None
    readings = await asyncio.to_thread(read_all, question.probe)
    return Finding(readings=readings, decisive=question.probe.host in ("", readings.host))
