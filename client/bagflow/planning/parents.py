"""The bags that `--after` and `--after-each` name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

from bagflow.errors import InputError
from bagflow_common.steps import title_of
from bagflow_common.text import counted
from bagflow_common.units import shorten
from bagflow_proto.v1.steps_pb2 import Parent, ParentNews

MAX_PARENT_BAGS = 1000


@runtime_checkable
class _HasId(Protocol):
    """A `Bag` or an `AsyncBag`."""

    @property
    def id(self) -> str: ...


BagReference: TypeAlias = str | _HasId


@dataclass(frozen=True, slots=True)
class FoundParent:
    """A parent as it was when its child was submitted."""

    parent: Parent
    size: int | None  # how many tasks the child must have at least; None if any number will do
    is_sealed: bool
    news: ParentNews | None  # if it is elsewhere

    def check_size(self, count: int, *, is_all: bool) -> None:
        """`count` is the number of the child's tasks so far. Raises InputError."""
        if self.size is not None and ((is_all and count < self.size) or (self.is_sealed and count > self.size)):
            theirs = "at least " * (not self.is_sealed) + counted(self.size, "task")
            raise InputError(
                f"--after-each needs bags of the same size, but {title_of(self.parent)} has {theirs} and this one "
                f"has {count if is_all else 'more'}; to wait for all its tasks, use --after"
            )


def ids_or_names(option: str, given: BagReference | Iterable[BagReference] | None) -> list[str]:
    """Raises InputError."""
    several = [] if given is None else given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = [each.id if isinstance(each, _HasId) else each for each in several]
    for text in texts:
        if not isinstance(text, str) or not text:
            raise InputError(f"{option} takes a bag, or its id or name, not {shorten(repr(text))}")
    if len(texts) > MAX_PARENT_BAGS:
        raise InputError(f"{option} takes at most {MAX_PARENT_BAGS:,} bags")
    return list(dict.fromkeys(texts))
