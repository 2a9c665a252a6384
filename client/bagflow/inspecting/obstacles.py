"""Why a bag's tasks wait, as far as its status and the agents' descriptions tell."""

from collections.abc import Iterable, Iterator, Sequence

from bagflow.inspecting.health import health_obstacles
from bagflow.inspecting.records import Obstacle
from bagflow.transport.remote import finished_count, is_running
from bagflow_common.files.paths import shown
from bagflow_common.needs import describe_gpus, describe_needs, tasks_at_once, why_unfit
from bagflow_common.text import binary_size, counted, listing
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import BagStatus, Peer

IF_MISSING = "restart the agents that had it, and this bag goes on; if they are gone for good, submit the steps again"


def is_stalled(status: BagStatus) -> bool:
    """Whether no task runs. Only then is it worth comparing the bag's needs with every agent."""
    return not any(share.running for share in status.shares)


def obstacles_of(status: BagStatus, peers: Sequence[Peer], bags: Sequence[BagStatus] = ()) -> list[Obstacle]:
    """A bag's obstacles, gravest first. Without `peers` and the other `bags`, only those that its status shows."""
    if not is_running(status):
        return list(health_obstacles(status))
    found = [*_of_keeping(status, peers), *health_obstacles(status), *_of_home(status), *_of_software(status)]
    under_way = sum(share.running for share in status.shares)
    if waiting := max(0, status.total - finished_count(status) - status.blocked - under_way):
        found += _of_agents(status, peers, bags, waiting)
        if not found:
            message = f"{counted(waiting, 'task')} on the way to a free slot, or just ended"
            found.append(Obstacle("moving", message, "look again in a few seconds"))
    elif status.blocked and peers and not under_way:
        found += (each for each in _of_agents(status, peers, bags, status.blocked) if each.kind == "unfit")
    if not status.HasField("seal"):
        client = "its Executor is still open" if status.spec.HasField("calls") else "its client is still sending tasks"
        advice = "let the client finish; if it has died, the bag ends within 30 s"
        found.append(Obstacle("unsealed", f"the bag cannot end yet: {client} ({status.total:,} so far)", advice))
    return found


def missing_ancestors(status: BagStatus) -> Iterator[Obstacle]:
    for bag in sorted({parent.missing for parent in status.parents if parent.missing}):
        yield Obstacle("parent", f"this bag waits for bag {bag}, which no agent in reach has", IF_MISSING)


def _of_keeping(status: BagStatus, peers: Sequence[Peer]) -> Iterator[Obstacle]:
    if not status.keeper:
        yield Obstacle("keeper", "no agent keeps the bag just now", "wait: a copy takes over within 15 s")
    if grantor := status.awaited_grantor:
        yield Obstacle(
            "grantor",
            f"this bag waits for agent {grantor}, which alone knows what has started",
            f"restart that agent with its state directory; if it is gone for good, use `bagflow retry {status.bag}`",
        )
    if troubles := [(peer.agent.name, peer.storage_trouble) for peer in peers if peer.storage_trouble]:
        is_keeper = any(name == status.keeper for name, _ in troubles)
        effect = "no results are recorded" if is_keeper else "some agents can keep no copy of the bag"
        advice = "free space in their state directories, for instance with `bagflow forget`"
        yield Obstacle("storage", f"{effect} for now: {_by_reason(troubles)}", advice)


def _of_home(status: BagStatus) -> Iterator[Obstacle]:
    awaited = [(share.agent, shown(path)) for share in status.shares for path in share.awaited_paths]
    if not awaited:
        return
    files = listing([f"{path} (on {agent})" for agent, path in sorted(awaited)], limit=3)
    if status.spec.HasField("calls"):
        yield Obstacle("home", f"calls wait for their Executor to send {files}", "see that its process is not stopped")
        return
    directory = shown(status.spec.command.directory.path)
    yield Obstacle(
        "home",
        f"tasks wait for files that only the submitter's machine has: {files}",
        f"run `bagflow wait {status.bag}` on that machine, in {directory}",
    )


def _of_software(status: BagStatus) -> Iterator[Obstacle]:
    if waits := [(share.agent, listing(sorted(share.preparing))) for share in status.shares if share.preparing]:
        advice = "wait: agents keep packages for later bags, and run other bags meanwhile"
        yield Obstacle("software", f"tasks wait while their software is prepared: {_by_reason(waits)}", advice)


