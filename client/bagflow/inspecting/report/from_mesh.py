"""The history of a real bag."""

import asyncio
import os
import time
from collections.abc import Sequence

from bagflow.inspecting.failures import Failures
from bagflow.inspecting.hindrances import skipped_groups
from bagflow.inspecting.records import links_of, status_of
from bagflow.inspecting.report.history import AgentFacts, BagHistory, TaskSpan
from bagflow.inspecting.report.page import write_page
from bagflow.inspecting.report.steps_from_mesh import GraphReader
from bagflow.inspecting.report.wording import clipped
from bagflow.transport.remote import RemoteBag, list_peers
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED

_COMMAND_CHARACTERS = 160
_STATES = ("succeeded", "failed", "lost", "cancelled", "skipped", "pending")


async def write_report(bag: RemoteBag, earlier: Sequence[RemoteBag], path: str | os.PathLike[str]) -> None:
    """`earlier` are the steps before the bag, each after its own parents."""
    await asyncio.to_thread(write_page, await _history_of(bag, earlier), path)


async def _history_of(bag: RemoteBag, earlier: Sequence[RemoteBag]) -> BagHistory:
    history, submitted_unix_s = await _outline(bag)
    reused, reader = 0, GraphReader(submitted_unix_s)
    for step in earlier:
        reader.begin(step, is_step=True)
        async for page in step.pages(with_output=False):
            reader.add(page)
    reader.begin(bag, is_step=bool(earlier))
    history.graph = reader.graph
    async for page in bag.pages(with_output=False):
        reader.add(page)
        for row in page:
            result = row.result
            if result.reused:
                reused += 1
            elif result.HasField("started_unix_s"):
                started_s = result.started_unix_s - submitted_unix_s
                has_succeeded, values = result.state == TASK_STATE_SUCCEEDED, row.task.values[:]
                span = TaskSpan(result.seconds, str(result.task), result.agent, started_s, has_succeeded, values)
                history.add(span, result.route, [rank.agent for rank in result.ranks])
    if history.counts["failed"] or history.counts["lost"]:
        await (failures := Failures()).read(bag)
        history.failures, history.other_failures = await failures.largest_groups(bag)
    if history.counts["skipped"]:
        history.failures += await skipped_groups(bag, await bag.status())
    if reused:
        history.notes.append(f"Results reused from an earlier bag of this name, {reused:,} in all, are in no chart.")
    return history


async def _outline(bag: RemoteBag) -> tuple[BagHistory, float]:
    """The history without its tasks, and when the bag was submitted."""
    raw_status = await bag.status()
    status = status_of(raw_status, bag.spec)
    peers = await list_peers(bag.session)
    if len(peers) == 1 and not peers[0].agent.slots:
        peers = []  # that agent only reads the ledger of a bag whose agents have gone
    submitted = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(raw_status.created_unix_s))
    command = os.fsdecode(b" ".join(bag.spec.command.words))
    facts = [clipped(command, _COMMAND_CHARACTERS), status.state, f"submitted {submitted}", status.name and status.bag]
    history = BagHistory(
        title=status.name or f"Bag {status.bag}",
        subtitle=" · ".join(filter(None, facts)),
        agents={peer.agent.name: AgentFacts(peer.agent.slots, peer.agent.labels.get("site")) for peer in peers},
        links=links_of(peers),
        counts={state: getattr(status, state) for state in _STATES},
        columns=list(bag.spec.command.columns),
        cores=bag.spec.needs.cores or 1,
    )
    if status.state == "running":
        history.notes.append("The bag is still running. The charts show only the tasks that have finished.")
    return history, raw_status.created_unix_s
