"""Lets the shared directory decide between two keepers that cannot hear each other.

The marker holds one token, which can only be swapped by naming it. A keeper that has lost touch with another ledger, or
has taken over, gives no leases until it has swapped in a new tenure. Of a keeper and its copies, only one succeeds.
"""

from collections.abc import Sequence

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import MarkerNews, SwapMarker
from bagflow_agent.core.timing import LEASE_S, NEVER
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory
from bagflow_proto.v1.peer_pb2 import Errand, Letter

RENEW_S = 1.0
# The owner gives leases for this long after it asked for a swap that succeeded.
OWNED_S = 3.0
# By then the last lease that the owner gave has run out.
ABANDONED_S = OWNED_S + LEASE_S
# An agent that takes longer over an errand is given up, and another may offer.
ERRAND_S = 4.0


def directory_of(spec: BagSpec) -> Directory:
    return (spec.calls if spec.HasField("calls") else spec.command).directory


class Marker:
    """One agent's dealings with one bag's marker, whether it keeps the bag just now or not."""

    def __init__(self, context: Context, bag: str) -> None:
        self.tenure = 0  # this agent's, or that of the keeper whose heir it is
        # It changes when the marker is seized from a side that may have run any task. Paused runs must not go on then.
        self.era = 0
        self.is_barred = False
        self.is_unguarded = False  # neither this agent nor a helper can use the marker
        self.trouble = ""
        self._helper: Sequence[int] = ()  # the path to the agent that runs its errands
        self._context = context
        self._bag = bag
        self._is_contested = self._was_usable = self._has_seen_rival = False
        self._contests = self._contests_won = 0
        self._token = ""  # as last seen
        self._seen_since = self._asked_at = self._owned_until = -NEVER
        self._asked: tuple[SwapMarker, int, int] | None = None  # with the era and the contest that it would win
        self._renewals = 0
        self._is_adopting = False

    @property
    def is_owned(self) -> bool:
        return self._contests == self._contests_won and self._context.now < self._owned_until

    @property
    def allows_leases(self) -> bool:
        return not self._is_contested or self.is_unguarded or self.is_owned

    @property
    def wake_at(self) -> float:
        is_waiting = self._is_contested and not self.is_unguarded
        due_at = self._asked_at + (RENEW_S if self._asked is None else ERRAND_S)
        return due_at if is_waiting and due_at > self._context.now else NEVER

    def contest(self) -> None:
        """Another agent may be about to keep the bag too."""
        self._is_contested, self.is_unguarded, self._asked_at = True, False, -NEVER
        self._contests += 1

    def inherit(self, tenure: int, era: int) -> None:
        self.tenure, self.era = tenure, era or self.era
        self._owned_until = -NEVER
        self.is_barred = self._has_seen_rival = False

    def adopt(self, directory: Directory) -> None:
        """No other agent holds the bag, so a marker that is there was left behind, and is this agent's to remove."""
        self._is_adopting = True
        self._ask(SwapMarker(self._bag, directory, "", ""), self.era)

    def forget_rival(self) -> None:
        self._has_seen_rival = False

    def step(self, directory: Directory, may_have_missed_all: bool) -> None:
        """`may_have_missed_all` says that another keeper had time to come, end the bag and remove its marker."""
        now = self._context.now
        if self._helper and self._asked is not None and self._asked_at + ERRAND_S <= now:
            self._lose_helper()
        if not self._is_contested or self.is_unguarded or self._asked is not None or now < self._asked_at + RENEW_S:
            return
        era = self.era
        if not self._token:
            # A rival removes its marker when it has finished the bag, and then there is nothing left to run.
            may_swap = not self._has_seen_rival
            if may_have_missed_all or (self.tenure and self._owned_until <= now):
                era = self._context.new_ticket()
        elif not (may_swap := _tenure_of(self._token) == self.tenure):
            may_swap, era = self._seen_since + ABANDONED_S <= now, self._context.new_ticket()
        is_renewal = self._contests == self._contests_won and not self.is_barred and self.tenure
        self._renewals += 1
        token = f"{self.tenure if is_renewal else self._context.new_ticket()}.{self._renewals}"
        self._ask(SwapMarker(self._bag, directory, self._token, token if may_swap else self._token), era)

    def remove(self, directory: Directory) -> None:
        """The bag has ended. If it is retried, the contest goes on."""
        if self._asked is None:
            if _tenure_of(self._token) == self.tenure:
                self._ask(SwapMarker(self._bag, directory, self._token, ""), self.era)
            self.inherit(0, self.era)
            self._token, self._asked_at = "", -NEVER

    def errand_done(self, path_back: Sequence[int], errand: Errand) -> None:
        if self.is_unguarded and not errand.trouble:
            self._helper, self.is_unguarded, self._asked_at = path_back, False, -NEVER
        elif self._asked is not None and path_back[-1:] == self._helper[-1:]:
            swap = self._asked[0]
            if errand.is_unusable:
                self._lose_helper()
            elif (errand.old, errand.new) == (swap.old, swap.new):
                self.swapped(MarkerNews(errand.token, errand.trouble))

    def swapped(self, news: MarkerNews) -> None:
        if self._asked is None:
            return
        (swap, era, contest), self._asked = self._asked, None
        if self._is_adopting:
            self._is_adopting, self._asked_at = False, -NEVER
            if news.token:
                self._token, self.tenure = news.token, _tenure_of(news.token)
                self.contest()
            return
        if swap.old and not swap.new:
            return
        self.is_unguarded = news.is_unusable and not self._was_usable
        self.trouble = "" if self.is_unguarded else news.trouble
        if news.trouble:
            self.is_barred = not self.is_unguarded and not self.is_owned
            return
        self._was_usable |= not self._helper
        if news.token != self._token:
            self._token, self._seen_since = news.token, self._context.now
        if news.token == swap.new != swap.old:
            self.tenure, self.era, self._contests_won = _tenure_of(news.token), era, contest
            self._owned_until = self._asked_at + OWNED_S
            self.is_barred = self._has_seen_rival = False
            if contest != self._contests:
                self._asked_at = -NEVER
        elif news.token and _tenure_of(news.token) != self.tenure:
            self.tenure, self._owned_until = 0, -NEVER
            self.is_barred = self._has_seen_rival = True
        elif news.token != swap.old:
            self._asked_at = -NEVER

    def _ask(self, swap: SwapMarker, era: int) -> None:
        self._asked, self._asked_at = (swap, era, self._contests), self._context.now
        if self._helper:
            errand = Errand(directory=swap.directory, old=swap.old, new=swap.new)
            self._context.outbox.post(Letter(bag=self._bag, path=self._helper, errand=errand))
        else:
            self._context.outbox.ask(swap)

    def _lose_helper(self) -> None:
        self._helper, self._asked, self._owned_until = (), None, -NEVER
        self.is_unguarded, self.is_barred = True, False


def _tenure_of(token: str) -> int:
    return int(token.partition(".")[0]) if token else -1
