"""What agents are told of an Executor, and what they keep."""

import os

from support.harness import PATIENCE_S, wait_until
from support.isolation import require_namespaces, with_hidden


def files_with(marker, directory):
    found = []
    for folder, _, names in os.walk(directory):
        for path in (os.path.join(folder, name) for name in names):
            try:
                with open(path, "rb") as file:
                    found += [path] * (marker.encode() in file.read())
            except OSError:  # it is a socket, or has just been deleted
                pass
    return found


def test_no_disk_holds_the_environment_a_module_or_an_argument(mesh, scripts):
    require_namespaces()
    mesh.start(slots=0)
    mesh.start_many(2, prefix=with_hidden(scripts.directory, []))
    scripts.write("credentials.py", "PASSWORD = 'unimported-marker'")
    scripts.write("helper.py", "def work():\n    import lazy\n    return lazy.WORD  # module-marker")
    scripts.write("lazy.py", "WORD = 'lazy-marker'")
    client = scripts.spawn(
        mesh,
        """
        import os, bagflow, helper
        from bagflow.executor.generations import ModuleVersions

        asked, find = set(), ModuleVersions.find
        ModuleVersions.find = lambda self, name: (asked.add(name), find(self, name))[1]
        TOKEN = os.environ["TOKEN"]

        with bagflow.Executor() as pool:
            assert pool.submit(os.getenv, "TOKEN").result() == TOKEN
            assert set(pool.map(lambda _: TOKEN, range(30))) == {TOKEN}
            assert pool.submit(helper.work).result() == "lazy-marker"
            for repeats in (1, 500, 500, 100_000):
                assert pool.submit(str.lower, "argument-marker" * repeats).result() == "argument-marker" * repeats
            print(*sorted(asked), flush=True)
            input()
        """,
        env={"TOKEN": "token-marker"},
    )
    assert client.stdout.readline() == "helper lazy\n", client.communicate(timeout=PATIENCE_S)
    for marker in ("token-marker", "unimported-marker", "module-marker", "lazy-marker"):
        assert not files_with(marker, mesh.root)
    client.kill()  # so it has no chance to tidy up
    wait_until(lambda: not files_with("argument-marker", mesh.root))
    assert files_with(mesh.json("status")[0]["bag"], mesh.root)


def test_only_an_agent_that_runs_a_call_asks_for_the_environment(mesh, scripts):
    mesh.start_many(2)
    mesh.start("--label", "role=worker")
    source = """
        import bagflow
        from bagflow.executor.generations import Generations

        questions, read = [], Generations.read
        Generations.read = lambda self, *question: (questions.append(question), read(self, *question))[1]
        with bagflow.Executor(require={"role": "worker"}) as pool:
            print(sum(pool.map(abs, range(100))), len(questions))
        """
    assert scripts.run(mesh, source) == "4950 1\n"
