"""Every request of client.proto, through agents that keep the bag and agents that do not."""

import asyncio
import contextlib
import random

import pytest
from pyroaring import BitMap

from bagflow.errors import InputError, NotFoundError
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import KIB, MAX_SPEC_BYTES, MAX_TASK_BYTES, MIB
from bagflow_proto.v1 import bag_pb2, client_pb2
from bagflow_proto.v1.bag_pb2 import Blob, Command, Data, Directory, File, Needs, Result, Seal, Task
from bagflow_proto.v1.client_pb2 import Append, PutBlob
from support.requests import connect, eventually, lines, shell_bag

NOWHERE = Needs(labels={"site": "nowhere"})


@pytest.fixture
async def callers(standing_mesh):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(connect(standing_mesh, agent)) for agent in standing_mesh.agents]


async def test_any_agent_answers_for_a_bag_until_it_is_forgotten(callers):
    here, there, yonder = callers
    bag = await here.submit("echo one", "exit 3", "echo three", name="any-agent")
    news, results = await there.finish(bag)
    assert (news.status.keeper, news.status.succeeded, news.status.failed) == ("a1", 2, 1)
    assert sorted((result.task, result.exit_code) for result in results) == [(1, 0), (2, 3), (3, 0)]
    assert await yonder.outputs(bag) == [b"one\n", b"", b"three\n"]
    assert [row.task.number for row in await yonder.rows(bag, first=2, last=2)] == [2]
    assert [(status.bag, status.spec.name) for status in await there.bags("any-agent")] == [(bag, "any-agent")]
    for caller in (there, yonder):
        assert (await caller.ask(bag, forget={})).HasField("done")
    for caller in callers:
        assert bag not in [status.bag for status in await caller.bags()]
        with pytest.raises(NotFoundError, match="forgotten"):
            await caller.rows(bag)


async def test_a_repeated_submission_through_another_agent_makes_no_second_bag(callers, tmp_path):
    spec = shell_bag()
    append = Append(tasks=lines(f"echo x >> {tmp_path}/mark"), total=1, seal=Seal())
    for caller in callers:
        assert (await caller.ask(create=spec)).status.keeper == "a1"
        assert (await caller.ask(spec.id, append=append)).status.total == 1
        await caller.finish(spec.id)
    assert (tmp_path / "mark").read_text() == "x\n"


async def test_an_at_most_once_bag_is_not_created_on_a_second_try(callers):
    spec = shell_bag(at_most_once=True)
    with pytest.raises(InputError, match="submit it again"):
        await callers[0].ask(create=spec)
    await callers[0].ask(create=spec, first_try=True)
    assert (await callers[1].ask(create=spec)).status.keeper == "a1"


async def test_appends_that_overtake_each_other_take_effect_in_order_and_rows_come_in_pages(callers):
    spec = shell_bag()
    await callers[0].ask(create=spec)
    appends = []
    for first in range(1, 5001, 500):
        tasks = lines(*["unused"] * 500, first=first)
        reused = [Result(task=task.number, state=bag_pb2.TASK_STATE_SUCCEEDED, reused=True) for task in tasks]
        appends.append(Append(tasks=tasks, reused=reused, total=first + 499, seal=Seal() if first > 4500 else None))
    await asyncio.gather(*(callers[1].ask(spec.id, append=append) for append in reversed(appends)))
    assert 0 < (await callers[2].ask(spec.id, read_rows={})).rows.next < 5000
    rows = await callers[2].rows(spec.id)
    assert [(row.task.number, row.result.task) for row in rows] == [(number, number) for number in range(1, 5001)]


async def test_a_watcher_hears_nothing_of_a_failure_that_retry_has_overtaken(callers, tmp_path):
    bag = await callers[0].submit(f"test -e {tmp_path}/again && exit 5; touch {tmp_path}/again; exit 4")
    assert [result.exit_code for result in (await callers[1].finish(bag))[1]] == [4]
    await callers[1].ask(bag, retry={})
    assert [result.exit_code for result in (await callers[1].finish(bag))[1]] == [5]
    assert [row.result.exit_code for row in await callers[2].rows(bag)] == [5]


