"""How soon each view of `bagflow web` opens in Chromium, and how much an open page slows a bag.

    python benchmarks/web.py [PART...]

Each round starts a new `bagflow web`, which has nothing cached. A view is open at the browser's load event, and
complete once no part of it waits for the mesh. The browser shares the machine with the agents. The targets are 1 s
and 5%.
"""

import argparse
import collections
import time

import bagflow
from measuring import fresh_mesh, summary, wait_until

# isort: split
from support.pages import WebServer, chromium  # measuring has put the tests on the path

SITES = 8
AGENTS_STARTED_AT_ONCE = 8
FAILING_SHARE = 1000  # one task in so many fails
SETTLE_S = 1.0
LAPTOP = {"width": 1440, "height": 900}
# By the browser's own clock, which starts with the navigation.
TIMES_MS = """async () => {
    while (document.querySelector(".loading")) await new Promise((resume) => setTimeout(resume, 10));
    const opened = performance.getEntriesByType("navigation")[0].loadEventStart;
    const wasUpdated = performance.getEntriesByType("resource").some((entry) => entry.initiatorType === "fetch");
    return [opened, wasUpdated ? performance.now() : opened];
}"""


def time_views(browser, mesh, rounds, bag, tasks, is_searchable=True):
    opened_s, complete_s = collections.defaultdict(list), collections.defaultdict(list)
    print(f"  {tasks:,} tasks, {mesh.json('status', bag)[0]['running']} running on {len(mesh.json('peers'))} agents")
    with browser.new_page(viewport=LAPTOP) as page:
        for number in range(rounds):
            server, path = WebServer(mesh), f"/bags/{bag}"
            views = {
                "mesh": server.url("/"),
                "agent": server.url("/agent", name="a1"),
                "bags": server.url("/bags"),
                "bag": server.url(path),
                "failed tasks": server.url(path, state="failed"),
                "last tasks": server.url(path, first=tasks - 10),
                "task": server.url(f"{path}/tasks/{tasks // 2}"),
            }
            if is_searchable:  # for a new value at the bag's end each time, since the keeper remembers searches
                views["search"] = server.url(path, q=tasks - number)
            for view, url in views.items():
                response = page.goto(url)
                opened_ms, complete_ms = page.evaluate(TIMES_MS)
                opened_s[view].append(opened_ms / 1000)
                complete_s[view].append(complete_ms / 1000)
                assert response.ok and not page.locator("#error, #lost p").count(), page.inner_text("body")
            assert not is_searchable or page.locator("#tasks tbody tr").count() == 1
            page.goto("about:blank")
            server.stop()
    for view in views:
        print(f"  {view}: open in {summary(opened_s[view])} s, complete in {summary(complete_s[view])} s", flush=True)


def calls(browser, options):
    """A million finished Python calls, of which one in a thousand has failed."""
    with fresh_mesh() as mesh:
        mesh.start_many(2)

        def call(number):
            return 1 / (number % FAILING_SHARE)

        with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
            waiting = collections.deque()
            for number in range(options.tasks):
                waiting.append(pool.submit(call, number))
                if len(waiting) > 20_000:
                    waiting.popleft().exception()
            for future in waiting:
                future.exception()
            [status] = mesh.json("status")
            assert status["total"] == options.tasks and status["failed"]
            time_views(browser, mesh, options.rounds, status["bag"], options.tasks, is_searchable=False)


def commands(browser, options):
    """A running bag of a million commands of 0.05 s, of which one in a thousand fails."""
    with fresh_mesh() as mesh:
        mesh.start_many(2, slots=4)
        bag = mesh.submit("--range", f"1-{options.tasks}", f"sleep 0.05; [ $(({{}} % {FAILING_SHARE})) != 1 ]")
        wait_until(lambda: mesh.json("status", bag)[0]["failed"], "a failure")
        time_views(browser, mesh, options.rounds, bag, options.tasks)


def agents(browser, options):
    """200 real agents at eight sites, all running tasks, in 12 GB. To fit two cores, they form a star."""
    with fresh_mesh() as mesh:
        hub = mesh.start("--label", "site=site0")
        for first in range(1, options.agents, AGENTS_STARTED_AT_ONCE):
            numbers = range(first, min(first + AGENTS_STARTED_AT_ONCE, options.agents))
            for agent in [mesh.launch("--no-listen", "--label", f"site=site{it % SITES}", join=hub) for it in numbers]:
                agent.wait_for_log("joined the mesh")
        mesh.wait_for_peers(options.agents)
        tasks = 20 * options.agents
        bag = mesh.submit("--range", f"1-{tasks}", "sleep $((20 + {} % 20))")
        wait_until(lambda: mesh.json("status", bag)[0]["succeeded"], "a result")
        time_views(browser, mesh, options.rounds, bag, tasks)


def slowdown(browser, options):
    """The rate of a bag of 400,000 `true` on two agents, with no page and with one view open, in turns."""
    with fresh_mesh() as mesh, browser.new_page(viewport=LAPTOP) as page:
        mesh.start_many(2)
        server, bag = WebServer(mesh), mesh.submit("--range", f"1-{options.timed_tasks}", "true", "{}")
        views = {"no page": "about:blank", "mesh": server.url("/"), "bag": server.url(f"/bags/{bag}")}
        rates, updates = {view: [] for view in views}, []
        page.on("response", lambda response: response.ok and updates.append(response.url))
        with bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
            status = client.bag(bag).status
            for number in range(options.rounds + 2):
                turn = number % len(views)
                for view in [*views][turn:] + [*views][:turn]:
                    page.goto(views[view])
                    page.wait_for_timeout(1000 * SETTLE_S)
                    updates.clear()
                    before, began = status().succeeded, time.perf_counter()
                    page.wait_for_timeout(1000 * options.turn_s)
                    rates[view].append((status().succeeded - before) / (time.perf_counter() - began))
                    assert view == "no page" or views[view] in updates, "the page has not followed the bag"
            assert status().pending, "the bag ended too soon"
    print(f"  no page: {summary(rates['no page'], ',.0f')} tasks a second, of {options.timed_tasks:,}")
    for view in [*views][1:]:
        slower = [off / on - 1 for off, on in zip(rates["no page"], rates[view], strict=True)]
        print(f"  {view}: slower by {summary(slower, '+.1%')}")


PARTS = {part.__name__: part for part in (calls, commands, agents, slowdown)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--rounds", type=int, default=3, help="slowdown has two more")
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--timed-tasks", type=int, default=400_000)
    parser.add_argument("--turn-s", type=float, default=6.0)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(PARTS)}")
    with chromium() as browser:
        for name in options.parts or PARTS:
            print(f"\n{PARTS[name].__doc__}", flush=True)
            PARTS[name](browser, options)


if __name__ == "__main__":
    main()
