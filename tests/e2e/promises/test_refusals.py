"""What cannot be done is said, with the reason."""

import random

import pytest

import bagflow
from bagflow_agent.core.node import Node
from bagflow_common.errors import Refused
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec
from support.harness import wait_until


def test_explain_names_the_python_that_no_agent_has(mesh):
    (mesh.root / "other").mkdir()
    (mesh.root / "other" / "sitecustomize.py").write_text("import sys\nsys.implementation.name = 'otherpython'")
    mesh.start(env={"PYTHONPATH": str(mesh.root / "other")})
    pool = bagflow.Executor(mesh.address, key_file=mesh.key_file)
    try:
        pool.submit(abs, -1)
        [row] = wait_until(lambda: [row for row in mesh.json("status") if row["total"]])
        explanation = mesh.run("explain", row["bag"]).stdout
    finally:
        pool.shutdown(cancel_futures=True)
    assert "otherpython-3." in explanation
    assert "cpython-3." in explanation


def test_a_full_agent_takes_another_bag_once_one_is_forgotten():
    node = Node(AgentInfo(id=1), seeds=[], overlay=OVERLAY_KIND_DECENTRALIZED, rng=random.Random(1), now=0)
    for number in range(MAX_BAGS):
        node.create(BagSpec(id=str(number)), 0)
    with pytest.raises(Refused, match=r"at most 10,000 bags.*forget"):
        node.create(BagSpec(id="more"), 0)
    node.forget("0", 0)
    assert node.create(BagSpec(id="more"), 0) is node.keeper("more")
