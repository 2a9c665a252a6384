"""An agent deletes the values of a client that has gone, and no others."""

import asyncio
from types import SimpleNamespace

from bagflow_agent.daemon.store import values
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.calls.values import bag_of
from bagflow_proto.v1.client_pb2 import BAG_STATE_INCOMPLETE, BAG_STATE_RUNNING, BagStatus
from bagflow_proto.v1.relay_pb2 import Answer, Finding, Holdings
from support.harness import PATIENCE_S

STATES = {"suspended": BAG_STATE_RUNNING, "killed": BAG_STATE_INCOMPLETE, "closing": BAG_STATE_INCOMPLETE}


async def survey(question):
    if question.HasField("find_home"):
        return Answer(findings=[Finding()] if question.find_home.bag == "closing" else [])
    state = STATES.get(question.list_bags.id_or_name)
    return Answer(findings=[Finding(holdings=Holdings(bags=[BagStatus(state=state)] if state else []))])


async def test_values_stay_while_their_client_is_there_even_if_it_is_suspended(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_LOOK_FOR_CLIENTS_S", 0.001)
    monkeypatch.setattr(values, "_ABANDONED_S", 0.01)
    for bag in (*STATES, "forgotten"):
        (tmp_path / "value").write_bytes(b"value")
        BlobStore(tmp_path / "blobs").adopt_value(tmp_path / "value", bag)
    restarted = BlobStore(tmp_path / "blobs")
    restarted.take_stock()
    holder = values.MeshValues(None, SimpleNamespace(survey=survey), SimpleNamespace(blobs=restarted))
    async with asyncio.timeout(PATIENCE_S):
        while len(restarted.values) > 2:
            await asyncio.sleep(0.01)
    await holder.close()
    assert sorted(bag_of(blob.digest) for blob in restarted.listing()) == ["closing", "suspended"]
