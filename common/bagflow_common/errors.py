"""Faults that are not bugs of this agent."""


class BadMessage(Exception):
    """A peer sent something that the protocol does not allow."""


class Refused(Exception):
    """A client asked for something that cannot be done. The message says why."""


class OutOfOrder(Exception):
    """Tasks were appended before the ones that precede them."""


class BadInput(ValueError):
    """Something that a user typed or saved is wrong. The message names the cause."""


def require(holds: bool, fault: str) -> None:
    """Raise ValueError unless a condition on a peer's message holds."""
    if not holds:
        raise ValueError(fault)
