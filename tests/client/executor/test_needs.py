"""An Executor lists its agents, and tells them how long its calls may take."""

import pytest

import bagflow
from support.harness import wait_until


def test_temporary_agents_are_listed_until_the_end():
    with bagflow.Executor(local=2, slots=3) as pool:
        assert [peer.slots for peer in pool.peers()] == [3, 3]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.peers()


def test_an_estimate_keeps_a_call_from_an_agent_that_ends_too_soon(mesh, caplog):
    mesh.start("--lifetime", "1h")
    with bagflow.Executor(mesh.address, key_file=mesh.key_file, estimate="1m") as pool:
        assert pool.submit(abs, -1).result() == 1
        long = pool.options(estimate="2h").submit(abs, -2)
        wait_until(lambda: "to live" in caplog.text, "a warning")
        assert not long.done()
        mesh.start()
        assert long.result() == 2
