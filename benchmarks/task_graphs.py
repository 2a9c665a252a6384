"""Graphs of Python calls: bagflow beside Dask and Ray, and real workflows on a wide-area mesh.

    python benchmarks/task_graphs.py SHAPES.py [--workflows DIRECTORY] [--rounds 3] [FIGURE ...]

SHAPES.py defines the graphs for any system that takes futures as arguments, and the reference for a workflow.
DIRECTORY has a CSV file for each workflow.
"""

import argparse
import contextlib
import importlib
import json
import statistics
import sys
import time
from pathlib import Path

from peers import python_with_peers
from python_calls import SLOTS, run_isolated

PEERS = ("dask", "ray")
TARGETS = {"chain": 4, "tree": 10, "stencil": 3, "arrays": 0.5}
SITE_RTT_MS = ",a,b,c\na,0.5,40,80\nb,40,0.5,60\nc,80,60,0.5\n"
WORKFLOW_S = 30
WORKFLOW_BYTES = 30e6
SETTLING_S = 10


@contextlib.contextmanager
def open_bagflow():
    import bagflow

    with bagflow.Executor(local=1, slots=SLOTS) as pool:
        yield pool.submit, result_of


@contextlib.contextmanager
def open_dask():
    from distributed import Client

    with Client(n_workers=SLOTS, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
        yield (lambda *call: client.submit(*call, pure=False)), result_of


@contextlib.contextmanager
def open_ray():
    import ray

    # Ray takes only plain functions, which NumPy's are not.
    apply = ray.remote(lambda function, *arguments: function(*arguments))
    ray.init(num_cpus=SLOTS, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        yield apply.remote, ray.get
    finally:
        ray.shutdown()


SYSTEMS = {"bagflow": open_bagflow, "dask": open_dask, "ray": open_ray}


def result_of(future):
    return future.result()


def seconds_for(shape, *arguments):
    started = time.perf_counter()
    shape(*arguments)
    return time.perf_counter() - started


def measure_shapes(module_name, system):
    """Runs in a process of its own. Every system first starts its workers and imports NumPy in them."""
    graphs = importlib.import_module(module_name)
    with SYSTEMS[system]() as (submit, result):
        graphs.tree(submit, result, 64)
        graphs.arrays(submit, result, 8, 1)
        seconds = {name: seconds_for(shape, submit, result) for name, shape in graphs.SHAPES.items()}
    Path("figures.json").write_text(json.dumps(seconds))


def shapes(graphs, options):
    """Seconds for each shape on two slots."""
    from measuring import summary

    samples = {system: [] for system in SYSTEMS}
    for _ in range(options.rounds):
        for system, rounds in samples.items():
            python = python_with_peers() if system in PEERS else sys.executable
            arguments, path = ("--measure", graphs.__name__, system), str(options.shapes.parent)
            rounds.append(run_isolated(python, *arguments, script=__file__, PYTHONPATH=path))
    print("| Shape |", " | ".join(SYSTEMS), "| Speed over the faster peer's | Target |")
    for name, target in TARGETS.items():
        seconds = {system: [figures[name] for figures in rounds] for system, rounds in samples.items()}
        ratio = min(statistics.median(seconds[peer]) for peer in PEERS) / statistics.median(seconds["bagflow"])
        print(f"| `{name}` |", " | ".join(map(summary, seconds.values())), f"| {ratio:.2f} | {target} |")


def growth(graphs, options):
    """The rate of a graph of 100,000 calls over that of one of 10,000 (target: 0.8)."""
    from measuring import summary

    def rate(shape, **size):
        with open_bagflow() as (submit, result):
            graphs.tree(submit, result, 64)
            started = time.perf_counter()
            return shape(submit, result, **size) / (time.perf_counter() - started)

    for name, parameter, small in (("chain", "length", 10_000), ("tree", "leaves", 5_000), ("stencil", "steps", 1_250)):
        shape = graphs.SHAPES[name]
        sizes = {parameter: 10 * small}, {parameter: small}
        print(name, summary([rate(shape, **sizes[0]) / rate(shape, **sizes[1]) for _ in range(options.rounds)]))


def workflows(graphs, options):
    """The reference's time over ours, on six agents at three emulated sites (target: 0.9)."""
    import bagflow
    from measuring import fresh_mesh, summary

    slots = 6 * options.slots
    with fresh_mesh() as mesh:
        (rtt_path := mesh.root / "rtt.csv").write_text(SITE_RTT_MS)
        for site in "abc":
            mesh.start_many(2, "--label", f"site={site}", "--emulate-rtt", rtt_path, slots=options.slots)
        time.sleep(SETTLING_S)
        for path in sorted(options.workflows.glob("*.csv")):
            steps = graphs.read(path)
            time_scale = WORKFLOW_S / graphs.reference_s(steps, slots)
            steps = graphs.read(path, time_scale, WORKFLOW_BYTES / sum(step.output_bytes for step in steps))
            ratios = []
            for _ in range(options.rounds):
                with bagflow.Executor(connect=mesh.address, key_file=mesh.key_file) as pool:
                    ratios.append(graphs.reference_s(steps, slots) / graphs.replay(pool.submit, result_of, steps))
            print(path.stem, summary(ratios), flush=True)


FIGURES = {figure.__name__: figure for figure in (shapes, growth, workflows)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", type=lambda text: Path(text).resolve())
    parser.add_argument("--workflows", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slots", type=int, default=2, help="of each agent that runs the workflows")
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"some of: {', '.join(FIGURES)}")
    options = parser.parse_intermixed_args()
    names = options.figures or list(FIGURES)
    if unknown := set(names) - FIGURES.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(FIGURES)}")
    if "workflows" in names and not options.workflows:
        parser.error("the figure `workflows` needs --workflows")
    sys.path.insert(0, str(options.shapes.parent))
    graphs = importlib.import_module(options.shapes.stem)
    for name in names:
        print(f"\n{FIGURES[name].__doc__}", flush=True)
        FIGURES[name](graphs, options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_shapes(*sys.argv[2:])
    else:
        main()