def _of_agents(status: BagStatus, peers: Sequence[Peer], bags: Sequence[BagStatus], waiting: int) -> Iterator[Obstacle]:
    spec, shares = status.spec, {share.agent: share for share in status.shares}
    workers = [peer.agent for peer in peers if peer.agent.slots]
    paused = {name: share.unfit for name, share in shares.items() if share.paused}
    unfit = {
        agent.name: reason
        for agent in workers
        if (reason := why_unfit(spec, agent) or (shares[agent.name].unfit if agent.name in shares else ""))
    }
    fit = [agent for agent in workers if agent.name not in unfit]
    if peers and not fit:
        cause = _shortfall(spec, workers) or _by_reason(unfit.items())
        # Paused agents try again, and may then fail the tasks as a last resort.
        outlook = " just now" if paused else ", so it waits for one to join"
        message = f"no agent can run this bag{outlook}: {cause}"
        yield Obstacle("unfit", message, _remedy(spec, workers))
        return
    if paused := {name: why for name, why in paused.items() if name not in status.paused_agents}:
        advice = "mend that on those agents, which try again by themselves"
        yield Obstacle("paused", f"paused for this bag: {_by_reason(paused.items())}", advice)
    if others := [(name, reason) for name, reason in unfit.items() if name not in shares or not shares[name].paused]:
        message = f"{len(others):,} of {counted(len(workers), 'agent')} cannot run this bag: {_by_reason(others)}"
        yield Obstacle("partly_unfit", message, _remedy(spec, workers))
    running = sum(share.running for share in status.shares)
    room = sum(tasks_at_once(spec.needs, agent) for agent in fit) // (spec.ranks.count or 1)
    if 0 < spec.max_running < running + waiting and spec.max_running <= room:
        message = f"--max-running allows {counted(spec.max_running, 'task')} at once; the agents have room for {room:,}"
        yield Obstacle("max_running", message, "cancel the bag and submit it with a higher limit")
    if tight := [(it.agent, f"{it.fit_in_memory:,} at once") for it in status.shares if it.fit_in_memory]:
        message = f"the memory that its tasks were seen to use leaves slots idle: {_by_reason(tight)}"
        yield Obstacle("memory", message, "add agents with more memory, or make the tasks smaller")
    yield from _of_rivals(status, bags, {agent.name for agent in fit})
    if room and running >= room:
        message = f"the agents are busy: they have room for {room:,} of its tasks at once, with {waiting:,} more to go"
        message += f"; each takes {takes}" if (takes := describe_needs(spec.needs)) else ""
        yield Obstacle("busy", message, "add agents with `bagflow up`; they get work at once")


def _of_rivals(status: BagStatus, bags: Sequence[BagStatus], fit: set[str]) -> Iterator[Obstacle]:
    ahead, beside = [], []
    for bag in bags:
        shares = [share for share in bag.shares if share.agent in fit and not share.unfit]
        running, queued = sum(share.running for share in shares), sum(share.queued for share in shares)
        name = bag.spec.name or bag.bag
        if bag.spec.priority > status.spec.priority and running + queued:
            ahead.append(f"{name} (priority {bag.spec.priority}, {running:,} running, {queued:,} queued)")
        elif running and bag.bag != status.bag:
            takes = describe_needs(bag.spec.needs)
            beside.append(f"{name} ({running:,} running{takes and f', each with {takes}'})")
    if ahead:
        message = f"bags with a priority above {status.spec.priority} go first: {listing(ahead, limit=3)}"
        yield Obstacle("priority", message, "wait for them, cancel them, or submit with a higher --priority")
    if beside:
        message = f"other bags use the same agents: {listing(beside, limit=3)}"
        yield Obstacle("sharing", message, "wait: running tasks are never displaced, and equal bags take turns")


def _shortfall(spec: BagSpec, workers: Sequence[AgentInfo]) -> str:
    needs = spec.needs
    if not workers:
        return "every agent has 0 slots"
    if needs.cores > (most := max(agent.slots for agent in workers)):
        return f"a task needs {needs.cores} cores; the largest agent has {most}"
    if needs.gpus > (most := max(agent.gpus for agent in workers)):
        return f"a task needs {describe_gpus(needs)}; the largest agent has {most}"
    if needs.memory_bytes > (most := max(agent.memory_bytes for agent in workers)):
        return f"a task needs {binary_size(needs.memory_bytes)} of memory; the largest agent has {binary_size(most)}"
    room = sum(tasks_at_once(needs, agent) for agent in workers if not why_unfit(spec, agent))
    if 0 < room < spec.ranks.count:
        return f"a task has {spec.ranks.count:,} ranks; all the agents together have room for {room:,}"
    return ""


def _remedy(spec: BagSpec, workers: Sequence[AgentInfo]) -> str:
    if spec.HasField("calls") and any(agent.python != spec.calls.python for agent in workers):
        return f"start agents under {spec.calls.python}, or run the client under the agents' Python"
    if spec.ranks.count:
        return "add agents or slots (with temporary agents, raise -j), or submit the bag with fewer --ranks"
    return "add an agent that fits, or submit the bag with smaller needs; `bagflow peers` lists the agents"


def _by_reason(reasons: Iterable[tuple[str, str]]) -> str:
    """List agents by their reasons, commonest first. It takes pairs of a name and a reason."""
    agents: dict[str, list[str]] = {}
    for name, reason in reasons:
        agents.setdefault(reason, []).append(name)
    commonest = sorted(agents.items(), key=lambda item: -len(item[1]))
    return listing([f"{listing(sorted(names))} ({reason})" for reason, names in commonest], limit=3)
