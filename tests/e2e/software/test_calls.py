"""Calls get their client's packages on agents that have only bagflow."""

import json
import os

import pytest

from support.environments import VirtualEnvironment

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


def test_only_what_is_used_moves_and_an_edit_or_a_restart_moves_nothing(lab):
    script = """
        def word():
            import fast, mine
            return mine.WORD, fast.ask()
        print(*pool("far").submit(word).result())
    """
    source = lab.top / "lib/src/mine/__init__.py"
    assert lab.python(script).stdout == "first 42\n"
    stored = lab.stored("far")
    assert any(path.endswith("libfast.so") for path in stored)
    assert not any(path.endswith("weights.bin") for path in stored)

    lab.mesh.agent("far").restart()
    lab.mesh.wait_for_peers(len([agent for agent in lab.mesh.agents if agent.is_alive]))
    source.write_text("WORD = 'the second'\n")
    try:
        assert lab.python(script).stdout == "the second 42\n"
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
    lab.python(SURVEY, "poor", '{"workdir": "private"}')
    lab.run("submit", "poor", "--once", "tiny")
    for agent in lab.mesh.agents:
        for folder, _, names in os.walk(agent.state_dir):
            for path in (os.path.join(folder, name) for name in names if "/work/" not in folder):
                if os.path.isfile(path) and not os.path.islink(path):
                    with open(path, "rb") as file:
                        assert b"hunter2" not in file.read(), path
