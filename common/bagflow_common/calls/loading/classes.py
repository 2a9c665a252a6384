"""Keeps a script's classes in step with the call that is running.

A worker has one object for each class, so that instances from different calls compare equal. Yet
each call must see the class as it was at its `submit`, and calls may come in any order.
"""

from typing import Any

Attributes = dict[str, Any]

_ABSENT = object()
_COMPARED_BY_VALUE = (type(None), bool, int, float, str, bytes)

# The classes that have been unpickled since `take_arrivals` was last called.
_arrivals: list[tuple[type, Attributes]] = []
_applied: dict[type, Attributes] = {}
_pinned: dict[type, Attributes] = {}


def set_class_state(cls: type, state: tuple[Attributes, Attributes]) -> None:
    """Stands in for cloudpickle's function of the same purpose."""
    _arrivals.append((cls, state[0]))
    apply(cls, state[0])


def take_arrivals() -> list[tuple[type, Attributes]]:
    arrivals = _arrivals[:]
    _arrivals.clear()
    return arrivals


def is_clients(cls: type) -> bool:
    """Otherwise a call made the class, here or in another worker."""
    return cls in _applied


def known() -> list[type]:
    return list(_applied)


def pin(cls: type, attributes: Attributes) -> None:
    """The initializer set these, so the client's values do not replace them."""
    _pinned[cls] = attributes


def apply(cls: type, attributes: Attributes) -> None:
    previous = _applied.get(cls, {})
    if previous is attributes:
        return
    from cloudpickle.cloudpickle import _class_setstate

    _applied[cls] = attributes
    for name in previous.keys() - attributes.keys():
        if name in vars(cls):
            delattr(cls, name)
    # What the client has not changed stays as earlier calls left it, such as a model in place of None.
    changed = {name: value for name, value in attributes.items() if not _is_same(previous.get(name, _ABSENT), value)}
    _class_setstate(cls, (changed | _pinned.get(cls, {}), {}))


def _is_same(old: object, new: object) -> bool:
    return type(old) is type(new) and type(new) in _COMPARED_BY_VALUE and old == new
