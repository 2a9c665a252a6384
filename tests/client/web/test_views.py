"""Each view of `bagflow web` in a real browser, on real agents."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

import bagflow
from support.pages import WebServer

ALIGN = 'case {} in *7) echo "no header in {}" >&2; exit 3;; *9) kill -9 $$;; esac; echo read {}; echo {} > {}.sam'
MARKUP = '<img src=x onerror=alert(1)>"><b>{{7*7}}'


@pytest.fixture(scope="module")
def pipeline(two_sites):
    samples = [f"Sample{number}" for number in range(1, 31)]
    align = two_sites.submit("--name", "align", ALIGN, ":::", *samples)
    sort = two_sites.submit("--name", "sort", "--after-each", "align", "true", ":::", *samples)
    two_sites.run("wait", sort, status=1)
    return align


@pytest.fixture
def live_bag(two_sites):
    line = "trap 'echo signalled' USR1; seq 50000; echo pid $$; while :; do sleep 0.2; done # {}"
    yield (bag := two_sites.submit("--name", "live", "--range", "1-40", line))
    two_sites.run("cancel", bag, status=None)


def figure(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def task_numbers(page):
    return page.locator("#tasks td:first-child")


def test_a_bag_shows_its_steps_timeline_and_failures(page, server, pipeline):
    page.goto(server.url("/bags", q=" HEADER "))
    expect(page.locator("tbody tr")).to_contain_text(["30 of 30 · 6 failed"])
    page.get_by_role("link", name="align").click()
    expect(page).to_have_url(server.url(f"/bags/{pipeline}"))
    expect(figure(page, "Succeeded")).to_have_text("24")
    expect(page.locator(".step")).to_contain_text(["waits for nothing", "6 skipped"])
    expect(page.locator("#timeline rect.succeeded")).to_have_count(24)
    expect(page.locator("#timeline rect.failed")).to_have_count(6)
    expect(page.locator("#failures .tally")).to_have_text(["3", "3"])
    expect(page.locator("#failures li", has_text="Exit status 3")).to_contain_text("no header in Sample")


def test_tasks_are_searched_and_paged_by_keyboard_and_the_address_follows(page, server, pipeline):
    page.goto(server.url("/bags/align"))
    expect(task_numbers(page)).to_have_text([str(number) for number in range(1, 26)])
    page.locator("#next").press("Enter")
    expect(task_numbers(page)).to_have_text(["26", "27", "28", "29", "30"])
    page.go_back()
    expect(task_numbers(page)).to_have_count(25)

    page.keyboard.press("/")
    page.keyboard.type("sample1")
    expect(task_numbers(page)).to_have_count(11)
    expect(page.locator("#q")).to_be_focused()
    page.locator("#state-failed").press("Enter")
    expect(task_numbers(page)).to_have_text(["17", "19"])
    page.reload()
    expect(task_numbers(page)).to_have_text(["17", "19"])
    page.locator("#q").press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#cause")).to_contain_text("no header in Sample17")


def test_a_task_shows_its_output_files_and_route(page, server, pipeline):
    page.goto(server.url("/bags/align/tasks/2"))
    expect(page.locator("#stdout samp")).to_have_text("read Sample2")
    expect(page.locator("#route li")).to_contain_text(["home lab", "away cloud"])
    for link, content in (("Sample2.sam", "Sample2\n"), ("Download", "read Sample2\n")):
        with page.expect_download() as download:
            page.get_by_role("link", name=link).click()
        assert download.value.path().read_text() == content


@pytest.mark.parametrize("width, scheme", [(1280, "light"), (360, "dark")])
def test_every_view_fits_and_asks_no_other_server(page, server, pipeline, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    for path in ("/", "/agent", "/bags", "/bags/align", "/bags/sort/tasks/7", "/nowhere"):
        page.goto(server.url(path, name="away"))
        expect(page.locator(".loading")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))[0])
    assert (red > 128) == (scheme == "light")
    assert all(url.startswith(server.origin + "/") for url in urls)


def test_running_work_is_live_and_can_be_cancelled_retried_and_forgotten(page, server, two_sites, live_bag):
    bag = live_bag

    def status():
        return two_sites.json("status", bag)[0]

    page.goto(server.url("/"))
    expect(figure(page, "Running")).to_have_text("2 on 2 slots")
    expect(page.locator(".map.wide .site-name")).to_have_text(["cloud", "lab"])
    expect(page.locator(".map.wide .rtt")).to_have_text(re.compile(r"\d\d ms"))
    expect(page.locator(".map.wide [data-key='tasks home away']")).to_have_count(1)

    page.goto(server.url(f"/bags/{bag}", state="running"))
    expect(task_numbers(page)).to_have_count(2)
    task_numbers(page).first.get_by_role("link").click()
    expect(page.locator("#stdout samp")).to_contain_text("49999\n50000\npid")
    os.kill(int(page.inner_text("#stdout samp").split()[-1]), signal.SIGUSR1)
    expect(page.locator("#stdout samp")).to_contain_text("signalled")
    page.locator("#open-cancel").click()
    page.get_by_role("button", name="Cancel the task").click()
    expect(page.locator("h1 .pill")).to_have_text("cancelled")

    # Enter alone never confirms what cannot be undone.
    page.get_by_role("link", name="live").click()
    page.locator("#open-forget").press("Enter")
    expect(page.locator("dialog[open]")).to_contain_text("cannot be undone")
    page.keyboard.press("Enter")
    expect(page.locator("#open-forget")).to_be_focused()
    assert (status()["state"], status()["cancelled"]) == ("running", 1)

    page.locator("#open-cancel").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_have_text("Cancelled 40 tasks")
    expect(page.locator("h1 .pill")).to_have_text("cancelled")

    page.locator("#open-retry").click()
    page.get_by_label("New time limit").fill("soon")
    page.keyboard.press("Enter")
    expect(page.locator("#retry [role=alert]")).to_contain_text("soon")
    page.get_by_label("New time limit").fill("1h")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_have_text("40 tasks to run")
    assert status()["pending"] == 40

    page.locator("#open-forget").click()
    page.get_by_role("button", name="Forget it for good").click()
    expect(page.locator("#toast")).to_have_text("Forgot live")
    assert bag not in [each["bag"] for each in two_sites.json("status")]
    page.goto(server.url(f"/bags/{bag}"))
    expect(page.locator("#error")).to_contain_text("may have been forgotten")


def test_the_running_tasks_and_the_failures_are_as_new_as_their_counts(page, server, two_sites, live_bag):
    page.goto(server.url(f"/bags/{live_bag}", state="running"))
    expect(task_numbers(page)).to_have_count(2)
    page.locator("#tasks td a").first.click()
    expect(page.locator("#stdout samp")).to_contain_text("pid")
    pid = int(page.inner_text("#stdout samp").split()[-1])
    page.goto(server.url(f"/bags/{live_bag}", state="running"))
    expect(task_numbers(page)).to_have_count(2)
    os.kill(pid, signal.SIGKILL)
    # These are read at once from the first update that counts the failure, since the next would catch up.
    first_seen = page.wait_for_function(
        """() => document.querySelector("#state-failed") && !document.querySelector(".loading") && {
            causes: document.querySelector("#failures .tally")?.textContent,
            missing: document.querySelector("#state-running span").textContent
                - document.querySelectorAll("#tasks tbody .pill.running").length,
        }"""
    )
    assert first_seen.json_value() == {"causes": "1", "missing": 0}


def test_a_page_opened_before_its_bag_exists_moves_to_the_bags_own_address(page, server, two_sites):
    page.goto(server.url("/bags/later"))
    expect(page.locator("#error")).to_contain_text("no bag")
    bag = two_sites.submit("--name", "later", "true", ":::", "1")
    expect(page).to_have_url(server.url(f"/bags/{bag}"))


def test_names_values_and_output_stay_text(page, server, two_sites):
    line = r"printf '\033[31m%s\033[0m \377\a\n' {}; echo {} >&2; echo {} > {}.html; exit 1 # </pre><b>"
    bag = two_sites.submit("--name", MARKUP, line, ":::", MARKUP)
    two_sites.run("wait", bag, status=1)
    for path, places in {
        "/": ["#bags"],
        "/bags": ["tbody"],
        f"/bags/{bag}": ["h1", "#failures", "#tasks table"],
        f"/bags/{bag}/tasks/1": ["#cause", "#stdout", "#stderr", "#values", "#files"],
    }.items():
        page.goto(server.url(path, q=MARKUP))
        for place in places:
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator("main :is(img, b, script)").count() == 0
    expect(page.locator("#stdout samp")).to_have_text(MARKUP + r" \xff\x07")
    file = server.request("GET", page.locator("#files a").get_attribute("href"))
    assert file.getheader("Content-Type") == "application/octet-stream"
    assert re.fullmatch(r"attachment; filename\*=UTF-8''[\w%.]+", file.getheader("Content-Disposition"))


def test_streamed_output_is_said_not_to_be_stored(page, server, two_sites):
    two_sites.run("run", "--pipe", "cat", input="line\n" * 1000)
    page.goto(server.url(f"/bags/{two_sites.json('status', 'last')[0]['bag']}/tasks/1"))
    expect(page.locator("#stdout")).to_contain_text("It is not stored")


def test_python_calls_show_their_exceptions_and_large_bags_show_sites(page, server, two_sites):
    with bagflow.Executor(two_sites.address, key_file=two_sites.key_file) as pool:
        futures = [pool.submit(divmod, 1, number) for number in range(1500)]
        assert sum(future.exception() is not None for future in futures) == 1
        page.goto(server.url("/bags/last"))
        expect(page.locator("#timeline .legend li")).to_have_text(["cloud", "Failures"])
        page.locator("#failures").get_by_role("link", name="Task 1").click()
        expect(page.locator("#cause")).to_contain_text("ZeroDivisionError")


def test_an_action_with_an_expired_token_says_so(page, server, two_sites):
    bag = two_sites.submit("--once", "true")
    two_sites.run("wait", bag)
    page.goto(server.url(f"/bags/{bag}"))
    page.get_by_role("button", name="Forget").click()
    page.locator("dialog[open] form").evaluate("form => form.action += 'old'")
    page.locator("dialog[open] button.grave").click()
    expect(page.locator("dialog[open] [role=alert]")).to_contain_text("needs its token")
    assert two_sites.json("status", bag)


def test_it_names_a_paused_agent_outlives_its_own_and_says_when_the_mesh_is_lost(page, mesh):
    first = mesh.start(name="first")
    second = mesh.start("--label", f"site={MARKUP}", name="<b>second", slots=2)
    server = WebServer(mesh, via=first)
    line = '[ "$BAGFLOW_AGENT" != first ] || { echo no libfoo >&2; exit 3; }; sleep 0.05'
    mesh.submit("--range", "1-60", line + "; [ {} != 60 ] || sleep 600")
    page.goto(server.url("/"))
    expect(page.locator("#troubles")).to_contain_text(re.compile("first.*paused.*no libfoo", re.DOTALL))
    expect(page.locator("#agents")).to_contain_text(MARKUP)
    assert page.locator("main :is(img, b)").count() == 0

    first.kill()
    expect(page.locator("#agents td.name a")).to_have_text(["<b>second"])
    expect(page.locator("#lost")).to_be_empty()
    second.kill()
    expect(page.locator("#lost")).to_contain_text("The mesh does not answer")
    second.restart()
    expect(page.locator("#lost")).to_be_empty()
    assert "Traceback" not in server.stop()
    expect(page.locator("#lost")).to_contain_text("bagflow web does not answer")
