"""Naming and forgetting bags on a mesh that several people use."""

import contextlib
import dataclasses
import getpass
import os
import socket
import time

import pytest

import bagflow
from bagflow.api.finder import BagFinder
from bagflow.cli.display.bag_list import print_bags
from bagflow_proto.v1.client_pb2 import Request
from support.harness import Mesh


@pytest.fixture(scope="module")
def one_agent(tmp_path_factory):
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("naming"))) as mesh:
        mesh.start()
        yield mesh


@pytest.fixture
def client(one_agent, monkeypatch):
    monkeypatch.chdir(one_agent.cwd)
    monkeypatch.setenv("XDG_STATE_HOME", one_agent.env["XDG_STATE_HOME"])
    with bagflow.Client(one_agent.address, key_file=one_agent.key_file) as client:
        yield client
        client.forget(bag.bag for bag in client.status())


def finished(client, **options):
    (bag := client.submit("true", **options)).wait()
    return bag.id


def stuck(client, **options):
    return client.submit("true", require={"site": "nowhere"}, **options).id


@contextlib.contextmanager
def from_another_machine():
    real = os.uname()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "uname", lambda: os.uname_result((real[0], "elsewhere", *real[2:])))
        yield


def test_last_is_the_users_own_unless_a_bag_has_that_name(client):
    with from_another_machine():
        theirs = stuck(client)
    with pytest.raises(bagflow.NotFoundError, match="the newest bag that"):
        client.forget("last")
    first, second = stuck(client), stuck(client)
    with from_another_machine():
        stuck(client)
    assert client.bag("last").cancel().bag == second
    assert client.forget("last") == [(second, None)]
    assert client.bag("last").id == first
    named, _ = stuck(client, name="last"), stuck(client)
    assert client.bag("last").id == named
    assert client.bag(theirs).status().state == "running"


def test_the_start_of_an_id_must_leave_no_doubt(client, one_agent, monkeypatch):
    real, ids = os.urandom, ["abcd01000000", "abcd02000000", "e00000000000"]
    for bag in ids:
        with monkeypatch.context() as patch:
            patch.setattr(os, "urandom", lambda size, bag=bag: bytes.fromhex(bag) if size == 6 else real(size))
            stuck(client)
    assert client.bag("abcd01").id == ids[0]
    with pytest.raises(bagflow.NotFoundError, match="abcd02000000, abcd01000000"):
        client.bag("abcd", only_looks=True)
    assert client.bag("e", only_looks=True).id == ids[2]
    with pytest.raises(bagflow.NotFoundError, match="at least 4 characters"):
        client.forget("e")
    with pytest.raises(bagflow.NotFoundError, match="no bag 'typo'"):
        client.forget("abcd01", "typo")
    assert [row["bag"] for row in one_agent.json("forget", "abcd01", "e000", ids[0])] == [ids[0], ids[2]]


def test_only_own_bags_that_have_ended_are_forgotten_in_bulk(client, one_agent):
    with from_another_machine():
        theirs = stuck(client)
    client.bag(theirs).cancel()
    old, late, running = finished(client, name="old"), stuck(client), stuck(client)
    between = time.time()
    assert client.forget(older_than="1h") == []
    client.bag(late).cancel()
    assert [(it.state, it.submitted < between) for it in client.status() if it.bag == late] == [("cancelled", True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: between + 3600)
        assert client.forget(older_than="1h") == [(old, "old")]
    assert "leaving 1 bag that you did not submit" in one_agent.run("forget", "--finished").stderr
    assert [bag.bag for bag in client.status()] == [theirs, running]
    assert client.forget(finished=True, all_users=True) == [(theirs, None)]
    with pytest.raises(bagflow.InputError, match="either name"):
        client.forget(running, finished=True)


def test_a_bag_that_is_retried_after_it_was_listed_as_ended_stays(client, monkeypatch):
    retried, ended = stuck(client), finished(client)
    client.bag(retried).cancel()
    list_bags = BagFinder.bags

    async def list_then_retry(finder):
        listed = await list_bags(finder)
        await (await finder.session_of(listed[0])).ask(Request(bag=retried, retry={}))
        return listed

    with monkeypatch.context() as patch:
        patch.setattr(BagFinder, "bags", list_then_retry)
        assert client.forget(finished=True) == [(ended, None)]
    assert client.bag(retried).status().state == "running"


def test_status_says_where_a_bag_came_from(client, one_agent, capfd, monkeypatch):
    client.submit(["echo", "a b", "{}", "x" * 5000], [1]).wait()
    (listed,) = client.status()
    assert listed == client.bag("last").status()
    assert listed.command.startswith("echo 'a b' {} xxx") and len(listed.command) < 1100
    assert (listed.directory, listed.submitter) == (str(one_agent.cwd), f"{getpass.getuser()}@{socket.gethostname()}")
    assert 0 <= time.time() - listed.submitted < 3600

    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "130")
    many = [dataclasses.replace(listed, bag=str(n)) for n in range(5000)]
    print_bags(many, is_whole=False)
    stdout, stderr = capfd.readouterr()
    assert len(stdout.splitlines()) == 21 and max(map(len, stdout.splitlines())) == 130
    assert "4,980 earlier bags" in stderr


def test_what_an_unfinished_step_needs_is_not_forgotten(client):
    first = finished(client)
    second = finished(client, after="last")
    third, unrelated = stuck(client, after=second[:6]), finished(client)
    assert client.forget(finished=True) == [(unrelated, None)]
    for forget in (lambda: client.forget(first), client.bag(second).forget):
        with pytest.raises(bagflow.InputError, match=f"unfinished steps need .*: {third}"):
            forget()
    assert len(client.forget(first, second, third)) == 3
