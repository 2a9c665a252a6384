import os
import random
import re

import numpy as np
import pytest

import bagflow
from bagflow.inspecting.report import from_mesh
from bagflow.inspecting.report.geography import GONE, find_sites, lay_out
from bagflow.inspecting.report.history import AgentFacts, BagHistory, Spans, TaskSpan
from bagflow.inspecting.report.page import write_page
from support.harness import wait_until
from support.pages import chromium

CHARTS = ["overlay", "flow", "timeline", "utilization", "run-times"]
MARKUP = "<script>x=1</script>"
FORMULA = r"_$\bad{$ 名</svg>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser):
    """Opens a page offline, and checks that it asks for nothing and draws no complaint."""
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 800}) as context:

        def show(path):
            page, requests, complaints = context.new_page(), [], []
            page.on("request", lambda request: request.url.startswith("data:") or requests.append(request.url))
            page.on("console", lambda message: complaints.append(message.text))
            page.goto(path.as_uri())
            assert (requests, complaints) == ([path.as_uri()], [])
            assert page.locator("section").count() == 7 and page.locator("script, img, b").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 1200
            return page

        yield show


@pytest.fixture
def mesh(mesh, tmp_path_factory):
    mesh.env["MPLCONFIGDIR"] = str(tmp_path_factory.getbasetemp() / "matplotlib")  # so that fonts are listed once
    return mesh


def figures(page):
    return dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))


def charts(page):
    drawn = [key for key in CHARTS if page.locator(f"#{key} svg").count()]
    assert all(page.locator(f"#{key} svg").bounding_box()["height"] > 150 for key in drawn)
    return drawn


def words(page, chart):
    return page.locator(f"#{chart} svg text").all_text_contents()


def new_history(members, links=()):
    return BagHistory("bag", "", members, [bagflow.Link(*link) for link in links], {"succeeded": 1}, [])


def test_a_real_bag_has_every_view_and_what_users_wrote_stays_text(mesh, show):
    (mesh.cwd / "matplotlibrc").write_text("text.usetex: True\n")
    mesh.start("--name", MARKUP, "--label", f"site={FORMULA}", slots=0)
    mesh.start("--name", FORMULA, "--label", "site=<b>&amp;", slots=2)
    command = "case {} in ok) ;; *) echo {} >&2; exit 3; esac"
    value = b"</td><img src=x>\x1b[31m\xff"
    mesh.run("run", "--name", MARKUP, command, ":::", "ok", "ok", "ok", value, value, status=1, text=False)
    assert mesh.run("report", MARKUP, "-o", "bag.html").stderr == ""

    page = show(mesh.cwd / "bag.html")
    assert charts(page) == CHARTS
    assert page.inner_text("h1") == MARKUP and page.title().startswith(MARKUP)
    assert {"tasks": "5", "succeeded": "3", "failed": "2", "agents used": "1"}.items() <= figures(page).items()
    assert {MARKUP, FORMULA, "<b>&amp;"} <= set(words(page, "overlay"))
    assert FORMULA in words(page, "timeline")
    assert {"ran 5", "ran 0", "5"} <= set(words(page, "flow"))
    count, cause, _, example, _, last_words = page.locator("#failures td").all_inner_texts()
    assert (count, cause, example) == ("2", "exit status 3", f"task 4 on {FORMULA}")
    assert last_words == r"</td><img src=x>\x1b[31m\xff" and last_words in page.inner_text("#slowest")


def test_bags_that_are_empty_running_cancelled_or_reused(mesh, show):
    agent, path = mesh.start(), mesh.cwd / "bag.html"
    with bagflow.Client(agent.address, key_file=mesh.key_file) as client:
        (empty := client.submit("true", [])).wait()
        empty.report(path)
        assert charts(page := show(path)) == ["overlay"] and figures(page) == {"tasks": "0", "succeeded": "0"}

        bag = client.submit(["sleep"], [0, 600], name="nap")
        wait_until(lambda: bag.status().succeeded, "the short task")
        bag.report(path)
        assert "still running" in (page := show(path)).inner_text(".note") and figures(page)["pending"] == "1"

        bag.cancel()
        bag.report(path)
        assert figures(page := show(path))["cancelled"] == "1" and "timeline" in charts(page)

        (again := client.submit(["sleep"], [0], name="nap")).wait()
        again.report(path)
        assert "reused" in (page := show(path)).inner_text(".note") and charts(page) == ["overlay"]
        with pytest.raises(bagflow.InputError, match=r"cannot write .*: Is a directory"):
            again.report(mesh.cwd)


