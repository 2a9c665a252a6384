"""Lets the shared directory decide between two keepers that cannot hear each other.

The marker holds one token, which can only be swapped by naming it. A keeper that has taken over, or has lost touch with
another ledger, gives no leases until it has swapped in a token with a new tenure. Of a keeper and its copies, which
all know the old tenure, only one succeeds. A keeper that does not share the directory has a holder swap as its proxy.

A bag that waits in line may have its turn long after the other side has run it and removed the marker. So both sides
put down a placeholder, a token that any keeper may swap. A keeper that finds its placeholder gone has lost the bag.
"""

from collections.abc import Sequence

from bagflow_agent.core.effects import MarkerNews, SwapMarker
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.issues import directory_of
from bagflow_agent.core.log.news import is_blocked
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_proto.v1.peer_pb2 import Letter, MarkerSwap, Progress

# The owner swaps in a new token this often, which shows rivals that it lives.
RENEW_S = 1.0
# The owner gives leases for this long after it asked for a swap that succeeded.
OWNED_S = 3.0
# A marker that has not changed for this long may be seized, since its owner's last lease has ended.
ABANDONED_S = OWNED_S + LEASE_S
# A proxy that takes longer over a swap is given up, and another agent may offer to be the proxy.
PROXY_S = 4.0
_PLACEHOLDER = "0."  # how such a token begins
BARRED = (
    "has lost touch with agents that have taken over the bag's directory, and waits for them; "
    "if they have finished and are gone for good, `bagflow retry` runs the rest again"
)


def swap_as_proxy(context: Context, bag: str, path_back: Sequence[int], request: MarkerSwap) -> None:
    context.outbox.ask(SwapMarker(bag, request.directory, request.old, request.new, path_back))


def reply_as_proxy(context: Context, swap: SwapMarker, news: MarkerNews) -> None:
    reply = MarkerSwap(old=swap.old, new=swap.new, token=news.token, trouble=news.trouble, is_unusable=news.is_unusable)
    context.outbox.post(Letter(bag=swap.bag, path=swap.path_back, swap_reply=reply))


