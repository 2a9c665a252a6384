"""Whether a holder's runs are in a directory that other agents see, and what the bag's marker then allows."""

from bagflow_agent.core.effects import CheckDirectory, MarkerNews, SwapMarker
from bagflow_agent.core.log.issues import directory_of
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory
from bagflow_proto.v1.peer_pb2 import Beacon


class DirectoryAccess:
    """This agent's access to one bag's directory."""

    def __init__(self, context: Context, bag: str, spec: BagSpec) -> None:
        self.is_shared: bool | None = False  # None until the driver has looked
        self.era = 0  # of the marker, at the last lease
        self._context = context
        self._may_clash = True
        self._can_swap_marker = True  # until a swap shows otherwise
        self._is_offering = False
        # Calls name no files that could steer their placement, so only a race needs to know where they run.
        directory = directory_of(spec) if spec.speculate else spec.command.directory
        if directory.path and directory.kind == Directory.KIND_SUBMITTERS:
            self.is_shared = None
            context.outbox.ask(CheckDirectory(bag, directory))

    def checked(self, is_shared: bool) -> None:
        self.is_shared = self._may_clash = is_shared

    def follow(self, beacon: Beacon) -> bool:
        """Returns whether the beacon gives leases here. A keeper that cannot see its marker is offered help first."""
        progress = beacon.progress
        is_unguarded = progress.is_unguarded and self._may_clash and self._can_swap_marker
        if is_unguarded and not self._is_offering:
            self._is_offering, path = True, [self._context.me.id, *beacon.path]
            self._context.outbox.ask(SwapMarker(beacon.bag, directory_of(progress.spec), "", "", path))
        is_assured = progress.HasField("assurance") and not is_unguarded
        if progress.era and is_assured:
            self.era = progress.era
        return is_assured

    def marker_swapped(self, news: MarkerNews) -> None:
        self._is_offering = False
        self._can_swap_marker &= not news.is_unusable

    def is_outdated(self, era: int) -> bool:
        """Whether the other side of a partition may have run a task since its run here began, in that era."""
        return era != self.era and self._may_clash
