import contextlib
import threading
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock

import psutil
import pytest

from bagflow_agent.daemon.monitoring import mqtt
from bagflow_agent.daemon.monitoring.observer import AgentReading
from bagflow_common.settings import AgentSettings
from bagflow_proto.v1.agent_pb2 import AgentInfo
from support.brokers import MOSQUITTO, Mosquitto
from support.harness import wait_until
from support.isolation import require

PASSWORD = "s3cr/et@#:pw"
HELD = "while [ ! -e go ]; do sleep 0.05; done; : {}"


@pytest.fixture
def broker(tmp_path):
    require(MOSQUITTO, "mosquitto is not installed")
    with contextlib.closing(Mosquitto(tmp_path, PASSWORD)) as broker:
        yield broker


def test_agents_and_bags_are_retained_until_they_end(mesh, broker):
    news = broker.start().subscribe()
    name, topic = "rack/1 +#é", "bagflow/agents/rack%2F1%20%2B%23%C3%A9"
    first = mesh.start("--mqtt", broker.url, "--name", name, "--label", 'site="a\\b"', slots=2)
    second = mesh.start("--mqtt", broker.url)
    bag = mesh.submit("--name", "x/+/#", "--range", "1-5", HELD + "; test {} != 4")
    news.wait_for(f"bagflow/bags/{bag}", name="x/+/#", state="running", keeper=name, total=5, pending=5)
    state = news.wait_for(topic, name=name, state="online", slots=2, running=2, labels={"site": '"a\\b"'})
    assert [link["peer"] for link in state["links"]] == ["a2"] and state["links"][0]["rtt_ms"] > 0
    assert 0 <= state["load"] <= 1

    (mesh.cwd / "go").touch()
    news.wait_for(f"bagflow/bags/{bag}", state="finished", pending=0, succeeded=4, failed=1, eta_s=None)
    assert broker.subscribe().retained.keys() == {topic, "bagflow/agents/a2", f"bagflow/bags/{bag}"}

    assert first.stop() == 0
    news.wait_for(f"bagflow/bags/{bag}", keeper="a2", succeeded=4)
    mesh.run("forget", bag)
    wait_until(lambda: news.latest[f"bagflow/bags/{bag}"] is None, "the bag's topic to be cleared")
    second.kill()
    news.wait_for("bagflow/agents/a2", state="lost")
    assert broker.subscribe().retained == {
        topic: {"name": name, "state": "left"},
        "bagflow/agents/a2": {"name": "a2", "state": "lost"},
    }


def test_a_bag_does_not_notice_a_broker_that_is_late_dies_or_hangs(mesh, broker):
    agent = mesh.start("--mqtt", broker.url, slots=2)
    agent.wait_for_log("cannot publish")
    process = psutil.Process(agent.pid)
    bag = mesh.submit("--range", "1-200", HELD + "; echo {} >> starts")
    broker.start().subscribe().wait_for(f"bagflow/bags/{bag}", state="running", succeeded=0)
    files, rss_bytes = process.num_fds(), process.memory_info().rss

    broker.close()
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    assert sorted(map(int, (mesh.cwd / "starts").read_text().split())) == list(range(1, 201))
    news = broker.start().subscribe()
    news.wait_for(f"bagflow/bags/{bag}", state="finished", succeeded=200)

    complaints = agent.log().count("cannot publish")
    broker.freeze()
    later = mesh.submit("--range", "1-50", "true")
    mesh.run("wait", later)
    wait_until(lambda: agent.log().count("cannot publish") > complaints, "the agent to give up on the connection")
    broker.thaw()
    news.wait_for(f"bagflow/bags/{later}", succeeded=50)
    news.wait_for("bagflow/agents/a1", state="online")
    wait_until(lambda: process.num_fds() <= files, "the old connections to be closed")
    assert process.memory_info().rss < rss_bytes + 20_000_000

    broker.freeze()
    assert agent.stop() == 0
    assert "Traceback" not in agent.log()


def test_tls_and_a_password_that_shows_nowhere(mesh, broker):
    news = broker.start().subscribe()
    (mesh.root / "password").write_bytes(f"\ufeff{PASSWORD} \r\n\r\n".encode())
    (mesh.root / "agent.toml").write_text(
        f'mqtt = "mqtts://lab@localhost:{broker.tls_port}/our/lab"\n'
        f'mqtt-password-file = "password"\nmqtt-ca-file = "{broker.certificate}"\n'
    )
    trusting = ["--mqtt-ca-file", broker.certificate]
    options = {
        "filed": ["--config", mesh.root / "agent.toml"],
        "typed": ["--mqtt", f"mqtts://lab:{PASSWORD}@localhost:{broker.tls_port}", *trusting],
        "wrong": ["--mqtt", f"mqtts://lab:{PASSWORD}x@localhost:{broker.tls_port}", *trusting],
        "wary": ["--mqtt", f"mqtts://lab:{PASSWORD}@localhost:{broker.tls_port}"],
    }
    agents = {name: mesh.launch(*given, name=name, join=False) for name, given in options.items()}
    news.wait_for("our/lab/agents/filed", state="online")
    news.wait_for("bagflow/agents/typed", state="online")
    agents["wrong"].wait_for_log("Not authorized")
    agents["wary"].wait_for_log("certificate verify failed")
    assert news.latest.keys() == {"our/lab/agents/filed", "bagflow/agents/typed"}
    environment = mesh.run("run", "env", ":::", "A=1", via=agents["typed"].wait_until_serving()).stdout
    assert "BAGFLOW_AGENT=typed" in environment and "s3cr" not in environment
    for agent in agents.values():
        assert agent.stop() == 0
        assert "s3cr" not in agent.log() and "Traceback" not in agent.log()
        assert not any(b"s3cr" in path.read_bytes() for path in agent.state_dir.rglob("*") if path.is_file())


async def test_an_agent_whose_loop_hangs_is_not_left_online(broker, monkeypatch):
    monkeypatch.setattr(mqtt, "PUBLISH_EVERY_S", 0.05)
    news = broker.start().subscribe()
    me, is_hung = AgentInfo(id=1, name="a"), threading.Event()
    idle = AgentReading(me, 0, 0, 0.0, False, "", 0, [], Counter(), 0.0, 0, [])

    def read_from_thread():
        if is_hung.is_set():
            raise TimeoutError
        return idle

    observer = SimpleNamespace(me=me, read_from_thread=read_from_thread, reading=AsyncMock(return_value=idle))
    async with mqtt.publishing(broker.url, AgentSettings(), observer):
        news.wait_for("bagflow/agents/a", state="online")
        is_hung.set()
        news.wait_for("bagflow/agents/a", state="lost")
        is_hung.clear()
        news.wait_for("bagflow/agents/a", state="online")
