"""Files from a mesh are checked before they get a name here."""

import os

import pytest

from bagflow import StorageError
from bagflow.place import Place
from bagflow.remote import RemoteBag
from bagflow.retrieval import Retrieval
from bagflow.uploads import Upload
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Result
from bagflow_proto.v1.client_pb2 import ListBags, Request


@pytest.fixture
async def session(standing_mesh):
    place = Place(standing_mesh.address, key_file=standing_mesh.key_file)
    yield await place.open()
    await place.close()


async def retrieve(session, directory, path, *, spoil=lambda blob: None):
    upload = Upload.of_bytes(os.urandom(100))
    await session.ask(Request(list_bags=ListBags(id_or_name="none")), [upload])
    spoil(upload.blob)
    retrieval = Retrieval(RemoteBag(session, BagSpec(id="b")), os.fsencode(directory))
    await retrieval.bring([(Result(task=1, files=[File(path=path, mode=0o4755, blob=upload.blob)]), [])])
    retrieval.check()


@pytest.mark.parametrize("path", ["../escaped", "a/../../escaped", "{root}/escaped", "", "nul\0"])
async def test_no_path_leads_out_of_the_directory(session, tmp_path, path):
    with pytest.raises(StorageError, match="leads out"):
        await retrieve(session, tmp_path / "inner", path.format(root=tmp_path).encode())
    assert not list(tmp_path.iterdir())


async def test_a_file_is_never_set_user_id(session, tmp_path):
    await retrieve(session, tmp_path, b"program")
    assert (tmp_path / "program").stat().st_mode & 0o7700 == 0o700


async def test_a_damaged_file_gets_no_name(session, standing_mesh, tmp_path):
    def spoil(blob):
        (stored,) = standing_mesh.agents[0].state_dir.rglob(f"*{blob.digest.hex()[-40:]}")
        stored.chmod(0o600)
        stored.write_bytes(bytes(blob.size_bytes))

    with pytest.raises(StorageError, match="damaged"):
        await retrieve(session, tmp_path, b"file", spoil=spoil)
    assert not list(tmp_path.iterdir())
