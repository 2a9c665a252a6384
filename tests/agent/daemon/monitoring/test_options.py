import pytest

from bagflow_agent.daemon.monitoring.credentials import password_for, tls_for
from bagflow_common.config.agent import resolve_settings
from bagflow_common.config.broker import Broker, parse_broker
from bagflow_common.errors import BadInput


@pytest.mark.parametrize(
    ("url", "broker"),
    [
        ("mqtt://lab1", Broker("lab1", 1883, False, "bagflow", None, None)),
        ("MQTTS://me@[::1]/", Broker("::1", 8883, True, "bagflow", "me", None)),
        ("mqtt://me%40x:a%20b@lab1:99/our/lab/", Broker("lab1", 99, False, "our/lab", "me@x", "a b")),
        ("mqtt://me:12/a@b#c?@[::1]:99", Broker("::1", 99, False, "bagflow", "me", "12/a@b#c?")),
    ],
)
def test_a_url_is_read(url, broker):
    assert parse_broker(url) == broker


def test_settings_do_not_show_the_password():
    settings = resolve_settings({"mqtt": "mqtt://me:hunter2@lab1"})
    assert "hunter2" not in f"{settings} {parse_broker(settings.mqtt)}"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://me:hunter2@lab1", "not the URL"),
        ("me:hunter2@lab1", "not the URL"),
        ("mqtt://me:hunter2", "host or port"),
        ("mqtt://me:hunter2@", "not the URL"),
        ("mqtt://me:hunter2@lab1:70000", "host or port"),
        ("mqtt://me:hunter2@lab..example", "host or port"),
        ("mqtt://me:hunter2\x1b@lab1", "not the URL"),
        ("mqtt://me:hunter2@lab1/a/%23", "prefix"),
        ("mqtt://me:hunter2@lab1/$SYS", "prefix"),
        ("mqtt://lab1/?password=hunter2", "prefix"),
        ("mqtt://:hunter2@lab1", "no user"),
        pytest.param("mqtt://me:hunter2@" + "a" * 5000, "limit", id="long"),
        (["mqtt://me:hunter2@lab1"], "one URL"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        resolve_settings({"mqtt": url})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "option", "content", "cause"),
    [
        (None, "mqtt-ca-file", b"", "need --mqtt"),
        ("mqtt://lab1", "mqtt-ca-file", b"", "mqtts://"),
        ("mqtts://lab1", "mqtt-ca-file", b"hunter2", "no certificate"),
        ("mqtts://lab1", "mqtt-ca-file", None, "No such file"),
        ("mqtt://lab1", "mqtt-password-file", b"hunter2", "a user"),
        ("mqtt://me:other@lab1", "mqtt-password-file", b"hunter2", "no password"),
        ("mqtt://me@lab1", "mqtt-password-file", None, "No such file"),
        ("mqtt://me@lab1", "mqtt-password-file", b"\n", "one line"),
        ("mqtt://me@lab1", "mqtt-password-file", b"me\nhunter2", "one line"),
        ("mqtt://me@lab1", "mqtt-password-file", "hunter2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, url, option, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(BadInput, match=cause) as refusal:
        settings = resolve_settings({option: str(tmp_path / "file")} | ({"mqtt": url} if url else {}))
        password_for(parse_broker(url), settings)
        tls_for(parse_broker(url), settings)
    assert "hunter2" not in str(refusal.value)


def test_an_agent_that_is_not_watched_imports_none_of_the_libraries(mesh):
    agent = mesh.start(env={"PYTHONVERBOSE": "1"})
    mesh.run("run", "true", ":::", 1)
    assert "import 'grpc'" in agent.log()
    for module in ("aiomqtt", "paho", "prometheus_client", "matplotlib", "bagflow_agent.daemon.monitoring.observer"):
        assert f"import '{module}'" not in agent.log()