class Marker:
    """One agent's dealings with one bag's marker, whether it keeps the bag just now or not."""

    def __init__(self, context: Context, replica: Replica) -> None:
        self.tenure = 0  # this agent's, or that of the keeper that has chosen it as a copy
        # The era changes when the marker is seized from a side that may have run any task. Paused runs then restart.
        self.era = 0
        self.is_barred = False  # a rival owns the marker, or it cannot be written
        self.is_unguarded = False  # neither this agent nor a proxy can use the marker
        self._trouble = ""
        self._proxy: Sequence[int] = ()  # the path to the proxy
        self._context = context
        self._replica = replica
        self._was_usable = self._has_seen_rival = False
        self._contests = self._contests_won = self._contests_in_line = 0
        self._token = ""  # as last seen
        self._seen_since = self._asked_at = self._owned_until = self._merged_at = -NEVER
        self._asked: tuple[SwapMarker, int, int] | None = None  # with the era and the contest that success would win
        self._renewals = 0
        self._is_adopting = self._is_placing = False

    @property
    def is_owned(self) -> bool:
        return self._contests == self._contests_won and self._context.now < self._owned_until

    @property
    def allows_leases(self) -> bool:
        return not self._contests or self.is_unguarded or self.is_owned

    @property
    def wake_at(self) -> float:
        is_waiting = self._contests and not self.is_unguarded
        due_at = self._asked_at + (RENEW_S if self._asked is None else PROXY_S)
        return due_at if is_waiting and due_at > self._context.now else NEVER

    def tell(self, progress: Progress) -> None:
        progress.tenure, progress.era, progress.is_unguarded = self.tenure, self.era, self.is_unguarded
        if self.is_barred:
            trouble = self._trouble
            progress.barred = f"cannot write the bag's marker in its directory: {trouble}" if trouble else BARRED

    def contest(self) -> None:
        """Another agent may be about to keep the bag too."""
        self.is_unguarded, self._asked_at = False, -NEVER
        self._contests += 1

    def inherit(self, tenure: int, era: int) -> None:
        self.tenure, self.era = tenure, era or self.era
        self._owned_until = -NEVER
        self.is_barred = self._has_seen_rival = False

    def adopt(self) -> None:
        """No other agent has the bag, so any marker in its directory was left behind, and now belongs to this agent."""
        self._is_adopting = True
        self._ask("", "", self.era)

    def forget_rival(self) -> None:
        self._has_seen_rival = False
        self._forget_placeholder()

    def note_merge(self) -> None:
        """Another keeper's entries have arrived, so this agent knows what a rival that has ended the bag ran."""
        if self._has_seen_rival:
            self._merged_at = self._context.now
        self._forget_placeholder()

    def step_idle(self) -> None:
        """The bag has ended, or has not had its turn."""
        state = self._replica.state
        if not state.active:
            self.remove()
        elif self._contests != self._contests_in_line and self._asked is None and not is_blocked(state):
            self._contests_in_line = self._contests
            if not self._token and not self._has_seen_rival:
                # With no partition in sight it only looks, since a cancelled bag's placeholder must be removed.
                is_needed = self._context.reach.last_silence_at > -NEVER
                self._is_placing = True
                self._ask("", f"{_PLACEHOLDER}{self._context.new_ticket()}" if is_needed else "", self.era)

    def step(self, may_have_missed_all: bool) -> None:
        """`may_have_missed_all` says that another keeper had time to come, end the bag and remove its marker."""
        now = self._context.now
        if self._proxy and self._asked is not None and self._asked_at + PROXY_S <= now:
            self._lose_proxy()
        if not self._contests or self.is_unguarded or self._asked is not None or now < self._asked_at + RENEW_S:
            return
        era = self.era
        if not self._token:
            # A rival removes its marker when it has ended the bag. Only its entries can tell what is left to run.
            may_swap = not self._has_seen_rival or now < self._merged_at + ABANDONED_S
            if (
                may_have_missed_all
                or (self.is_barred and not self._trouble)
                or (self.tenure and self._owned_until <= now)
            ):
                era = self._context.new_ticket()
        elif not (may_swap := self._is_own(self._token)):
            may_swap, era = self._seen_since + ABANDONED_S <= now, self._context.new_ticket()
        # A contest is won only with a new tenure, which shuts out the others who know the old one.
        is_renewal = self._contests == self._contests_won and not self.is_barred and self.tenure
        self._renewals += 1
        token = f"{self.tenure if is_renewal else self._context.new_ticket()}.{self._renewals}"
        self._ask(self._token, token if may_swap else self._token, era)

    def remove(self) -> None:
        """The bag has ended. If it is retried, the keeper must win the marker again."""
        if self._asked is None:
            if self._is_own(self._token):
                self._ask(self._token, "", self.era)
            self.inherit(0, self.era)
            self._token, self._asked_at = "", -NEVER

    def proxy_replied(self, path_back: Sequence[int], reply: MarkerSwap) -> None:
        """A reply that nobody asked for is an offer to be the proxy."""
        if self.is_unguarded and not reply.trouble:
            self._proxy, self.is_unguarded, self._asked_at = path_back, False, -NEVER
        elif self._asked is not None and path_back[-1:] == self._proxy[-1:]:
            swap = self._asked[0]
            if reply.is_unusable:
                self._lose_proxy()
            elif (reply.old, reply.new) == (swap.old, swap.new):
                self.swapped(MarkerNews(reply.token, reply.trouble))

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
        if self._is_placing:
            self._is_placing, self._asked_at = False, -NEVER
            self._token, self._seen_since = news.token, self._context.now
            self._has_seen_rival = bool(news.token) and not self._is_own(news.token)
            return
        if swap.old and not swap.new:  # a removal
            return
        self.is_unguarded = news.is_unusable and not self._was_usable
        self._trouble = "" if self.is_unguarded else news.trouble
        if news.trouble:
            self.is_barred = not self.is_unguarded and not self.is_owned
            return
        self._was_usable |= not self._proxy
        if news.token != self._token:
            self._token, self._seen_since = news.token, self._context.now
        if news.token == swap.new != swap.old:  # the swap succeeded
            self.tenure, self.era, self._contests_won = _tenure_of(news.token), era, contest
            self._owned_until = self._asked_at + OWNED_S
            self.is_barred = self._has_seen_rival = False
            if contest != self._contests:
                self._asked_at = -NEVER
        elif not self._is_own(news.token) and (news.token or swap.old.startswith(_PLACEHOLDER)):
            # A rival has the marker, or has had it and ended the bag.
            self.tenure, self._owned_until = 0, -NEVER
            self.is_barred = self._has_seen_rival = True
        elif news.token != swap.old:  # the token was out of date, so try again at once
            self._asked_at = -NEVER

    def check_invariants(self) -> None:
        if self.is_owned:
            ensure(self.tenure and not self.is_barred, "the marker is owned without a right to it", self._replica.bag)

    def _is_own(self, token: str) -> bool:
        return _tenure_of(token) == self.tenure or token.startswith(_PLACEHOLDER)

    def _forget_placeholder(self) -> None:
        """Its absence would tell nothing any more."""
        if self._token.startswith(_PLACEHOLDER):
            self._token, self._contests_in_line = "", 0

    def _ask(self, old: str, new: str, era: int) -> None:
        swap = SwapMarker(self._replica.bag, directory_of(self._replica.state.spec), old, new)
        self._asked, self._asked_at = (swap, era, self._contests), self._context.now
        if self._proxy:
            request = MarkerSwap(directory=swap.directory, old=old, new=new)
            self._context.outbox.post(Letter(bag=swap.bag, path=self._proxy, swap_request=request))
        else:
            self._context.outbox.ask(swap)

    def _lose_proxy(self) -> None:
        self._proxy, self._asked, self._owned_until = (), None, -NEVER
        self.is_unguarded, self.is_barred = True, False


def _tenure_of(token: str) -> int:
    return int(token.partition(".")[0]) if token else -1
