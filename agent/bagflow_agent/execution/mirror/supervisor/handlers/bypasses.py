"""Without a namespace an absolute path leads to the agent's own files. This tells when that would mislead a task."""

import os

from bagflow_agent.execution.mirror.messages import DIRECTORY, MISSING
from bagflow_agent.execution.mirror.supervisor.handlers.resolver import Resolved
from bagflow_agent.execution.mirror.supervisor.view.listings import Listings, WrongView
from bagflow_agent.execution.mirror.supervisor.view.ownership import Ownership
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree
from bagflow_common.files.paths import TEMPORARY, parent_of, shown


class Bypasses:
    """Checks each call that goes past the mirror to the agent's own files."""

    def __init__(self, ownership: Ownership, listings: Listings, tree: MirrorTree) -> None:
        self._ownership = ownership
        self._listings = listings
        self._tree = tree

    def check(self, place: Resolved, is_changing: bool, is_opening: bool, words: bytes) -> None:
        """Raises WrongView unless the agent's own answer is the right one."""
        if not self._is_harmless(place, is_changing, is_opening, words):
            raise WrongView(
                f"it reaches for {shown(place.path)}, which this agent does not share, and cannot show by its full "
                "path without user namespaces; use a relative path, or allow them there"
            )

    def _is_harmless(self, place: Resolved, is_changing: bool, is_opening: bool, words: bytes) -> bool:
        path, ownership = place.path, self._ownership
        if ownership.is_inside(path):
            return False
        if place.kind in (MISSING, DIRECTORY) and ownership.is_unnamed_setting(path, words):
            return True
        if place.kind == DIRECTORY:
            if not os.path.isdir(path or b"/"):
                return False
            if not is_opening or path in (b"", *TEMPORARY) or place.node is None:
                return True
            return not self._tree.is_at_home(place.node) or self._listings.is_shared(path)
        if place.kind == MISSING:
            if not self._tree.is_homes_to_tell(path) or not (is_changing or os.path.lexists(path)):
                return True
            if parent_of(path) in TEMPORARY and os.path.basename(path) not in words:
                return True
        return self._listings.is_shared(parent_of(path))
