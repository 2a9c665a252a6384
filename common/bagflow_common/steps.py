"""Words about a bag's parents, which keepers put in results and clients in explanations."""

from bagflow_common.text import counted, excerpt
from bagflow_proto.v1.steps_pb2 import Parent, ParentNews

_NAME_CHARACTERS = 40
_FATES = {
    ParentNews.VERDICT_CANCELLED: "was cancelled",
    ParentNews.VERDICT_INCOMPLETE: "is incomplete, as its client went before it had sent every task",
    ParentNews.VERDICT_FORGOTTEN: "was forgotten",
}


def title_of(parent: Parent) -> str:
    return f"bag {parent.bag}" + (f" ({excerpt(parent.name, _NAME_CHARACTERS)})" if parent.name else "")


def misfit(parent: Parent, parents_total: int | None, total: int, is_incomplete: bool) -> str:
    """Why the child's tasks cannot be paired with the parent's. Empty if they can."""
    if parent.each and is_incomplete:
        return f"this bag is incomplete, so its tasks cannot be paired with those of {title_of(parent)}"
    if parent.each and parents_total not in (None, total):
        sizes = f"{title_of(parent)} has {counted(parents_total or 0, 'task')} and this one has {total:,}"
        return f"--after-each needs bags of the same size, but {sizes}"
    return ""


def fate_of(verdict: ParentNews.Verdict) -> str:
    return _FATES.get(verdict, "did not succeed")
