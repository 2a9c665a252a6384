"""How a job's threads and resources are fitted to the agents."""

from types import SimpleNamespace

import pytest
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_bagflow.needs import NeedsPlanner

GB = 1000**3
AGENTS = [
    SimpleNamespace(slots=4, memory_bytes=8 * GB, gpus=2, labels={"site": "lab"}),
    SimpleNamespace(slots=32, memory_bytes=64 * GB, gpus=0, labels={}),
]


def planner(*labels, is_temporary=False):
    return NeedsPlanner(SimpleNamespace(peers=lambda: AGENTS), list(labels), is_temporary=is_temporary)


def job(threads=1, **resources):
    return SimpleNamespace(name="align", threads=threads, resources=resources)


@pytest.mark.parametrize(
    ("asked", "needs"),
    [
        (job(), {}),
        (job(0, mem_mb="<TBD>"), {}),
        (job(8, mem_mb=2000, runtime=5), {"cores": 8, "memory": 2 * GB, "estimate": 300}),
        (job(100), {"cores": 32}),
        (job(8, gpu=1), {"cores": 4, "gpus": 1}),
        (job(nvidia_gpu=2), {"gpus": 2}),
        (job(gpus="a100:2"), {"gpus": 2}),
        (job(8, mem_mb=100_000), {"cores": 8, "memory": 100 * GB}),
    ],
)
def test_threads_and_resources_become_needs(asked, needs):
    assert planner().needs_of(asked) == {"cores": 1, "memory": None, "gpus": 0, "estimate": None} | needs


def test_threads_are_fitted_only_to_agents_with_the_labels():
    assert planner("site=lab").needs_of(job(100))["cores"] == 4


def test_with_no_mesh_a_job_needs_no_more_than_the_machine_has():
    needs = planner(is_temporary=True).needs_of(job(mem_mb=100_000, gpu=3))
    assert (needs["memory"], needs["gpus"]) == (8 * GB, 2)


def test_memory_computed_for_each_job_gives_few_sets_of_needs_that_all_fit():
    fitting, amounts_mb = planner(), range(1, 64_000, 13)
    granted = [fitting.needs_of(job(mem_mb=amount_mb))["memory"] for amount_mb in amounts_mb]
    assert len(set(granted)) < 150
    assert all(mb * 1000**2 <= memory <= 64 * GB for mb, memory in zip(amounts_mb, granted, strict=True))


def test_a_resource_that_is_no_number_is_named():
    with pytest.raises(WorkflowError, match="gpu of align must be a number, not 'yes'"):
        planner().needs_of(job(gpu="yes"))
