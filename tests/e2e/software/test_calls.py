"""Calls get their client's packages on agents that have only bagflow."""

import json

import pytest

from support.environments import NATIVE_TAG, VirtualEnvironment, compiled_package

SURVEY = """
import json, sys

def survey():
    import importlib.metadata, importlib.resources, importlib.util, pathlib, subprocess, sys
    import fast, hooked, mine, space.a, space.b, tiny
    return {
        "versions": [tiny.VERSION, importlib.metadata.version("tiny")],
        "compiled": fast.ask(),
        "editable": [mine.WORD, importlib.resources.files("mine").joinpath("data.txt").read_text(), hooked.WORD],
        "namespace": space.a.A + space.b.B,
        "entry point": importlib.metadata.entry_points(group="lab")["first"].load(),
        "data": pathlib.Path(sys.prefix, "share/tables/t.txt").read_text(),
        "pth": "early" in sys.modules,
        "agent's own": importlib.util.find_spec("agents_only"),
        "child": subprocess.check_output([sys.executable, "-c", "import plugin, mine; print(mine.WORD)"], text=True),
    }

with pool(sys.argv[1], **json.loads(sys.argv[2])) as executor:
    print(json.dumps([survey(), executor.submit(survey).result()]))
"""


@pytest.mark.parametrize(("agent", "keywords"), [("far", {}), ("poor", {}), ("poor", {"workdir": "private"})])
def test_a_call_finds_what_it_would_at_home(lab, agent, keywords):
    at_home, on_agent = json.loads(lab.python(SURVEY, agent, json.dumps(keywords)).stdout)
    assert at_home["versions"] == ["the users", "2.0"]
    assert on_agent == at_home


def test_two_of_three_agents_lack_a_compiled_and_an_editable_package(lab):
    script = """
        import os, time, fast, mine
        def work(_):
            time.sleep(0.02)
            return os.environ["BAGFLOW_AGENT"], fast.ask(), mine.WORD
        with bagflow.Executor() as executor:
            seen = set()
            while len(seen) < 3:
                seen.update(executor.map(work, range(24)))
        print(sorted(seen))
    """
    near = lab.mesh.start(name="near", prefix=lab.user.as_python())
    try:
        done = lab.python(script)
    finally:
        near.stop()
    assert (done.stdout, done.stderr) == (f"{[(name, 42, 'first') for name in ('far', 'near', 'poor')]}\n", "")
    assert not (near.state_dir / "software").exists()


def test_only_what_is_used_moves_and_an_edit_or_a_restart_moves_nothing(lab):
    environment = VirtualEnvironment(lab.top / "large").with_bagflow()
    environment.install("fast", "1.0", compiled_package("fast", 42), tag=NATIVE_TAG)
    environment.install("heavy", "1.0", {"heavy/__init__.py": "", "heavy/weights.bin": bytes(100_000)})
    environment.install("mine", "0", {"mine.pth": f"{lab.top}/lib/src\n"})
    script = """
        def word():
            import fast, mine
            return mine.WORD, fast.ask()
        print(*pool("far").submit(word).result())
    """
    source = lab.top / "lib/src/mine/__init__.py"
    assert lab.python(script, environment=environment).stdout == "first 42\n"
    stored = lab.stored("far")
    assert any(path.endswith("libfast.so") for path in stored)
    assert not any(path.endswith("weights.bin") for path in stored)

    lab.mesh.agent("far").restart()
    lab.mesh.wait_for_peers(len([agent for agent in lab.mesh.agents if agent.is_alive]))
    source.write_text("WORD = 'the second'\n")
    try:
        assert lab.python(script, environment=environment).stdout == "the second 42\n"
    finally:
        source.write_text("WORD = 'first'\n")
    assert lab.stored("far") == stored


def test_an_agent_with_an_equal_environment_uses_its_own(lab):
    twin = VirtualEnvironment(lab.top / "twin").with_bagflow()
    twin.install("tiny", "0.1", {"tiny/__init__.py": "VERSION = 'the agents'\n"})
    twin.install("agents_only", "1", {"agents_only.py": ""})
    script = "print(pool('far').submit(lambda: __import__('sys').prefix).result())"
    assert lab.python(script, environment=twin).stdout == f"{lab.bare.prefix}\n"


def test_an_agent_that_sees_the_environment_runs_calls_in_it(lab):
    seen = VirtualEnvironment(lab.mesh.root / "seen").with_bagflow()
    seen.install("tiny", "3.0", {"tiny/__init__.py": "VERSION = 'seen'\n"})
    script = "print(pool('far').submit(lambda: __import__('tiny').__file__).result())"
    assert lab.python(script, environment=seen).stdout == f"{seen.site}/tiny/__init__.py\n"


def test_setup_sets_the_variables_of_calls_and_an_agent_where_it_fails_is_named_once(lab):
    script = """
        import logging, os, sys, time
        os.environ["PATH"] = f"{sys.prefix}/bin:{os.environ['PATH']}"
        os.environ["WORD"] = "the client's"
        warnings = []
        logging.getLogger("bagflow").addFilter(lambda record: warnings.append(record) or True)
        line = '[ $BAGFLOW_AGENT = far ] || { echo no such module >&2; exit 3; }; export WORD="$(tiny)"'
        with bagflow.Executor(setup=line) as executor:
            seen = set()
            while not warnings or not seen:
                seen.update(executor.map(lambda _: time.sleep(0.05) or os.environ["WORD"], range(8)))
        print(seen)
    """
    done = lab.python(script)
    assert done.stdout == "{'tiny the users'}\n"
    reason = "its --setup line exited with status 3, and printed: no such module"
    assert done.stderr == f"warning: agent poor is paused for this bag: {reason}\n"


def test_an_environments_secrets_reach_no_agent(lab):
    lab.mesh.run("wait", lab.run("submit", "poor", "--workdir", "/", "--once", "tiny").stdout.strip())
    assert any(path.endswith("/mine-0.dist-info/METADATA") for path in lab.stored("poor"))
    assert lab.files_with_the_secret() == []
