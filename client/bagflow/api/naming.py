"""Which bags a user's word means: an id, a name, `last`, or the start of an id."""

import re
from collections.abc import Sequence

from bagflow.errors import NotFoundError
from bagflow.planning.options import submitter
from bagflow_common.text import excerpt, listing
from bagflow_proto.v1.client_pb2 import BagStatus

LAST = "last"
# A name such as `a` that no bag has must not get some other bag stopped, deleted or waited for.
SAFE_START_CHARACTERS = 4
_ID_START = re.compile("[0-9a-f]{1,11}")


def may_start_an_id(text: str) -> bool:
    return bool(_ID_START.fullmatch(text))


def exactly(text: str, bags: Sequence[BagStatus]) -> list[BagStatus]:
    """The bag with that id, or else all that have the name."""
    return [bag for bag in bags if bag.bag == text] or [bag for bag in bags if bag.spec.name == text]


def loosely(text: str, bags: Sequence[BagStatus], *, is_on_mesh: bool, only_looks: bool) -> list[BagStatus]:
    """The one bag, if any, that `last` or the start of an id means. Raises NotFoundError if that is in doubt."""
    if text == LAST:
        # The submitter's own clock orders its bags, whichever agents took them.
        return sorted(own(bags) if is_on_mesh else bags, key=lambda bag: bag.spec.submitted_unix_s)[-1:]
    found = [bag for bag in bags if bag.bag.startswith(text)] if may_start_an_id(text) else []
    candidates = listing([label(bag) for bag in reversed(found)], limit=10)
    if len(found) > 1:
        raise NotFoundError(f"{text!r} is ambiguous: it starts the ids of {candidates}")
    if found and len(text) < SAFE_START_CHARACTERS and not only_looks:
        raise NotFoundError(
            f"no bag is named {text!r}; if you mean {candidates}, "
            f"give at least {SAFE_START_CHARACTERS} characters of its id"
        )
    return found


def own(bags: Sequence[BagStatus]) -> list[BagStatus]:
    """Those that this user has submitted from this machine."""
    me = submitter()
    return [bag for bag in bags if bag.spec.submitter == me]


def label(bag: BagStatus) -> str:
    return f"{bag.bag} ({excerpt(bag.spec.name, 40)})" if bag.spec.name else bag.bag
