import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from bagflow_agent.daemon.process.sensors import LoadSensor, measure_speed


def test_speed_is_about_one():
    assert 0.1 < measure_speed() < 10


@pytest.fixture
def machine(monkeypatch):
    """Four processors whose busy time the test sets, since the real ones also serve other tests."""
    machine = SimpleNamespace(busy_s=0.0, now=0.0)
    times = lambda percpu: [SimpleNamespace(user=machine.busy_s / 4, nice=0, system=0, steal=0)] * 4  # noqa: E731
    monkeypatch.setattr(psutil, "cpu_times", times)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: [0, 1, 2, 3])
    clocks = SimpleNamespace(monotonic=lambda: machine.now, thread_time=time.thread_time)
    monkeypatch.setattr("bagflow_agent.daemon.process.sensors.time", clocks)
    return machine


@pytest.mark.parametrize(("cores", "outside_cores", "load"), [(4, 0, 0), (4, 3, 0.75), (2, 2, 0), (2, 3, 0.5)])
def test_load_is_the_share_of_its_cores_that_others_take(machine, cores, outside_cores, load):
    sensor = LoadSensor(cores)
    machine.now, machine.busy_s = 1000, 1000 * outside_cores
    assert sensor.sample(has_tasks=False) == pytest.approx(load, abs=0.01)


def test_its_own_tasks_are_no_load_whether_running_or_ended(machine):
    sensor = LoadSensor(4)
    burn = "import time\nwhile time.process_time() < 0.4: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", burn], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        machine.now, machine.busy_s = 0.1, 0.35
        assert sensor.sample(has_tasks=True) == 0
        task.communicate(b"\n")
    subprocess.run([sys.executable, "-c", burn], input=b"\n", check=True)
    machine.now, machine.busy_s = 0.2, 0.7
    assert sensor.sample(has_tasks=True) == 0
