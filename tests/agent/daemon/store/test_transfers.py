"""Relays, transfers and collectors of several agents in one process, over links that a test can break."""

import asyncio
import hashlib
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from bagflow_agent.daemon.net import relay as relay_module
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store import collector as collector_module
from bagflow_agent.daemon.store import fetcher as fetcher_module
from bagflow_agent.daemon.store import transfers as transfers_module
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.fetcher import Fetcher
from bagflow_agent.daemon.store.sources import Sources
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_agent.storage.blobs import BlobStore, PartialBlob
from bagflow_overlay.latency import RttFilter
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob
from bagflow_proto.v1.client_pb2 import Failure, Nothing, Peer, PutBlob
from bagflow_proto.v1.relay_pb2 import Finding, Question, Relayed

NEAR_S, FAR_S = 0.001, 0.04


class Station:
    """Stands in for an agent's node and links."""

    def __init__(self, network, number, root):
        self.network, self.number = network, number
        self.me = AgentInfo(id=number, name=f"a{number}")
        self.overlay = SimpleNamespace(neighbours={})
        self.overdue_outputs = set
        self.busy = self.is_frozen = False
        self.needed, self.in_ledger, self.forgotten = set(), set(), set()
        self.blobs = BlobStore(root / str(number))
        self.in_transit = []
        self.relay = Relay(self, self.send_relayed, lambda topic: handlers.get(topic))
        self.collector = BlobCollector(self, Steps(), self.blobs, self._unreferenced, lambda: self.in_transit)
        sources = Sources(self, self.blobs, self.relay)
        self.transfers = Transfers(self, self.blobs, self.relay, sources, self.collector)
        handlers = {"describe": self._describe, "find_blob": sources.answer, "get_blob": self.transfers.answer}

    def path_to_keeper(self, bag):
        return None

    def transferred(self, link, size_bytes, seconds):
        pass

    def is_forgotten(self, bag):
        return bag in self.forgotten

    def needed_blobs(self):
        return set(self.needed)

    async def _describe(self, question):
        return Finding(peer=Peer(agent=self.me))

    async def _unreferenced(self, digests):
        return [digest for digest in digests if digest not in self.in_ledger]

    async def send_relayed(self, peer, message):
        if peer not in self.overlay.neighbours:
            raise ConnectionError
        delay_s = self.overlay.neighbours[peer].rtt_s / 2
        asyncio.get_running_loop().call_later(
            delay_s, self.network[peer].deliver, self.number, message.SerializeToString()
        )

    def deliver(self, peer, packed):
        if peer in self.overlay.neighbours and not self.is_frozen:
            self.network.carried[self.overlay.neighbours[peer].rtt_s] += len(packed)
            self.relay.receive(peer, Relayed.FromString(packed))
            self.network.after_delivery()

    async def upload(self, data):
        blob = Blob(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
        assert await self.transfers.put(PutBlob(blob=blob, data=data)) == len(data)
        return blob


class Network(dict):
    def __init__(self, root):
        self.root = root
        self.carried = Counter()  # bytes, by the round trip of the link
        self.after_delivery = lambda: None

    def __missing__(self, number):
        return self.setdefault(number, Station(self, number, self.root))

    def link(self, pairs, rtt_s=NEAR_S):
        for pair in pairs:
            for one, other in itertools.permutations(pair):
                self[one].overlay.neighbours[other] = SimpleNamespace(rtt_s=rtt_s, rtt=RttFilter(rtt_s))

    def mismeasure(self, one, other, first_s, *later_s):
        link = self[one].overlay.neighbours[other]
        link.rtt = RttFilter(first_s)
        for sample_s in later_s:
            link.rtt.add(sample_s)

    def cut(self, *pair):
        for one, other in itertools.permutations(pair):
            if self[one].overlay.neighbours.pop(other, None):
                self[one].relay.link_down(other)


@pytest.fixture
async def network(tmp_path):
    network = Network(tmp_path)
    yield network
    for station in network.values():
        for part in (station.relay, station.transfers, station.collector):
            await part.close()


def noise(size_bytes, seed=0):
    return random.Random(seed).randbytes(size_bytes)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_survey_hears_every_agent_once_with_a_path_that_leads_to_it(network):
    rng = random.Random(1)
    network.link([*itertools.pairwise(range(1, 41)), *(rng.sample(range(1, 41), 2) for _ in range(50))])
    answer = await network[1].relay.survey(Question(describe=Nothing()))
    assert not answer.partial
    assert sorted(finding.peer.agent.id for finding in answer.findings) == list(range(1, 41))
    for finding in answer.findings:
        assert finding.rtt_s == pytest.approx(NEAR_S * len(finding.path))
        assert (await network[1].relay.ask(finding.path, Question(describe=Nothing()))).peer == finding.peer


async def test_a_survey_ends_without_a_frozen_agent_and_says_so(network, monkeypatch):
    monkeypatch.setattr(relay_module, "SURVEY_BUDGET_S", 2.0)
    network.link([(1, 2), (1, 3), (3, 4)])
    network[2].is_frozen = True
    answer = await network[1].relay.survey(Question(describe=Nothing()))
    assert answer.partial
    assert sorted(finding.peer.agent.id for finding in answer.findings) == [1, 3, 4]


async def test_a_question_fails_as_soon_as_a_link_on_its_path_goes_down(network):
    network.link(itertools.pairwise(range(1, 5)))
    network[4].is_frozen = True
    asking = asyncio.create_task(network[1].relay.ask([2, 3, 4], Question(describe=Nothing())))
    await asyncio.sleep(0.05)
    network.cut(3, 4)
    with pytest.raises(Failed) as caught:
        await asyncio.wait_for(asking, 30)
    assert caught.value.kind == Failure.KIND_UNAVAILABLE


async def test_a_question_from_a_later_release_is_refused(network):
    network.link([(1, 2)])
    with pytest.raises(Failed, match="a2 is of an older release"):
        await network[1].relay.ask([2], Question())


@pytest.mark.parametrize("size_bytes", [0, 10, 5 * MIB + 1])
async def test_a_blob_comes_once_through_relays_that_keep_none_of_it(network, size_bytes):
    network.link(itertools.pairwise(range(1, 5)))
    blob = await network[4].upload(noise(size_bytes))
    await asyncio.gather(*(network[1].transfers.fetch("b", [blob, blob]) for _ in range(3)))
    assert network[1].blobs.path(blob.digest).read_bytes() == noise(size_bytes)
    assert network[1].transfers.fetched_bytes == size_bytes
    assert not network[2].blobs.has(blob.digest)


async def test_a_broken_transfer_resumes_from_another_source(network):
    network.link([(1, 2)])
    network.link([(1, 3)], FAR_S)
    blob = await network[2].upload(noise(8 * MIB))
    await network[3].upload(noise(8 * MIB))
    network.after_delivery = lambda: network[1].transfers.fetched_bytes > MIB and network.cut(1, 2)
    await network[1].transfers.fetch("b", [blob])
    assert network[1].blobs.has(blob.digest)
    assert network[1].transfers.fetched_bytes == 8 * MIB
    assert 0 < network.carried[FAR_S] < 7.1 * MIB


async def test_a_source_whose_copy_is_damaged_is_passed_over(network):
    network.link([(1, 2)])
    network.link([(1, 3)], FAR_S)
    blob = await network[2].upload(noise(300 * KIB))
    await network[3].upload(noise(300 * KIB))
    network[2].blobs.path(blob.digest).chmod(0o600)
    network[2].blobs.path(blob.digest).write_bytes(bytes(300 * KIB))
    await network[1].transfers.fetch("b", [blob])
    assert network[1].blobs.path(blob.digest).read_bytes() == noise(300 * KIB)


async def test_a_blob_that_nobody_has_is_an_error(network):
    network.link([(1, 2)])
    with pytest.raises(LookupError, match="no agent in reach has it"):
        await network[1].transfers.fetch("b", [Blob(digest=bytes(32), size_bytes=5)])


async def test_an_input_counts_as_missing_only_once_the_keeper_is_in_reach(network, monkeypatch):
    monkeypatch.setattr(transfers_module, "_PAUSES_S", (0.0,))
    monkeypatch.setattr(fetcher_module, "KEEPER_POLL_S", 0.001)
    worker, looks = network[1], []
    worker.spec_of = lambda bag: BagSpec(id=bag)
    worker.path_to_keeper = lambda bag: looks.append(bag) or list(worker.overlay.neighbours) or None
    fetcher = Fetcher(worker, Steps(), worker.transfers, worker.collector, health=None)
    blobs = [await network[2].upload(b"input"), Blob(digest=bytes(32), size_bytes=5)]
    kept, lost = (asyncio.create_task(fetcher.fetch_inputs("b", [blob])) for blob in blobs)
    await until(lambda: len(looks) > 20 or kept.done())
    assert not (kept.done() or lost.done())
    network.link([(1, 2)])
    await kept
    assert worker.blobs.has(blobs[0].digest)
    with pytest.raises(LookupError, match="no agent in reach has it"):
        await lost


async def test_blobs_that_nobody_has_hold_up_no_other(network, monkeypatch):
    monkeypatch.setattr(transfers_module, "_PAUSES_S", (0.0, 3600.0))
    network.link([(1, 2)])
    blob = await network[2].upload(b"here")
    lost = [Blob(digest=noise(32, seed), size_bytes=5) for seed in range(300)]
    searching = asyncio.create_task(network[1].transfers.fetch("b", lost))
    await asyncio.sleep(0)
    await network[1].transfers.fetch("b", [blob])
    assert not searching.done()
    searching.cancel()


def two_sites(network):
    """Agents 5 to 10 form a ring, and each of them has a far link of its own."""
    site = range(5, 11)
    network.link([*itertools.combinations(range(1, 5), 2), *itertools.pairwise([*site, 5])])
    network.link([(1 + number % 4, number) for number in site], FAR_S)
    return site


@pytest.mark.parametrize("spread_s", [0, 0.02, 0.05, 0.2])
async def test_a_blob_that_a_whole_site_wants_crosses_to_it_once(network, spread_s):
    site, rng = two_sites(network), random.Random(3)
    blob = await network[1].upload(noise(4 * MIB))

    async def fetch(number):
        await asyncio.sleep(rng.random() * spread_s)
        await network[number].transfers.fetch("b", [blob], hint=[1 + number % 4, 1] if number % 4 else [1])

    await asyncio.gather(*map(fetch, site))
    assert all(network[number].blobs.has(blob.digest) for number in site)
    assert network.carried[FAR_S] < 1.1 * blob.size_bytes


async def fetch_together(network, site, blob):
    await asyncio.gather(*(network[number].transfers.fetch("b", [blob]) for number in site))


MISMEASURED = {
    "the far link of the lowest id": {(1, 9): [3 * FAR_S]},
    "the far link of the highest id": {(3, 9): [3 * FAR_S]},
    "two far links": {(2, 9): [9 * FAR_S], (3, 9): [3 * FAR_S]},
    "the near links of a busy agent": {(3, other): [NEAR_S, FAR_S, FAR_S] for other in (1, 2)},
}


@pytest.mark.parametrize("what", MISMEASURED)
async def test_a_blob_crosses_once_though_links_seem_longer_than_they_are(network, what):
    network.link(itertools.combinations((1, 2, 3), 2))
    network.link([(1, 9), (2, 9), (3, 9)], FAR_S)
    for pair, samples_s in MISMEASURED[what].items():
        network.mismeasure(*pair, *samples_s)
    blob = await network[9].upload(noise(MIB))
    await fetch_together(network, (1, 2, 3), blob)
    assert network.carried[FAR_S] < 1.1 * blob.size_bytes


@pytest.mark.parametrize("far_hops", [2, 3])
async def test_a_blob_crosses_once_from_several_far_links_away(network, far_hops):
    way = range(3, 4 + far_hops)
    network.link(itertools.combinations((1, 2, 3), 2))
    network.link(itertools.pairwise(way), FAR_S)
    blob = await network[way[-1]].upload(noise(MIB))
    await fetch_together(network, (1, 2, 3), blob)
    assert network.carried[FAR_S] < 1.1 * far_hops * blob.size_bytes


async def test_followers_carry_on_when_their_leader_is_lost(network):
    site = two_sites(network)
    blob = await network[1].upload(noise(4 * MIB))

    def isolate_the_leader():
        if network[6].transfers.fetched_bytes > 256 * KIB:
            for peer in list(network[5].overlay.neighbours):
                network.cut(5, peer)

    network.after_delivery = isolate_the_leader
    fetches = [network[number].transfers.fetch("b", [blob]) for number in site]
    outcomes = await asyncio.gather(*fetches, return_exceptions=True)
    assert outcomes[1:] == [None] * 5
    assert network.carried[FAR_S] < 2 * blob.size_bytes


async def test_two_uploads_of_one_blob_may_interleave(network):
    data = noise(100)
    blob = Blob(digest=hashlib.sha256(data).digest(), size_bytes=100)
    pieces = [(0, 0), (0, 30), (60, 100), (0, 50), (30, 60), (50, 100), (0, 0)]
    puts = [PutBlob(blob=blob, offset=start, data=data[start:end]) for start, end in pieces]
    assert await asyncio.gather(*map(network[1].transfers.put, puts)) == [0, 30, 30, 50, 60, 100, 100]


async def test_the_cache_evicts_the_least_recently_used_input_that_nothing_needs(network):
    station = network[1]
    stored, needed, reused, stale, recent = [await station.upload(noise(1000, seed)) for seed in range(5)]
    station.collector.cache([stored, needed, reused, stale, recent])
    station.in_ledger.add(stored.digest)
    station.needed.add(needed.digest)
    await station.transfers.fetch("b", [reused])
    station.collector.limit_bytes = 2500
    await until(lambda: not station.blobs.has(stale.digest))
    assert {blob.digest for blob in station.blobs.listing()} == {
        blob.digest for blob in (stored, needed, reused, recent)
    }


async def test_the_output_of_a_held_result_stays_though_another_task_printed_the_same(network):
    station = network[1]
    held, other = station.blobs.put(b"1"), station.blobs.put(b"2")
    station.in_transit = [held]
    await station.collector.discard({"b"}, [held.digest, other.digest])
    await until(lambda: not station.blobs.has(other.digest))
    assert station.blobs.has(held.digest)


async def test_an_output_goes_once_it_is_unneeded_but_not_before_it_is_reported(network):
    station = network[1]
    station.busy = True
    cached = await station.upload(b"input")
    unreported, delivered, stored, fetched = (station.blobs.put(data) for data in (b"1", b"2", b"3", b"4"))
    network.link([(1, 2)])
    station.needed = {delivered.digest, stored.digest, fetched.digest}
    await network[2].transfers.fetch("b", [fetched])
    station.needed.remove(fetched.digest)
    await until(lambda: not station.blobs.has(fetched.digest))
    station.needed, station.in_ledger = set(), {stored.digest}
    await until(lambda: not station.blobs.has(delivered.digest))
    assert all(station.blobs.has(blob.digest) for blob in (cached, unreported, stored))
    station.in_ledger.clear()
    await station.collector.discard({"b"}, [stored.digest])
    assert not station.blobs.has(stored.digest)


async def test_only_a_cached_blob_outlasts_its_use_or_its_agent(network, monkeypatch):
    monkeypatch.setattr(collector_module, "_HOLD_S", 0.1)
    monkeypatch.setattr(collector_module, "_RECLAIM_WITHIN_S", 0.1)
    earlier = BlobStore(network.root / "1")
    left, left_cached = earlier.put(b"1"), earlier.put(b"2")
    earlier.allow_caching(left_cached.digest)
    station = network[1]
    unnamed, of_bag = await station.upload(b"3"), await station.upload(b"4")
    half = Blob(digest=b"h" * 32, size_bytes=10)
    PartialBlob(station.blobs, half).write(b"12345")
    for blob in (of_bag, half):
        station.collector.drop_with("b", blob)
    await until(lambda: not station.blobs.has(left.digest) and not station.blobs.has(unnamed.digest))
    assert station.blobs.has(of_bag.digest)
    station.forgotten.add("b")
    await until(lambda: not station.blobs.has(of_bag.digest))
    assert [path.name for path in station.blobs.root.rglob("*") if path.is_file()] == [left_cached.digest.hex()]
