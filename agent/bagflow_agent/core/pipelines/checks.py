"""Refuses malformed messages about parents and children."""

from collections.abc import Iterable

from bagflow_common.errors import require
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import MAX_TASKS_PER_BAG
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.steps_pb2 import ParentNews, RollCall


def check_after(spec: BagSpec) -> None:
    bags = {parent.bag for parent in spec.after}
    require(len(bags) == len(spec.after) and "" not in bags, "a bag's parents are not distinct bags")
    require(not (bags and spec.HasField("calls")), "only a bag of commands can come after another bag")
    require(spec.id not in bags, "a bag cannot come after itself")


def check_news(all_news: Iterable[ParentNews]) -> None:
    for news in all_news:
        unpack(news.succeeded)
        unpack(news.unsuccessful)
        require(news.total <= MAX_TASKS_PER_BAG, "a parent has too many tasks")


def check_roll_call(call: RollCall, peer: int) -> None:
    path = list(call.path)
    require(path[-1:] == [peer] and len(set(path)) == len(path), "a roll call is off its path")
