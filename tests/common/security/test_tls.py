import asyncio
import stat

import grpc
import pytest

from bagflow_agent.daemon.net.links import Linker
from bagflow_common.errors import BadInput
from bagflow_common.security import tls
from bagflow_common.security.keys import identity_of, new_key, read_key, write_new_key
from bagflow_proto.v1.agent_pb2 import AgentInfo
from support.harness import PATIENCE_S, free_port

KEY = bytes(range(100, 132))


class Nobody:
    overlay_kind = 0


@pytest.fixture
async def address():
    server = tls.new_server()
    Linker(AgentInfo(id=1), KEY, {}, Nobody(), lambda peer: 0).serve_on(server)
    port = tls.bind(server, "127.0.0.1:0", KEY)
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


async def test_certificates_made_apart_from_one_key_trust_each_other(address, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    identity_of.cache_clear()
    assert await tls.diagnose(address, KEY, PATIENCE_S) == ""


async def test_a_wrong_key_is_named(address):
    assert "different mesh key" in await tls.diagnose(address, new_key(), PATIENCE_S)


@pytest.mark.parametrize("has_certificate", [False, True])
async def test_the_server_checks_the_client_too(address, has_certificate):
    outsider = identity_of(new_key())
    proof = (outsider.private_key_pem, outsider.certificate_pem) if has_certificate else ()
    credentials = grpc.ssl_channel_credentials(identity_of(KEY).authority_pem, *proof)
    async with grpc.aio.secure_channel(address, credentials, tls._CHANNEL_OPTIONS) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await tls.ping(channel, b"", PATIENCE_S)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


async def test_a_closed_port_is_named():
    assert "nothing listens there" in await tls.diagnose(f"127.0.0.1:{free_port()}", KEY, PATIENCE_S)


@pytest.mark.parametrize("banner", [b"SSH-2.0-OpenSSH_9.2\r\n", b"HTTP/1.1 400 Bad Request\r\n\r\n", b""])
async def test_another_kind_of_server_is_named(banner):
    async def answer(reader, writer):
        writer.write(banner)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        diagnosis = await tls.diagnose(address, KEY, PATIENCE_S if banner else 0.3)
    assert ("not a bagflow agent" if banner else "does not answer") in diagnosis


async def test_a_grpc_server_without_the_service_is_named():
    server = tls.new_server()
    port = tls.bind(server, "127.0.0.1:0", KEY)
    await server.start()
    assert "not a bagflow agent" in await tls.diagnose(f"127.0.0.1:{port}", KEY, PATIENCE_S)
    await server.stop(None)


async def test_a_port_is_never_shared(address):
    with pytest.raises(BadInput, match="in use"):
        tls.bind(tls.new_server(), address, KEY)


def test_a_new_key_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "new" / "mesh.key"
    key = write_new_key(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(BadInput, match="never overwritten"):
        write_new_key(path)
    assert read_key(path) == key
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("text", ["{}", "\ufeff{}\r\n", "\n  {} \n\n"])
def test_a_pasted_key_is_the_same_key(tmp_path, text):
    (tmp_path / "key").write_text(text.format(KEY.hex().upper()))
    assert read_key(tmp_path / "key") == KEY


@pytest.mark.parametrize("content", [b"", b"password", KEY.hex()[:-2].encode(), KEY.hex().encode("utf-16")])
def test_anything_else_is_not_a_key(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(BadInput, match="64 hexadecimal digits"):
        read_key(tmp_path / "key")
