"""Forgets many bags on one request, so that they share the node's steps, the frames and the commits."""

import asyncio
from collections.abc import Awaitable, Callable

from bagflow_agent.daemon.net.failures import Failed
from bagflow_common.errors import Refused
from bagflow_proto.limits import MAX_FORGOTTEN_AT_ONCE
from bagflow_proto.v1.client_pb2 import Bags, Failure, Nothing, Reply, Request


async def forget_all(request: Request, answer: Callable[[Request], Awaitable[Reply]]) -> Reply:
    """A failure is raised once all the other bags have had their turn."""
    if len(bags := request.forget_bags.ids) > MAX_FORGOTTEN_AT_ONCE:
        raise Refused(f"one request forgets at most {MAX_FORGOTTEN_AT_ONCE} bags")
    answers = (answer(Request(bag=bag, forget=Nothing(), only_if_ended=request.only_if_ended)) for bag in bags)
    kept = Bags()
    for outcome in await asyncio.gather(*answers, return_exceptions=True):
        is_gone = isinstance(outcome, Failed) and outcome.kind == Failure.KIND_NOT_FOUND
        if isinstance(outcome, BaseException) and not is_gone:
            raise outcome
        if isinstance(outcome, Reply) and outcome.HasField("status"):
            kept.bags.append(outcome.status)
    return Reply(bags=kept)
