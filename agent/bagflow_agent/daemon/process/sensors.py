"""What an agent measures of its own machine."""

import contextlib
import hashlib
import time
import zlib

# What the benchmark takes on one core of a cloud server of about 2023. Only ratios between agents matter.
_REFERENCE_S = 0.0006


def measure_speed() -> float:
    """About 1 on a current core. CPU time leaves out other programs, and C code the version of Python."""
    text = hashlib.shake_128(b"bagflow").hexdigest(8192).encode()
    best_s = 1.0
    for _ in range(5):
        started = time.thread_time()
        zlib.compress(text)
        best_s = min(best_s, time.thread_time() - started)
    return round(min(10.0, max(0.1, _REFERENCE_S / best_s)), 2) if best_s > 0 else 1.0


class LoadSensor:
    """The share of this agent's cores that programs other than it and its tasks use."""

    def __init__(self, cores: float) -> None:
        import psutil

        self.cost_s = 0.0  # of the last sample
        self._process = psutil.Process()
        self._cpus = self._process.cpu_affinity()
        self._cores = min(cores, len(self._cpus))
        self._family = [self._process]
        self._last = self._read(has_tasks=True)

    def sample(self, *, has_tasks: bool) -> float:
        """The mean since the last sample. Blocking. Finding tasks means listing every process, so say if any ran."""
        began_s = time.thread_time()
        reading = self._read(has_tasks=has_tasks)
        self.cost_s = time.thread_time() - began_s
        elapsed_s, busy_s, own_s = (new - old for new, old in zip(reading, self._last, strict=True))
        self._last = reading
        outside_cores = (busy_s - max(0.0, own_s)) / elapsed_s
        # Under a quota, other programs can fill the machine's remaining cores at no cost to this agent.
        spare_cores = len(self._cpus) - self._cores
        return min(1.0, max(0.0, (outside_cores - spare_cores) / self._cores))

    def _read(self, *, has_tasks: bool) -> tuple[float, float, float]:
        import psutil

        if has_tasks:
            self._family = [self._process, *self._process.children(recursive=True)]
        own_s = 0.0
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                # The time of a task that has ended lives on in whichever parent reaped it.
                times = process.cpu_times()
                own_s += times.user + times.system + times.children_user + times.children_system
        per_cpu = psutil.cpu_times(percpu=True)
        # A container may list just its own processors, numbered from 0.
        mine = [per_cpu[cpu] for cpu in self._cpus] if max(self._cpus) < len(per_cpu) else per_cpu
        busy_s = sum(cpu.user + cpu.nice + cpu.system + cpu.steal for cpu in mine)
        return time.monotonic(), busy_s, own_s
