"""Starting `bagflow agent`, and getting it into a mesh."""

import asyncio
import stat

import grpc
import pytest

from bagflow_agent.daemon.net.dialling import open_stream
from bagflow_agent.daemon.net.lanes import read_packet
from bagflow_common.security import tls
from bagflow_common.security.keys import read_key
from bagflow_proto import PROTOCOL_VERSION
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED, AgentInfo
from bagflow_proto.v1.link_pb2 import Hello, Packet
from bagflow_proto.v1.peer_pb2 import Beacon, Frame
from support.harness import free_port, wait_until


def test_a_task_runs_on_another_agent(mesh):
    mesh.start(slots=0)
    mesh.start()
    assert mesh.run("run", "echo {} on $BAGFLOW_AGENT", ":::", "x").stdout == "x on a2\n"


def test_a_first_agent_makes_the_key_and_a_joiner_explains_how_to_copy_it(mesh):
    mesh.key_file.unlink()
    joiner = mesh.launch("--join", f"127.0.0.1:{free_port()}")
    assert joiner.wait() == 2
    assert "scp" in joiner.log()
    assert not mesh.key_file.exists()
    mesh.start()
    assert stat.S_IMODE(mesh.key_file.stat().st_mode) == 0o600
    assert [peer["name"] for peer in mesh.json("peers")] == ["a2"]


def test_key_new_never_overwrites(mesh):
    assert mesh.run("key", "new", "team.key").stdout == "team.key\n"
    key = read_key(mesh.cwd / "team.key")
    assert "never overwritten" in mesh.run("key", "new", "team.key", status=2).stderr
    assert "never overwritten" in mesh.run("key", "new", status=2).stderr
    assert (read_key(mesh.cwd / "team.key"), read_key(mesh.key_file)) == (key, mesh.key)


def test_a_joiner_with_another_key_says_so_and_exits(mesh):
    first = mesh.start()
    mesh.run("key", "new", "other.key")
    joiner = mesh.launch(env={"BAGFLOW_KEY_FILE": str(mesh.cwd / "other.key")})
    assert joiner.wait() == 3
    assert f"cannot join {first.address}: it has a different mesh key" in joiner.log().splitlines()[-1]
    assert len(mesh.json("peers")) == 1


async def test_a_joiner_adopts_the_overlay_and_one_that_names_another_is_refused(mesh):
    mesh.start("--overlay", "centralized")
    second = mesh.start()
    async with tls.open_channel(second.address, mesh.key) as channel:
        assert Hello.FromString(await tls.ping(channel, b"", 60)).overlay == OVERLAY_KIND_CENTRALIZED
    third = mesh.launch("--overlay", "random", join=second)
    assert third.wait() == 3
    assert "it uses the centralized overlay and this agent the random one" in third.log()
    second.wait_for_log("refused a link from a3")


async def test_a_joiner_with_another_protocol_says_so_and_exits(mesh):
    async def answer(request, context):
        return Hello(protocol=PROTOCOL_VERSION + 1, agent=AgentInfo(id=1, version="9.0")).SerializeToString()

    server = tls.new_server()
    methods = {"Ping": grpc.unary_unary_rpc_method_handler(answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(tls.LINKS_SERVICE, methods)])
    port = tls.bind(server, "127.0.0.1:0", mesh.key)
    await server.start()
    joiner = mesh.launch("--join", f"127.0.0.1:{port}")
    assert await asyncio.to_thread(joiner.wait) == 3
    await server.stop(None)
    assert f"it speaks protocol {PROTOCOL_VERSION + 1} (bagflow 9.0)" in joiner.log()


def test_agents_may_start_in_any_order_with_one_command_line(mesh):
    seed = f"127.0.0.1:{free_port()}"
    early = mesh.launch("--join", seed).wait_until_serving()
    early.wait_for_log("nothing listens there")
    mesh.start("--listen", seed, "--join", seed, join=False)
    mesh.wait_for_peers(2)
    assert early.log().count("nothing listens there") == 1


async def test_a_malformed_frame_costs_only_its_link(mesh):
    first, _ = mesh.start_many(2)
    hello = Hello(protocol=PROTOCOL_VERSION, agent=AgentInfo(id=7, name="faulty", speed=1))
    async with tls.open_channel(first.address, mesh.key) as channel:
        stream = open_stream(channel, "Control")
        await stream.write(Packet(hello=hello).SerializeToString())
        await stream.write(Packet(link=(await read_packet(stream)).hello.link).SerializeToString())
        frame = Frame(beacons=[Beacon(home_s=float("nan"))])
        await stream.write(Packet(frames=[frame.SerializeToString()]).SerializeToString())
        first.wait_for_log("dropped the link to faulty, which sent a malformed message")
    assert "Traceback" not in first.log()
    assert [peer["name"] for peer in mesh.json("peers")] == ["a1", "a2"]


def test_a_state_directory_serves_one_agent(mesh):
    first = mesh.start()
    second = mesh.launch("--state-dir", first.state_dir)
    assert second.wait() == 2
    assert "another agent is using the state directory" in second.log()
    assert second.process.stdout.read() == b""


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--slots", "many"], "--slots: it takes a whole number"),
        (["--config", "absent.toml"], "cannot read absent.toml"),
        (["--key-file", "absent.key"], "there is no mesh key at absent.key"),
        (["--state-dir", "rtt.csv"], "it is not a directory"),
        (["--emulate-rtt", "rtt.csv"], "needs --label site=SITE, with a site of rtt.csv: lab"),
    ],
)
def test_a_bad_option_is_refused_with_the_cause(mesh, options, cause):
    (mesh.cwd / "rtt.csv").write_text(",lab\nlab,1\n")
    refusal = mesh.run("agent", "--listen", "127.0.0.1:0", *options, status=2)
    assert cause in refusal.stderr
    assert "Traceback" not in refusal.stderr


def test_a_restarted_agent_finds_the_mesh_without_its_seed(mesh):
    seed, second, third = mesh.start_many(3)
    memory = third.state_dir / "mesh.json"
    wait_until(lambda: memory.exists() and second.address in memory.read_text())
    seed.kill()
    third.address = None  # on a new port, so that the other cannot find it instead
    third.restart()
    wait_until(lambda: [peer["name"] for peer in mesh.json("peers", via=third)] == ["a2", "a3"])


def test_emulated_round_trips_are_measured(mesh):
    (mesh.root / "rtt.csv").write_text(",lab,cloud\nlab,0.2,200\ncloud,200,0.2\n")
    for site in ("lab", "cloud"):
        mesh.start("--emulate-rtt", "rtt.csv", "--label", f"site={site}")
    wait_until(lambda: [198 <= link["rtt_ms"] < 300 for link in mesh.json("overlay")] == [True])
