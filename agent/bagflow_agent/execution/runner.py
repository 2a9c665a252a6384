"""Performs a node's `Start` and `Stop` effects."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pyroaring import BitMap

from bagflow_agent.core.effects import Ran, Renew, Start, Stop
from bagflow_agent.execution.allowance import Allowance
from bagflow_agent.execution.blame import BlameFilter
from bagflow_agent.execution.commands.plans import CommandPlan
from bagflow_agent.execution.commands.runs import CommandRun
from bagflow_agent.execution.footprints.tracers import Tracers
from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.launching.messages import PartialOutput
from bagflow_agent.execution.leases.table import RunLeases
from bagflow_agent.execution.memory_kills import MemoryKills
from bagflow_agent.execution.mirror.home import Homes
from bagflow_agent.execution.mirror.mirrors import Mirrors
from bagflow_agent.execution.services import FetchBlobs, Services
from bagflow_agent.execution.slurm.job_end import JobEndFilter
from bagflow_agent.execution.software.bags import SoftwareOfBags
from bagflow_agent.execution.software.preparation import BagSoftware
from bagflow_agent.execution.workspace import remove_tree
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.software.addresses import CACHE_NAME
from bagflow_proto.v1.bag_pb2 import BagSpec, Result
from bagflow_proto.v1.software_pb2 import PackageKeys

if TYPE_CHECKING:
    from bagflow_agent.execution.calls.pool import WorkerPool

_log = logging.getLogger(__name__)


class Runner:
    """Runs commands and calls for the node, and owns the processes, mirrors and software that they need."""

    def __init__(
        self,
        agent_name: str,
        work_dir: Path,
        blobs: BlobStore,
        allowance: Allowance,
        fetch: FetchBlobs,
        report: Callable[[Ran], None],
        homes: Homes,
        is_in_slurm_job: bool = False,
        agent_id: int = 0,
    ) -> None:
        work_dir = work_dir.absolute()
        self._job_end = JobEndFilter(report)
        if is_in_slurm_job:
            report = self._job_end.report
        launcher = Launcher(work_dir)
        self._memory_kills = MemoryKills()
        self._services = Services(
            agent_name,
            agent_id,
            work_dir,
            blobs,
            allowance,
            fetch,
            launcher,
            BlameFilter(report, self._memory_kills),
            RunLeases(),
            homes,
            Tracers(work_dir, blobs),
            Mirrors(work_dir, blobs, homes),
            SoftwareOfBags(agent_name, work_dir, work_dir.with_name(CACHE_NAME), launcher, homes),
        )
        self._plans: dict[str, CommandPlan] = {}
        self._runs: dict[int, tuple[CommandRun, asyncio.Task[None]]] = {}
        self._pool: WorkerPool | None = None

    async def open(self) -> None:
        self._services.work_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._services.launcher.open()
        self._memory_kills.keep_looking()
        await self._empty_work_dir()

    def start(self, effect: Start) -> None:
        self._services.leases.begin(effect)
        self._memory_kills.before_start()
        if effect.spec.HasField("calls"):
            self._workers().start(effect)
            return
        run = CommandRun(effect, self._services)
        self._runs[effect.run] = run, asyncio.create_task(self._perform(effect, run))

    def renew(self, effect: Renew) -> None:
        self._services.leases.renew(effect)

    def stop(self, effect: Stop) -> None:
        if effect.run in self._runs:
            self._runs[effect.run][0].stop()
        elif self._pool is not None:
            self._pool.stop(effect)
        self._services.blame.excuse(effect.run)

    async def peek(self, run: int, task: int, stderr: bool, offset: int) -> PartialOutput:
        """Some of what a running task has printed."""
        if run in self._runs:
            return await self._runs[run][0].peek(task, stderr, offset)
        return self._pool.peek(run, task, stderr, offset) if self._pool else PartialOutput()

    def gate_calls(self, bag: str, upto: int) -> BitMap:
        """From now on, calls up to that number need their client's consent. Returns those that have started."""
        return self._pool.gate(bag, upto) if self._pool else BitMap()

    async def lacking_packages(self, wanted: PackageKeys) -> list[bytes]:
        return await self._services.software.lacking(wanted)

    def held_results(self) -> list[Result]:
        """The results that are held back from the node, to be dropped if a shutdown follows."""
        return self._services.blame.held_results() + self._job_end.held_results()

    def free(self, bag: str) -> None:
        """Free what was kept for a bag that has no more work here."""
        self._plans.pop(bag, None)
        self._services.tracers.free(bag)
        if self._pool is not None:
            self._pool.free(bag)
        self._services.mirrors.free(bag)
        self._services.software.free(bag)
        self._services.homes.free(bag)

    def leaving(self) -> None:
        """The agent was told to leave: from now on, a task that a signal kills is not reported."""
        self._services.blame.leaving()

    def signalled(self) -> None:
        """Note that a signal told the agent to leave, as tasks may have got it first. The node must be leaving."""
        self._job_end.signalled()

    async def close(self) -> None:
        """Kill whatever still runs, without reporting it."""
        self.leaving()
        self.signalled()
        self._memory_kills.close()
        performances = [performance for _, performance in self._runs.values()]
        for run, performance in self._runs.values():
            run.stop()
            performance.cancel()
        if self._pool is not None:
            await self._pool.close()
        await self._services.tracers.close()
        await self._services.software.close()
        await self._services.launcher.close()
        await asyncio.gather(*performances, return_exceptions=True)
        await self._services.mirrors.close()
        await self._empty_work_dir()

    async def _perform(self, start: Start, run: CommandRun) -> None:
        try:
            await run.perform(self._plan)
        except Exception as error:  # the slot must not stay taken for ever
            _log.exception("running a task of bag %s", start.spec.id)
            self._services.blame.report(Ran(start.run, unfit=f"internal error: {error!r}"))
        finally:
            del self._runs[start.run]
            self._services.leases.end(start.run)

    async def _plan(self, spec: BagSpec, software: BagSoftware) -> CommandPlan:
        plan = self._plans.get(spec.id)
        if plan is None or plan.software is not software:
            plan = self._plans[spec.id] = await asyncio.to_thread(CommandPlan, spec, software)
        return plan

    def _workers(self) -> "WorkerPool":
        if self._pool is None:
            from bagflow_agent.execution.calls.pool import WorkerPool

            self._pool = WorkerPool(self._services)
        return self._pool

    async def _empty_work_dir(self) -> None:
        work_dir = self._services.work_dir
        for path in list(work_dir.glob("*")):
            if path.is_dir() and not path.is_symlink():
                await asyncio.to_thread(remove_tree, path)
            else:
                path.unlink(missing_ok=True)
