"""Large values stay on the mesh, go when nothing needs them, and outlive the agent that made them."""

import concurrent.futures
import hashlib
import os

import pytest

import bagflow
from bagflow_common.calls.values import is_value
from support.harness import wait_until

LARGE = 300_000


def value_files(mesh):
    stored = (path for agent in mesh.agents if agent.is_alive for path in (agent.state_dir / "blobs").iterdir())
    return [path for path in stored if path.name != "partial" and is_value(bytes.fromhex(path.name))]


def test_a_value_stays_encrypted_on_one_agent_until_nothing_needs_it(connect, standing_mesh, gate):
    before = set(value_files(standing_mesh))

    def files():
        return set(value_files(standing_mesh)) - before

    with connect() as pool:
        parent = pool.submit(lambda: b"secret" * LARGE)
        concurrent.futures.wait([parent])
        (path,) = files()
        assert b"secret" not in path.read_bytes()
        child = pool.submit(lambda value, _: len(value), parent, pool.submit(gate.hold, "other"))
        del parent
        wait_until(gate.started)
        assert path.exists()
        gate.open()
        assert child.result() == 6 * LARGE
        wait_until(lambda: not files())
        kept = [pool.submit(bytes, LARGE + n) for n in range(5)]
        assert [len(future.result()) for future in kept[:3]] == [LARGE, LARGE + 1, LARGE + 2]
    assert not files()
    assert [future.result(timeout=0) for future in kept[3:]] == [bytes(LARGE + 3), bytes(LARGE + 4)]


def test_a_map_of_large_values_goes_past_its_window(pool):
    sizes = range(70_000, 70_200)
    assert list(map(len, pool.map(bytes, sizes))) == list(sizes)


def test_results_that_were_done_survive_an_interrupt(connect, gate):
    def interrupted():
        with connect() as pool:
            futures.extend([pool.submit(bytes, LARGE), pool.submit(gate.hold, "unfinished")])
            concurrent.futures.wait(futures[:1])
            raise KeyboardInterrupt

    futures = []
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert futures[0].result() == bytes(LARGE)
    assert futures[1].cancelled()


def test_a_damaged_value_is_computed_again(connect, standing_mesh):
    before = set(value_files(standing_mesh))
    with connect() as pool:
        for use in (lambda future: future.result(), lambda future: pool.submit(bytes, future).result()):
            parent = pool.submit(bytes, LARGE)
            concurrent.futures.wait([parent])
            for path in set(value_files(standing_mesh)) - before:
                path.write_bytes(bytes(path.stat().st_size))
            assert use(parent) == bytes(LARGE)


def test_random_values_agree_after_their_agent_dies(mesh):
    def digest(value):
        return hashlib.sha256(value).hexdigest()

    mesh.start(slots=1)
    maker = mesh.start("--label", "role=maker", slots=1)
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        making = pool.options(require={"role": "maker"})
        shown, unshown, unread = (making.submit(os.urandom, LARGE) for _ in range(3))
        # Its parent is freed, so that both must be computed again.
        derived = making.submit(lambda value: value[::-1], making.submit(os.urandom, LARGE))
        digests = [making.submit(digest, parent) for parent in (shown, unshown, derived)]
        concurrent.futures.wait([*digests, unread])
        seen = digests[0].result()
        maker.kill()
        mesh.start("--label", "role=maker", slots=1)
        later = [pool.submit(digest, parent) for parent in (shown, unshown, derived)]
        assert [each.result() for each in later] == [each.result() for each in digests]
        assert digests[0].result() == seen
    assert [digest(parent.result()) for parent in (shown, unshown, derived)] == [each.result() for each in later]
    assert len(unread.result()) == LARGE


def test_an_agent_that_leaves_hands_its_values_on(mesh, tmp_path):
    def make():
        (tmp_path / "made").mkdir()
        return bytes(LARGE)

    mesh.start(slots=0)
    maker = mesh.start(slots=1)
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        future = pool.submit(make)
        concurrent.futures.wait([future])
        assert maker.stop() == 0
        assert len(value_files(mesh)) == 1
        assert future.result() == bytes(LARGE)
