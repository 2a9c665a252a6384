"""What watching costs a bag of tiny tasks: `top`, scraped metrics and MQTT all on, against all off.

    python benchmarks/watching.py [--rounds 9] [--tasks 20000]

Each run has two fresh agents of one slot, and `bagflow run true` is timed from its start to its exit. The two
kinds of run take turns, and swap their order every round. When watched, `top` draws into a pseudo-terminal, each
agent is scraped every second, and both publish to a mosquitto that has a subscriber. The watchers share the
machine with the tasks, and have started before the clock does.
"""

import argparse
import contextlib
import http.client
import os
import pty
import termios
import threading
import time
from statistics import median

from measuring import fresh_mesh, summary, wait_until

# isort: split
from support.brokers import Mosquitto  # support has put the tests on the path
from support.harness import free_port

AGENTS = 2
SCRAPE_EVERY_S = 1.0


def keep_scraping(ports, stop, pages):
    while not stop.wait(SCRAPE_EVERY_S):
        for port in ports:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/metrics")
                pages.append(connection.getresponse().read())


def keep_reading(terminal, screens):
    with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as stream:
        while screen := stream.read(65536):
            screens.append(screen)


def seconds_for_bag(mesh, tasks):
    mesh.run("run", "--range", "1-20", "true", "{}")  # warms the caches
    started = time.perf_counter()
    mesh.run("run", "--name", "timed", "--range", f"1-{tasks}", "true", "{}")
    return time.perf_counter() - started


def unwatched(tasks):
    with fresh_mesh() as mesh:
        mesh.start_many(AGENTS)
        return seconds_for_bag(mesh, tasks)


def watched(tasks):
    with fresh_mesh() as mesh, contextlib.closing(Mosquitto(mesh.root)) as broker:
        news, ports = broker.start().subscribe(), [free_port() for _ in range(AGENTS)]
        for port in ports:
            agent = mesh.start("--metrics", f"127.0.0.1:{port}", "--mqtt", broker.url)
            news.wait_for(f"bagflow/agents/{agent.name}", state="online")
        terminal, its_end = pty.openpty()
        termios.tcsetwinsize(terminal, (40, 120))
        mesh.spawn("top", stdin=its_end, stdout=its_end, stderr=its_end, env={"TERM": "xterm-256color"})
        os.close(its_end)
        stop, pages, screens = threading.Event(), [], []
        scraper = threading.Thread(target=keep_scraping, args=(ports, stop, pages), daemon=True)
        scraper.start()
        threading.Thread(target=keep_reading, args=(terminal, screens), daemon=True).start()
        wait_until(lambda: agent.name.encode() in b"".join(screens), "top")
        seconds = seconds_for_bag(mesh, tasks)
        # All three must really have seen the bag.
        news.wait_for(f"bagflow/bags/{mesh.json('status', 'timed')[0]['bag']}", succeeded=tasks)
        wait_until(lambda: b'name="timed"' in b"".join(pages) and b"timed" in b"".join(screens), "the watchers")
        stop.set()
        scraper.join()
        return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tasks", type=int, default=20_000)
    options = parser.parse_args()
    times_s = {unwatched: [], watched: []}
    for number in range(options.rounds):
        for run in reversed(times_s) if number % 2 else times_s:
            times_s[run].append(run(options.tasks))
    for run, seconds in times_s.items():
        print(f"{run.__name__}: {summary(seconds)} s, {options.tasks / median(seconds):,.0f} tasks a second")
    slowdowns = [on / off - 1 for off, on in zip(*times_s.values(), strict=True)]
    print(f"slower when watched, round by round: {summary(slowdowns, '+.1%')}")


if __name__ == "__main__":
    main()
