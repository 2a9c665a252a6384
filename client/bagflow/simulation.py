"""The public way to run a bag on a simulated mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bagflow.errors import Error, InputError, as_input_error
from bagflow.inspecting.records import links_of
from bagflow_agent.sim.reading import MAX_START_MS, read_scenario
from bagflow_agent.sim.scenario import PROCESS_START_S, Scenario, example
from bagflow_agent.sim.simulation import Outcome, Simulation, Stalled
from bagflow_common.settings import OVERLAYS
from bagflow_common.units import parse_policy
from bagflow_proto.v1 import agent_pb2
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import Peer, PeerLink


@dataclass(frozen=True, slots=True)
class SimulationSummary:
    """The figures of a simulated bag."""

    tasks: int
    agents: int
    makespan_s: float
    utilization: float
    messages: int
    unsuccessful: int  # tasks that failed, or were skipped for a parent that did
    handovers: int  # counted for each task and each link that it crosses
    far_handovers: int  # those between sites
    work_s: float  # for how long tasks held slots
    wasted_s: float  # the part of that in runs that failed, were killed or lost a race


@as_input_error()
def simulate(
    rtt: str | Path | None = None,
    agents: str | Path | None = None,
    bag: str | Path | None = None,
    *,
    seed: int = 1,
    policy: str | None = None,
    flows: Sequence[str] = (),
    overlay: str = OVERLAYS[0],
    start_ms: float = 1000 * PROCESS_START_S,
    speculate: bool = False,
    trace: str | Path | None = None,
    report: str | Path | None = None,
) -> SimulationSummary:
    """Takes the files and options of `bagflow sim`. With no files it runs the built-in example."""
    rule = parse_policy(policy, flows)
    if overlay not in OVERLAYS:
        raise InputError(f"--overlay is one of {', '.join(OVERLAYS)}, not {overlay!r}")
    if not 0 <= start_ms <= MAX_START_MS:
        raise InputError(f"--start-ms must be from 0 to {MAX_START_MS:,}, not {start_ms:g}")
    rtt, agents, bag, trace, report = (Path(path) if path else None for path in (rtt, agents, bag, trace, report))
    files = {"--rtt": rtt, "--agents": agents, "--bag": bag}
    if rtt and agents and bag:
        scenario = read_scenario(rtt, agents, bag, start_ms / 1000)
    elif any(files.values()):
        missing = " and ".join(option for option, path in files.items() if not path)
        raise InputError(f"a scenario needs {missing} too; with no files, the built-in example runs")
    else:
        scenario = example(start_ms / 1000)
    scenario = replace(scenario, options=BagSpec(speculate=speculate))
    _check_outputs({"--trace": trace, "--report": report}, files)
    simulation = Simulation(scenario, seed, getattr(agent_pb2, f"OVERLAY_KIND_{overlay.upper()}"))
    simulation.form_mesh()
    try:
        outcome = simulation.run_bag(rule)
    except Stalled as error:
        raise Error(str(error)) from None
    if trace:
        with trace.open("w", encoding="utf-8", newline="") as file:
            outcome.write_trace(file)
    if report:
        choices = [str(bag or "built-in example"), f"{policy or 'adaptive'} policy", *flows, f"{overlay} overlay"]
        _write_report(scenario, simulation, outcome, " · ".join([*choices, f"seed {seed}"]), report)
    return SimulationSummary(
        tasks=len(scenario.tasks),
        agents=len(scenario.agents),
        makespan_s=round(outcome.makespan_s, 7),
        utilization=round(outcome.utilization, 4),
        messages=outcome.messages,
        unsuccessful=len(scenario.tasks) - len(outcome.trace),
        handovers=outcome.handovers,
        far_handovers=outcome.far_handovers,
        work_s=round(outcome.work_s, 4),
        wasted_s=round(outcome.wasted_s, 4),
    )


def _check_outputs(outputs: dict[str, Path | None], inputs: dict[str, Path | None]) -> None:
    """Refuse a path that cannot be written before the simulation starts, since that may take long."""
    taken = {option: path for option, path in inputs.items() if path}
    for option, path in outputs.items():
        if path is None:
            continue
        try:
            for other_option, other in taken.items():
                if path.is_file() and path.samefile(other):
                    raise InputError(f"{option} would overwrite {other}, the file given to {other_option}")
            if not path.is_fifo():  # its reader would take the closing for the end
                path.open("a").close()
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        taken[option] = path


def _write_report(scenario: Scenario, simulation: Simulation, outcome: Outcome, subtitle: str, path: Path) -> None:
    from bagflow.inspecting.report.graph import Run, TaskGraph
    from bagflow.inspecting.report.history import AgentFacts, BagHistory, TaskSpan
    from bagflow.inspecting.report.page import write_page

    peers = [
        Peer(
            agent=node.me, links=[PeerLink(peer=link.id, rtt_s=link.rtt_s) for link in node.overlay.neighbours.values()]
        )
        for node in (machine.node for machine in simulation.machines)
    ]
    history = BagHistory(
        title="Simulated bag",
        subtitle=subtitle,
        agents={agent.name: AgentFacts(agent.slots, agent.site) for agent in scenario.agents},
        links=links_of(peers),
        counts={"succeeded": len(outcome.trace), "failed": len(scenario.tasks) - len(outcome.trace), "lost": 0},
        columns=scenario.columns,
        ended_s=outcome.makespan_s,
        graph=TaskGraph(task_names=[plan.name for plan in scenario.tasks]),
    )
    rows = {row.task: row for row in outcome.trace}
    for number, plan in enumerate(scenario.tasks, 1):
        run = Run(row.started, row.finished - row.started, row.agent) if (row := rows.get(plan.name)) else None
        history.graph.add(None, number, [parent - 1 for parent in plan.after], "succeeded" if run else "failed", run)
    for result in simulation.results():
        plan = scenario.tasks[result.task - 1]
        if row := rows.pop(plan.name, None):
            history.add(
                TaskSpan(row.finished - row.started, row.task, row.agent, row.started, True, plan.values), result.route
            )
    write_page(history, path)
