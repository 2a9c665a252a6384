"""Files come from a real agent's store, in the form in which older releases stored them."""

import os

import pytest

from bagflow.connecting.target import MeshTarget
from bagflow.results.applier import Applier
from bagflow.transport.remote import RemoteBag
from bagflow.transport.uploads import Upload
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, File, Result
from bagflow_proto.v1.client_pb2 import ListBags, Request


@pytest.fixture
async def session(standing_mesh):
    target = MeshTarget(standing_mesh.address, key_file=standing_mesh.key_file)
    yield await target.open()
    await target.close()


async def fetch(session, directory, spoil=lambda blob: None):
    upload = Upload.of_bytes(os.urandom(100))
    await session.ask(Request(list_bags=ListBags(id_or_name="none")), [upload])
    spoil(upload.blob)
    files = [File(path=b"bin/program", mode=0o4755, blob=upload.blob), File(path=b"empty", mode=0o755)]
    applier = Applier(RemoteBag(session, BagSpec(id="b")), os.fsencode(directory), durable=False)
    (outcome,) = await applier.apply([Result(task=1, state=TASK_STATE_SUCCEEDED, files=files)])
    applier.close()
    return upload.content, outcome


async def test_files_without_kinds_or_times_arrive_as_new(session, tmp_path):
    start_ns = tmp_path.stat().st_mtime_ns
    content, outcome = await fetch(session, tmp_path)
    program, empty = (tmp_path / os.fsdecode(path) for path in outcome.paths)
    assert (program.read_bytes(), program.stat().st_mode & 0o7700, empty.is_dir()) == (content, 0o700, True)
    assert min(program.stat().st_mtime_ns, empty.stat().st_mtime_ns) >= start_ns


async def test_a_damaged_file_gets_no_name(session, standing_mesh, tmp_path):
    def spoil(blob):
        (stored,) = standing_mesh.agents[0].state_dir.rglob(f"*{blob.digest.hex()[-40:]}")
        stored.chmod(0o600)
        stored.write_bytes(bytes(blob.size_bytes))

    _, outcome = await fetch(session, tmp_path, spoil)
    assert "damaged" in str(outcome.error())
    assert not list(tmp_path.iterdir())