async def test_cancelled_tasks_have_rows_without_an_agent(callers):
    bag = await callers[0].submit("true", "true", needs=NOWHERE)
    assert (await callers[1].ask(bag, cancel={})).status.state == client_pb2.BAG_STATE_CANCELLED
    news, results = await callers[2].finish(bag)
    assert (unpack(news.cancelled), results) == (BitMap([1, 2]), [])
    assert [row.result for row in await callers[2].rows(bag)] == [
        Result(task=number, state=bag_pb2.TASK_STATE_CANCELLED) for number in (1, 2)
    ]


async def test_an_unsealed_bag_stays_open_as_long_as_some_session_wants_it(standing_mesh, callers):
    abandoned, adopted = shell_bag(), shell_bag()
    async with connect(standing_mesh, standing_mesh.agents[1]) as leaver:
        await leaver.ask(create=adopted)
        await leaver.ask(create=abandoned)
        await callers[0].ask(adopted.id, watch={"keeps_open": True})
    assert (await callers[2].finish(abandoned.id))[0].status.state == client_pb2.BAG_STATE_INCOMPLETE
    status = (await callers[0].ask(adopted.id, append=Append(tasks=lines("true"), total=1, seal=Seal()))).status
    assert status.total == 1


async def test_an_input_put_to_one_agent_reaches_the_others_and_a_second_bag_moves_none_of_it(callers):
    async def fetched_bytes():
        return sum(peer.fetched_bytes for peer in (await callers[0].peers()).values())

    data, before = random.randbytes(3 * MIB), await fetched_bytes()
    for _ in range(2):
        inputs = [File(path=b"in", mode=0o644, blob=await callers[1].put(data))]
        command = Command(columns=["1"], inputs=inputs, directory=Directory(kind=Directory.KIND_PRIVATE))
        bag = await callers[0].run(*["wc -c < in"] * 6, command=command)
        assert {output.strip() for output in await callers[2].outputs(bag)} == {b"%d" % len(data)}
        await callers[0].copied(bag)
        await callers[0].ask(bag, forget={})
        assert await fetched_bytes() - before == 2 * len(data)


async def test_every_agent_lists_all_peers_with_their_links(callers):
    async def linked():
        return all(len(peer.links) == 2 for peer in (await callers[0].peers()).values())

    await eventually(linked)
    for caller in callers:
        assert [(name, peer.agent.slots) for name, peer in (await caller.peers()).items()] == [
            ("a1", 2),
            ("a2", 2),
            ("a3", 2),
        ]


async def test_wrong_requests_are_refused_and_harm_nothing(callers):
    caller, spec = callers[1], shell_bag(needs=NOWHERE)
    await callers[0].ask(create=spec)
    missing = File(path=b"in", blob=Blob(digest=bytes(32), size_bytes=1))
    refusals = [
        (InputError, "older release", {}),
        (InputError, "protocol", {"greeting": {"protocol": 999}}),
        (InputError, "one id", {"bag": "", "create": shell_bag(id="")}),
        (InputError, "the limit is", {"bag": "", "create": shell_bag(env=[b"A=" + b"x" * MAX_SPEC_BYTES])}),
        (InputError, "task 1 takes", {"append": Append(tasks=[Task(number=1, values=[bytes(MAX_TASK_BYTES)])])}),
        (InputError, "consecutively", {"append": Append(tasks=[Task(number=1), Task(number=3)])}),
        (InputError, "not a valid set", {"cancel": {"tasks": b"junk"}}),
        (InputError, "digest", {"put_blob": PutBlob(blob=Blob(digest=b"short"))}),
        (InputError, "digest", {"get_blob": {"blob": Blob(digest=b"short")}}),
        (InputError, "does not match", {"put_blob": PutBlob(blob=Blob(digest=b"d" * 32, size_bytes=1), data=b"x")}),
        (NotFoundError, "cannot fetch", {"append": Append(tasks=[Task(number=1, inputs=[missing])])}),
        (NotFoundError, "has a bag absent", {"bag": "absent", "watch": {}}),
    ]
    replies = [caller.ask(**{"bag": spec.id} | request) for _, _, request in refusals]
    for (error, words, _), reply in zip(refusals, replies, strict=True):
        with pytest.raises(error, match=words):
            await reply
    assert (await caller.ask(spec.id, cancel={})).status.total == 0


async def test_far_more_requests_than_a_session_serves_at_once_are_all_answered(callers):
    data = random.randbytes(10 * KIB)
    blob = await callers[0].put(data)
    assert set(await asyncio.gather(*(callers[0].read("", Data(blob=blob)) for _ in range(500)))) == {data}
