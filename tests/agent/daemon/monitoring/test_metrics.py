import contextlib
import http.client
import re
import shutil
import socket
import subprocess

from prometheus_client.parser import text_string_to_metric_families

import bagflow
from bagflow_agent.daemon.monitoring.metrics import MAX_CONNECTIONS, MAX_LABEL_CHARACTERS
from bagflow_agent.daemon.monitoring.observer import MAX_BAGS_SHOWN
from support.harness import PATIENCE_S, wait_until
from support.isolation import require


def port_of(agent):
    return int(re.search(r"metrics at http://127.0.0.1:(\d+)/metrics", agent.log())[1])


def scrape(agent):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port_of(agent), PATIENCE_S)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def samples(agent, name, /, **labels):
    return [
        sample
        for family in text_string_to_metric_families(scrape(agent))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def value(agent, name, /, **labels):
    (sample,) = samples(agent, name, **labels)
    return sample.value


def test_metrics_follow_a_bag_and_keep_names_as_text(mesh):
    require(shutil.which("promtool"), "promtool is not installed")
    name = 'a"} 1 \\n {x="é'
    (mesh.root / "agent.toml").write_text('metrics = "127.0.0.1:0"')
    agent = mesh.start("--config", mesh.root / "agent.toml", "--name", name, "--label", f"site={name}", slots=2)
    for _ in range(2):
        mesh.start("--name", name, slots=0)
    bag = mesh.submit("--name", name, "--range", "1-5", "while [ ! -e go ]; do sleep 0.05; done; test {} != 4")
    wait_until(lambda: value(agent, "bagflow_tasks_running") == 2, "both slots to be busy")
    assert value(agent, "bagflow_bag_tasks", bag=bag, state="pending") == 5
    assert value(agent, "bagflow_links") == 2 and value(agent, "bagflow_link_rtt_seconds", peer=name) > 0

    (mesh.cwd / "go").touch()
    mesh.run("wait", bag, status=1)
    counts = {(each.labels["name"], each.labels["state"]): each.value for each in samples(agent, "bagflow_bag_tasks")}
    assert {key: count for key, count in counts.items() if count} == {(name, "succeeded"): 4, (name, "failed"): 1}
    assert [value(agent, "bagflow_attempts_total", state=state) for state in ("succeeded", "failed")] == [4, 1]
    assert value(agent, "bagflow_task_seconds_total") > 0
    assert samples(agent, "bagflow_agent_info", site=name)[0].labels["name"] == name
    check = subprocess.run(["promtool", "check", "metrics"], input=scrape(agent), text=True, capture_output=True)
    assert (check.returncode, check.stdout, check.stderr) == (0, "", "")


def test_labels_are_bounded_and_running_bags_come_first(mesh):
    agent = mesh.start("--metrics", "127.0.0.1:0", "--label", "site=" + "x" * 1000)
    with bagflow.Client(agent.address, key_file=mesh.key_file) as client:
        waiting = client.submit("true", require={"never": "met"})
        for _ in range(MAX_BAGS_SHOWN + 5):
            newest = client.submit("true")
            newest.wait()
    shown = {sample.labels["bag"] for sample in samples(agent, "bagflow_bag_tasks")}
    assert len(shown) == MAX_BAGS_SHOWN and {waiting.id, newest.id} <= shown
    assert value(agent, "bagflow_bags_kept") == MAX_BAGS_SHOWN + 6
    assert value(agent, "bagflow_agent_info", site="x" * MAX_LABEL_CHARACTERS) == 1


def test_silent_scrapers_are_dropped_and_a_taken_port_is_refused(mesh):
    agent = mesh.start("--metrics", "127.0.0.1:0")
    address = "127.0.0.1", port_of(agent)
    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(address, PATIENCE_S)) for _ in range(MAX_CONNECTIONS + 2)
        ]
        assert mesh.run("run", "echo", ":::", "fine").stdout == "fine\n"
        second = mesh.launch("--metrics", f"127.0.0.1:{address[1]}")
        assert second.wait() == 2 and "--metrics: cannot listen" in second.log()
        assert [connection.recv(1) for connection in silent] == [b""] * len(silent)
    assert value(agent, "bagflow_slots") == 1
    assert agent.stop() == 0
    assert "Traceback" not in agent.log() + second.log()
