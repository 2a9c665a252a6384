"""Who brings a blob to a site, when the agents' measurements of their links are off."""

import asyncio
from types import SimpleNamespace

import pytest

from bagflow_agent.daemon.relay import Relay
from bagflow_agent.daemon.sources import LARGE_BLOB_BYTES, Sources, Want
from bagflow_agent.storage.blobs import BlobStore
from bagflow_overlay.latency import RttFilter
from bagflow_proto.v1.relay_pb2 import FindBlob, Relayed

KEEPER, SITE = 9, (1, 2, 3)
FAR_S, NEAR_S = 0.04, 0.001


def true_rtt_s(one, other):
    return FAR_S if KEEPER in (one, other) else NEAR_S


def link_with(first_s, *later_s):
    rtt = RttFilter(first_s)
    for sample_s in later_s:
        rtt.add(sample_s)
    return SimpleNamespace(rtt=rtt, rtt_s=rtt.median_s)


class Member:
    """A relay and a store, linked in memory to all the others. Real links cannot be made to mismeasure."""

    def __init__(self, me, members, root, samples_s):
        self.me, self.members = me, members
        others = [other for other in (KEEPER, *SITE) if other != me]
        links = {other: link_with(*samples_s.get((me, other), [true_rtt_s(me, other)])) for other in others}
        node = SimpleNamespace(
            me=SimpleNamespace(id=me), overlay=SimpleNamespace(neighbours=links), path_to_keeper=lambda bag: [KEEPER]
        )
        driver = SimpleNamespace(node=node, now=asyncio.get_running_loop().time)
        self.blobs, self.relay = BlobStore(root / str(me), disposable=True), Relay(driver, self)
        self.sources = Sources(driver, self.blobs, self.relay)

    async def send_relayed(self, peer, message):
        copy = Relayed.FromString(message.SerializeToString())
        asyncio.get_running_loop().call_later(
            true_rtt_s(self.me, peer) / 2, self.members[peer].relay.receive, self.me, copy
        )

    async def choose(self, blob):
        self.sources.wants[blob.digest] = Want()
        return await self.sources.choose("bag", FindBlob(blob=blob), ())


MISMEASURED = {
    "nothing": {},
    "the far link of the lowest id": {(1, KEEPER): [3 * FAR_S]},
    "the far link of the highest id": {(3, KEEPER): [3 * FAR_S]},
    "two far links": {(2, KEEPER): [9 * FAR_S], (3, KEEPER): [3 * FAR_S]},
    "the near links of a busy agent": {(3, other): [NEAR_S, FAR_S, FAR_S] for other in (1, 2)},
}


@pytest.mark.parametrize("what", MISMEASURED)
async def test_one_agent_of_a_site_fetches_from_afar(tmp_path, what):
    members = {}
    members.update({me: Member(me, members, tmp_path, MISMEASURED[what]) for me in (KEEPER, *SITE)})
    blob = members[KEEPER].blobs.put(bytes(LARGE_BLOB_BYTES))
    paths = await asyncio.gather(*(members[me].choose(blob) for me in SITE))
    for member in members.values():
        await member.relay.close()
    assert [path[-1] for path in paths] == [KEEPER, 1, 1]
