"""Swaps a bag's marker for a keeper that does not see the directory itself."""

from collections.abc import Sequence

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import MarkerNews, SwapMarker
from bagflow_proto.v1.peer_pb2 import Errand, Letter


def run_errand(context: Context, bag: str, path_back: Sequence[int], errand: Errand) -> None:
    context.outbox.ask(SwapMarker(bag, errand.directory, errand.old, errand.new, path_back))


def answer_errand(context: Context, swap: SwapMarker, news: MarkerNews) -> None:
    done = Errand(old=swap.old, new=swap.new, token=news.token, trouble=news.trouble, is_unusable=news.is_unusable)
    context.outbox.post(Letter(bag=swap.bag, path=swap.path_back, errand_done=done))