def test_every_rank_counts_as_busy_and_its_task_once(standing_mesh, monkeypatch):
    histories = []
    monkeypatch.setattr(from_mesh, "write_page", lambda history, path: histories.append(history))
    with bagflow.Client(standing_mesh.address, key_file=standing_mesh.key_file) as client:
        bag = client.submit(["true"], ["a", "b"], ranks=6)
        bag.wait()
        bag.report("unused.html")
    (history,) = histories
    assert {agent: len(spans) for agent, spans in history.spans.items()} == {"a1": 4, "a2": 4, "a3": 4}
    assert len(history.tasks) == history.ran.total() == len(history.slowest) == 2


def test_a_named_bag_without_a_mesh(mesh, show):
    mesh.run("run", "--name", "here", "-j", 2, "sleep", ":::", 0.3, 0.3)
    assert [line["path"] for line in mesh.json("report", "here", "-o", "bag.html")] == ["bag.html"]
    page = show(mesh.cwd / "bag.html")
    assert "are gone" in page.inner_text("#overlay") and "local-1" in words(page, "timeline")
    assert figures(page)["elapsed"].endswith((" ms", " s"))
    assert "busy, of 2 slots" in words(page, "utilization")


def test_the_simulator_reports_what_it_prints(mesh, show):
    (summary,) = mesh.json("sim", "--report", "sim.html")
    page = show(mesh.cwd / "sim.html")
    assert charts(page) == CHARTS
    assert figures(page)["utilization"] == f"{summary['utilization']:.0%}"
    ran = [int(word[4:].replace(",", "")) for word in words(page, "flow") if word.startswith("ran ")]
    assert len(ran) == 3 and sum(ran) == summary["tasks"]
    assert "would overwrite" in mesh.run("sim", "--report", "same", "--trace", "same", status=2).stderr
    assert "cannot write" in mesh.run("sim", "--report", "absent/sim.html", status=2).stderr


def test_100_000_tasks_on_300_agents_stay_small(tmp_path, show):
    rng, names = random.Random(1), [f"node{number}" for number in range(300)]
    links = [
        (name, rng.choice(names[:position]), rng.uniform(1, 99)) for position, name in enumerate(names) if position
    ]
    history = new_history({name: AgentFacts(4, f"site{position % 20}") for position, name in enumerate(names)}, links)
    for task in range(100_000):
        span = TaskSpan(rng.lognormvariate(0, 1), str(task), rng.choice(names), rng.uniform(0, 200), task % 9 > 0, [])
        history.add(span, rng.sample(names, 2))
    write_page(history, tmp_path / "big.html")
    assert os.path.getsize(tmp_path / "big.html") < 2_000_000
    assert charts(page := show(tmp_path / "big.html")) == CHARTS and "(others)" in words(page, "flow")
    assert not re.search(r"\bnan\b", page.inner_text("body"))


def test_utilization_is_exact_within_bins():
    spans = Spans()
    for started_s, seconds in [(0.5, 2.0), (1.0, 0.25), (2.5, 0.0)]:
        spans.add(TaskSpan(seconds, "1", "a", started_s, True, []))
    assert spans.mean_running(np.arange(5.0)).tolist() == [0.5, 1.25, 0.5, 0]
    assert spans.most_at_once() == 2


def test_sites_and_distances_follow_latency():
    links = [("n2", "n10", 0.3), ("n10", "far", 80.0), ("far", "cloud", 0.3)]
    members = {
        "n10": AgentFacts(1, None),
        "n2": AgentFacts(1, None),
        "far": AgentFacts(1, None),
        "cloud": AgentFacts(1, "cloud"),
    }
    history = new_history(members, links)
    history.add(TaskSpan(1.0, "1", "old", 0.0, True, []), [])
    sites = [("cloud", "cloud"), ("far", "near far"), ("n2", "near n2"), ("n10", "near n2"), ("old", GONE)]
    assert list(find_sites(history).items()) == sites
    n10, n2, far, cloud, alone = lay_out([*members, "alone"], history.links)
    assert np.hypot(*(n10 - n2)) * 3 < np.hypot(*(n2 - cloud)) < np.hypot(*(far - alone))
