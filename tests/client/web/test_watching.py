"""What the page makes of answers that a real mesh gives only by chance."""

import asyncio
import time

from bagflow.api.overview import Overview
from bagflow.transport.remote import RemoteBag
from bagflow.web.watching.bag import BagWatch
from bagflow.web.watching.reading import Patience
from bagflow_common.background import Background
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Result
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, BagStatus, Reply


def step(bag, eta_s, parent=None, blocked=5):
    status = BagStatus(bag=bag, state=BAG_STATE_RUNNING, total=10, eta_s=eta_s, blocked=blocked if parent else 0)
    if parent:
        status.parents.add(blocked=blocked).parent.bag = parent
    return status


def test_a_waiting_step_is_not_predicted_to_end_before_its_parents():
    known = [step("a", 49), step("b", 1, "a"), step("c", 2, "b"), step("d", 80, "a"), step("e", 3, "a", blocked=0)]
    unknown = [step("f", None), step("g", 1, "f"), step("h", 1, "elsewhere")]
    assert [bag.eta_s for bag in Overview([], known + unknown).bags] == [49, 49, 49, 80, 3, None, None, None]


def test_a_late_success_leaves_the_causes_and_hides_no_later_failure(monkeypatch):
    states = {1: TASK_STATE_LOST}
    status = BagStatus(bag="a", state=BAG_STATE_RUNNING, total=3, lost=1)

    async def get_status(self, **options):
        return status

    async def ask(self, search_tasks=None, **others):
        reply = Reply()
        for task, state in states.items() if search_tasks else ():
            if state in search_tasks.states and task not in unpack(search_tasks.excluded):
                reply.found_tasks.tasks.add(result=Result(task=task, state=state))
        return reply

    async def row(self, task):
        return Reply().rows.rows.add(result=Result(task=task, state=states[task]))

    for name, method in {"status": get_status, "ask": ask, "row": row}.items():
        monkeypatch.setattr(RemoteBag, name, method)

    async def listed(watch):
        watch.expire()
        causes = await watch.causes.get(Patience(time.monotonic() + 60, takes_recent=False))
        assert watch.causes.error is None
        return [list(group.first_tasks) for group in causes.groups]

    async def follow():
        watch = BagWatch(None, Background(), status)
        assert await listed(watch) == [[1]]
        states.update({1: TASK_STATE_SUCCEEDED, 2: TASK_STATE_LOST})
        assert await listed(watch) == [[2]]

    asyncio.run(follow())
