"""What an agent finds that it may use."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from bagflow_agent.execution.allowance import detect_allowance

MIB = 2**20


@pytest.fixture
def detect(tmp_path, monkeypatch):
    """Detection on a machine of 64 cores, with the given files under its root and tools in its /bin."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def detect(files=(), **environment):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
            (tmp_path / name).chmod(0o755)
        return detect_allowance({"PATH": str(tmp_path / "bin"), **environment}, tmp_path)

    return detect


def test_with_no_limits_it_has_the_machine(detect):
    allowance = detect()
    assert (allowance.cores, allowance.gpu_ids, allowance.lifetime_s) == (64, (), None)
    assert allowance.memory_bytes == psutil.virtual_memory().total


def test_taskset():
    code = "from bagflow_agent.execution.allowance import *; print(detect_allowance().cores)"
    cpu = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output(["taskset", "-c", cpu, sys.executable, "-c", code]) == b"1\n"


CGROUP_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/cpu.max": "250000 100000",
    "sys/fs/cgroup/job/memory.max": str(100 * MIB),
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/step/memory.max": "max",
}
# A container sees its own group at the top, under the name that the host knows it by.
CGROUP_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(100 * MIB),
}


@pytest.mark.parametrize(
    ("files", "environment"),
    [
        (CGROUP_2, {}),
        (CGROUP_1, {}),
        ({}, {"SLURM_CPUS_ON_NODE": "3", "SLURM_MEM_PER_NODE": "100"}),
        (CGROUP_2, {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "0"}),
    ],
)
def test_quotas_and_allocations(detect, files, environment):
    allowance = detect(files, **environment)
    assert (allowance.cores, allowance.memory_bytes) == (3, 100 * MIB)


def test_one_of_several_slurm_tasks_on_a_node_has_its_share(detect):
    allowance = detect(SLURM_CPUS_ON_NODE="16", SLURM_CPUS_PER_TASK="4", SLURM_MEM_PER_CPU="10")
    assert (allowance.cores, allowance.memory_bytes) == (4, 40 * MIB)


NVIDIA_SMI = {"bin/nvidia-smi": "#!/bin/sh\necho GPU-aa; echo GPU-bb"}
UUID = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"


@pytest.mark.parametrize(
    ("visible", "ids"),
    [("NoDevFiles", ()), ("", ()), ("-1", ()), ("2,5", ("2", "5")), (UUID, (UUID,)), ("0, 2,-1,1", ("0", "2"))],
)
def test_visible_gpus(detect, visible, ids):
    assert detect(NVIDIA_SMI, CUDA_VISIBLE_DEVICES=visible).gpu_ids == ids


def test_without_a_list_the_driver_is_asked(detect):
    assert detect(NVIDIA_SMI).gpu_ids == ("GPU-aa", "GPU-bb")
    assert detect({"bin/nvidia-smi": "#!/bin/sh\necho 0 devices; exit 9"}).gpu_ids == ()


CUDA, HIP, ROCR = (f"{layer}_VISIBLE_DEVICES" for layer in ("CUDA", "HIP", "ROCR"))


@pytest.mark.parametrize(
    ("environment", "ids", "variables"),
    [
        ({ROCR: "2,GPU-4b2c"}, ("2", "GPU-4b2c"), (ROCR,)),
        ({HIP: "1,3"}, ("1", "3"), (HIP,)),
        ({ROCR: "4,5,6", HIP: "0,2"}, ("0", "2"), (HIP,)),
        ({HIP: "1,3", CUDA: "1,3"}, ("1", "3"), (HIP, CUDA)),
        ({ROCR: "0,1", CUDA: "0,1"}, ("0", "1"), (CUDA,)),
    ],
)
def test_amd_gpus_are_narrowed_in_one_layer(detect, environment, ids, variables):
    allowance = detect(NVIDIA_SMI, **environment)
    assert (allowance.gpu_ids, allowance.gpu_variables) == (ids, variables)


def test_without_a_list_the_amd_gpus_that_can_be_opened_are_counted(detect):
    files = {"dev/dri/renderD128": "", "dev/dri/renderD130": ""}
    for node, (simds, minor) in enumerate([(0, 0), (440, 128), (440, 129), (440, 130)]):
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = f"simd_count {simds}\ndrm_render_minor {minor}"
    allowance = detect(files)
    assert (allowance.gpu_ids, allowance.gpu_variables) == (("0", "1"), (ROCR,))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shares_give_each_gpu_and_byte_once(detect, count):
    whole = detect(CUDA_VISIBLE_DEVICES="0,1,2,3")
    shares = [whole.share(number, count) for number in range(1, count + 1)]
    assert sum((share.gpu_ids for share in shares), ()) == whole.gpu_ids
    assert max(len(share.gpu_ids) for share in shares) == -(-4 // count)
    assert 0 <= whole.memory_bytes - sum(share.memory_bytes for share in shares) < count


def test_a_slurm_jobs_end_time(detect):
    assert 500 < detect(SLURM_JOB_END_TIME=str(int(time.time()) + 600)).lifetime_s <= 600


@pytest.mark.parametrize(
    ("left", "seconds"), [("0:42", 42), ("1:00:01", 3601), ("2-00:01:00", 172_860), ("UNLIMITED", None)]
)
def test_an_older_slurm_is_asked_for_the_time_left(detect, left, seconds):
    assert detect({"bin/squeue": f"#!/bin/sh\necho {left}"}, SLURM_JOB_ID="7").lifetime_s == seconds
