"""Without a namespace an absolute path leads to the agent's own files. This tells when that would mislead a task."""

import os

from bagflow_agent.execution.mirror.messages import DIRECTORY, MISSING
from bagflow_agent.execution.mirror.supervisor.catalogue import Catalogue, Trouble
from bagflow_agent.execution.mirror.supervisor.paths import Place
from bagflow_agent.execution.mirror.supervisor.territory import Territory
from bagflow_agent.execution.mirror.supervisor.tree import Tree
from bagflow_common.files.paths import TEMPORARY, parent_of, shown


class Bypasses:
    def __init__(self, territory: Territory, catalogue: Catalogue, tree: Tree) -> None:
        self._territory = territory
        self._catalogue = catalogue
        self._tree = tree

    def check(self, place: Place, is_changing: bool, is_opening: bool, words: bytes) -> None:
        """Raises Trouble unless the agent's own answer is the right one."""
        if not self._is_harmless(place, is_changing, is_opening, words):
            raise Trouble(
                f"it reaches for {shown(place.path)}, which this agent does not share, and cannot show by its full "
                "path without user namespaces; use a relative path, or allow them there"
            )

    def _is_harmless(self, place: Place, is_changing: bool, is_opening: bool, words: bytes) -> bool:
        path, territory = place.path, self._territory
        if territory.is_inside(path):
            return False
        if place.kind in (MISSING, DIRECTORY) and territory.is_unnamed_setting(path, words):
            return True
        if place.kind == DIRECTORY:
            if not os.path.isdir(path or b"/"):
                return False
            if not is_opening or path in (b"", *TEMPORARY) or place.node is None:
                return True
            return not self._tree.is_at_home(place.node) or self._catalogue.is_shared(path)
        if place.kind == MISSING:
            if not self._tree.is_homes_to_tell(path) or not (is_changing or os.path.lexists(path)):
                return True
            if parent_of(path) in TEMPORARY and os.path.basename(path) not in words:
                return True
        return self._catalogue.is_shared(parent_of(path))
