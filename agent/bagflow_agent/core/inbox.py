"""Takes each part of a neighbour's frame, and each letter, to the part of the node that deals with it."""

from dataclasses import dataclass

from bagflow_agent.core.checks import check_frame
from bagflow_agent.core.keeping.stored.stored_bags import StoredBags
from bagflow_agent.core.keeping.term.marker import swap_as_proxy
from bagflow_agent.core.locality.adverts import Adverts
from bagflow_agent.core.pipelines.pipelines import Pipelines
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.workload.workload import Workload
from bagflow_common.errors import BadMessage
from bagflow_proto.v1.peer_pb2 import Frame, Letter


@dataclass(slots=True)
class Inbox:
    """Where everything that other agents say enters the node. It has no state of its own."""

    _context: Context
    _routes: Routes
    _adverts: Adverts
    _stored_bags: StoredBags
    _workload: Workload
    _pipelines: Pipelines

    def receive(self, peer: int, frame: Frame) -> None:
        """Raises BadMessage if the frame is malformed."""
        me, overlay, workload, now = self._context.me, self._context.overlay, self._workload, self._context.now
        try:
            check_frame(frame, me.id, peer)
            for beacon in frame.beacons:
                if self._routes.receive(peer, beacon, (overlay.estimate_rtt_s(peer) or 0.0) / 2):
                    self._spread_news(beacon.bag)
            for news in frame.stock:
                self._adverts.receive(peer, news)
            for handover in frame.handovers:
                workload.handovers.receive(peer, workload.holdings.get(handover.bag), handover)
            for bag_load in frame.loads:
                if (holding := workload.holdings.get(bag_load.bag)) is not None:
                    holding.balancer.heard(peer, bag_load.load, now)
                    holding.affinity.set_sharing(peer, bag_load.shares_directory)
            for message in frame.overlay:
                overlay.receive(peer, message, now)
            if frame.resting or frame.inventories or frame.inventory_replies:
                self._stored_bags.quiet.receive(peer, frame)
            if frame.catalogue_digests:
                self._routes.receive_digests(peer, frame.catalogue_digests)
        except ValueError as error:
            raise BadMessage(str(error)) from error
        if frame.handovers_taken:
            workload.handovers.end_transits(peer, frame.handovers_taken)
        for report in frame.reports:
            workload.receive_report(report)
        for bag in frame.specs_wanted:
            self._routes.resend_spec(peer, bag)
        for seek in frame.seeks:
            if (keeper := self._stored_bags.keepers.get(seek.bag)) is not None:
                keeper.beacon_soon()
                self._routes.publish(seek.bag)
            else:
                self._stored_bags.rouse(seek.bag)
                self._routes.receive_seek(peer, seek)
        for call in frame.roll_calls:
            self._pipelines.receive_roll_call(call)
        for query in frame.room_queries:
            workload.wake_gangs().receive_query(query)
        for letter in frame.letters:
            if letter.path[-1] == me.id:
                self.read(letter)
            else:
                self._context.outbox.post(letter)

    def read(self, letter: Letter) -> None:
        path_back = list(letter.path)[::-1]
        if letter.HasField("sync"):
            self._stored_bags.receive_sync(letter.bag, path_back, letter.sync)
        elif letter.HasField("step_mail"):
            self._pipelines.receive(path_back, letter.step_mail)
        elif letter.HasField("activity"):
            self._stored_bags.receive_activity(letter.bag, letter.activity)
        elif letter.HasField("swap_request"):
            swap_as_proxy(self._context, letter.bag, path_back, letter.swap_request)
        elif letter.HasField("swap_reply"):
            self._stored_bags.proxy_replied(letter.bag, path_back, letter.swap_reply)
        elif letter.HasField("lacks_slot"):
            self._stored_bags.roles.admission.lacks_slot(letter.bag)
        elif letter.HasField("gang_message"):
            self._workload.wake_gangs().receive(letter)
        elif letter.HasField("health"):
            self._workload.health.receive(letter)
        elif letter.HasField("streak"):
            if (keeper := self._stored_bags.keepers.get(letter.bag)) is not None:
                keeper.health.rulings.receive(path_back, letter.streak)
        elif letter.HasField("permit_reply"):
            self._workload.permitted(letter.permit_reply)
        elif (keeper := self._stored_bags.keepers.get(letter.bag)) is not None:
            keeper.receive_permit_request(path_back, letter.permit_request)

    def _spread_news(self, bag: str) -> None:
        route = self._routes.catalogue[bag]
        if (holding := self._workload.holdings.get(bag)) is not None:
            holding.view.learn_issues(route.beacon.progress)  # even from a rival keeper that is about to be outbid
        self._stored_bags.heard(route)
        self._pipelines.heard(route)
        if bag not in self._stored_bags.keepers:
            self._workload.heard(route)
