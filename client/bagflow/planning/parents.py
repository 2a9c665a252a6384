"""The bags that `--after` and `--after-each` name."""

from collections.abc import Iterable
from typing import Protocol, TypeAlias, runtime_checkable

from bagflow.errors import InputError
from bagflow_common.units import shorten


@runtime_checkable
class _HasId(Protocol):
    """A `Bag` or an `AsyncBag`."""

    @property
    def id(self) -> str: ...


BagReference: TypeAlias = str | _HasId


def ids_or_names(option: str, given: BagReference | Iterable[BagReference] | None) -> list[str]:
    """Raises InputError."""
    several = [] if given is None else given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = [each.id if isinstance(each, _HasId) else each for each in several]
    for text in texts:
        if not isinstance(text, str) or not text:
            raise InputError(f"{option} takes a bag, or its id or name, not {shorten(repr(text))}")
    return list(dict.fromkeys(texts))
