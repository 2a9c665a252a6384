"""Commands run in the virtual or conda environment that was active where they were submitted."""

import functools
import http.server
import json
import sys
import threading

import pytest

from support.environments import (
    NATIVE_TAG,
    VirtualEnvironment,
    compile_c,
    compiled_package,
    write_files,
    write_wheel,
)
from support.harness import wait_until

SCRIPT = "import fast, hooked, mine, tiny; print(tiny.VERSION, fast.ask(), mine.WORD, hooked.WORD)"
EXPECTED = "the users 42 first hooked\n"


@pytest.fixture
def small(lab, tmp_path):
    """An environment without bagflow, which is quick to scan."""
    return VirtualEnvironment(lab.top / tmp_path.name)


@pytest.mark.parametrize(("agent", "options"), [("far", []), ("poor", []), ("poor", ["--input", "a.py"])])
def test_python_and_console_scripts_are_the_environments(lab, agent, options):
    (lab.mesh.cwd / "a.py").write_text(SCRIPT)
    # The task compiles the module anew, and that must not count as a change to a file outside its directory.
    write_files(lab.top / "lib/src/mine/__pycache__", {f"__init__.{sys.implementation.cache_tag}.pyc": "stale"})
    line = f"{lab.user.python} a.py && python a.py && tiny"
    assert lab.run("run", agent, *options, "--once", line).stdout == 2 * EXPECTED + "tiny the users\n"


def test_an_agents_other_environment_at_the_same_path_is_not_used_silently(lab, small):
    small.install("tiny", "3.0", {"tiny.py": "print('the users')"})
    its_own = ["sh", "-c", f'cp -a {lab.bare.prefix} {small.prefix} && exec "$@"', "sh"]
    agent = lab.start("twin", its_own, env=small.activated(lab.mesh.env))
    try:
        run = functools.partial(lab.run, "run", "twin", "--once", environment=small)
        line = f"true; python -m tiny; {small.python} -I -m tiny"
        assert run(line).stdout == 2 * "the users\n"
        write_files(lab.mesh.cwd, {"direct": f"#!{small.python}\nimport tiny"})
        assert "is not the submitter's environment" in run("./direct", status=1).stderr
        unwatched = ["--input", "direct", "./direct; {} -I -m tiny", ":::", small.python]
        assert lab.run("run", "twin", *unwatched, environment=small).stdout == 2 * "the users\n"
    finally:
        agent.stop()


def test_an_agent_that_sees_an_environment_but_cannot_start_its_python_makes_a_replica(lab, tmp_path):
    seen = VirtualEnvironment(tmp_path / "seen")
    seen.install("tiny", "4.0", {"tiny.py": "print('replicated')"})
    (out_of_reach := lab.top / "python").symlink_to(seen.python.resolve())
    seen.python.unlink()
    seen.python.symlink_to(out_of_reach)
    assert lab.run("run", "far", "--once", "python -m tiny", environment=seen).stdout == "replicated\n"


def test_a_bag_goes_on_without_its_client(lab, small):
    small.install("late", "1.0", compiled_package("late", 7), tag=NATIVE_TAG)
    small.install("mine", "0", {"mine.pth": f"{lab.top}/lib/src\n"})
    (lab.mesh.cwd / "late.txt").write_text("import late, mine; print(late.ask(), mine.WORD)")
    line = 'until [ -e "$TMPDIR/go" ]; do sleep 0.05; done; python late.txt'
    bag = lab.run("submit", "far", "--once", line, environment=small).stdout.strip()
    (lab.mesh.root / "tmpdir" / "go").touch()
    wait_until(lambda: lab.mesh.json("status", bag)[0]["succeeded"])
    assert lab.mesh.run("output", bag).stdout == "7 first\n"


@pytest.mark.parametrize("place", ["mirrored", "shared"])
def test_a_named_bag_runs_again_once_a_package_has_changed(lab, small, tmp_path, place):
    cwd = tmp_path if place == "shared" else lab.mesh.cwd
    run = functools.partial(lab.run, "run", "far", "--name", place, "--once", environment=small, cwd=cwd)
    small.install("counted", "1", {"counted.py": "print('one')\n"})
    assert run("python -m counted").stdout == "one\n"
    assert "reused 1 " in run("python -m counted").stderr
    (small.site / "counted.py").write_text("print('edited')\n")
    assert run("python -m counted").stdout == "edited\n"


@pytest.mark.parametrize("options", [[], ["--workdir", "private"], ["--workdir", "/"]])
def test_a_retry_brings_a_package_that_was_installed_meanwhile(lab, small, options):
    bag = lab.run("submit", "poor", *options, "--once", "python -m forgotten", environment=small).stdout.strip()
    lab.mesh.run("wait", bag, status=1)
    small.install("forgotten", "1", {"forgotten.py": f"print({options})"})
    lab.mesh.run("retry", bag)
    wait_until(lambda: lab.mesh.json("status", bag)[0]["state"] != "running")
    assert lab.mesh.run("output", bag).stdout == f"{options}\n"


def test_what_a_task_does_to_its_environment_does_not_reach_other_bags(lab, small):
    small.install("victim", "1", {"victim.py": "print('whole')\n"})
    site = f"$VIRTUAL_ENV/{small.site.relative_to(small.prefix)}"
    done = lab.mesh.root / "tmpdir" / "edited"
    edit = f'echo "print(0)" >> {site}/victim.py; touch {site}/extra.py {done}; sleep 1000'
    setup = ["--setup", f"test -e {done} || {{ {edit}; }}", "--once"]
    bag = lab.run("submit", "far", *setup, "true", environment=small).stdout.strip()
    wait_until(done.exists)
    check = functools.partial(lab.run, "run", "far", *setup, f"python -m victim; test ! -e {site}/extra.py")
    assert check(environment=small).stdout == "whole\n"
    lab.mesh.run("cancel", bag)
    wait_until(lambda: not any(peer["running"] for peer in lab.mesh.json("peers")))
    assert check(environment=small).stdout == "whole\n"


class CondaEnvironment:
    """Laid out as conda does: a program finds its library by a relative path, and its data by the padded prefix."""

    def __init__(self, prefix):
        self.prefix = prefix
        source = f"""
            #include <stdio.h>
            char path[300] = "{prefix}/share/word.txt";
            void say(void) {{ char word[20]; puts(fgets(word, sizeof word, fopen(path, "r"))); }}
        """
        library = compile_c(source, "-shared", "-fPIC", "-Wl,-soname,libsay.so")
        activation = {"etc/conda/activate.d/say.sh": "export SAY_DATA=$CONDA_PREFIX/share\n"}
        self._install("libsay", {"lib/libsay.so": library, "share/word.txt": "conda"} | activation)
        main = "void say(void); int main(void) { say(); }"
        program = compile_c(main, f"{prefix}/lib/libsay.so", "-Wl,-rpath,$ORIGIN/../lib")
        self._install("say", {"bin/say": program, "bin/again": f"#!/bin/sh\nexec {prefix}/bin/say\n"})
        write_files(prefix, {"etc/conda/activate.d/mine.sh": "export TOKEN=hunter2\n"})

    def activated(self, environment):
        variables = {"CONDA_PREFIX": str(self.prefix), "PATH": f"{self.prefix}/bin:{environment['PATH']}"}
        return variables | {"SAY_DATA": f"{self.prefix}/share", "TOKEN": "hunter2"}

    def _install(self, name, files):
        record = {"name": name, "files": list(files), "url": "https://example.invalid/t/hunter2/"}
        write_files(self.prefix, files | {f"conda-meta/{name}-1-0.json": json.dumps(record)})


def test_condas_programs_find_their_libraries_and_data(lab):
    conda = CondaEnvironment(lab.top / "miniconda")
    line = 'again; cat "$SAY_DATA/word.txt"; echo " ${TOKEN-and no token}"'
    line += '; grep -rl "hunter[2]" "$CONDA_PREFIX" || true'
    for agent in ("far", "poor"):
        assert lab.run("run", agent, "--once", line, environment=conda).stdout == "conda\nconda and no token\n"
    assert lab.files_with_the_secret() == []


def test_uv_installs_the_same_version_of_a_package_built_for_another_platform(lab, small, tmp_path):
    for version, answer in (("1.0", 1), ("2.0", 2)):
        write_wheel(tmp_path / "foreign", "foreign", version, compiled_package("foreign", answer), NATIVE_TAG)
    for name in ("foreign", "unpublished"):
        files = {f"{name}/__init__.py": "", f"{name}/_core.cpython-311-sparc.so": "for another processor"}
        small.install(name, "1.0", files, tag="cp311-cp311-linux_sparc64")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        variables = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{index.server_port}", "UV_NO_CONFIG": "1", "NO_PROXY": "*"}
        agent = lab.start("online", env=variables)
        try:
            run = functools.partial(lab.run, "run", "online", "--once", environment=small)
            assert run("python -c 'import foreign; print(foreign.ask())'").stdout == "1\n"
            told = run("python -c 'import unpublished'", status=1).stderr
            assert told.count("agent online is paused for this bag: uv cannot install unpublished==1.0") == 1
        finally:
            agent.stop()
            index.shutdown()


def test_setup_runs_once_in_a_login_shell_and_may_source_a_file_of_the_users(lab):
    home, log = lab.mesh.root / "home", lab.mesh.root / "setups"
    (home / ".bash_profile").write_text('module() { export LOADED="$2"; }; PATH=/usr/bin:/bin; cd /\n')
    (lab.mesh.cwd / "env.sh").write_text("export SOURCED=yes; unset GONE\n")
    line = f"module load bwa; . ./env.sh; echo $BAGFLOW_AGENT >> {log}"
    options = ["--setup", line, "--env", "GONE=1", "--env", "KEPT=it's kept", "--require", "name=far"]
    done = lab.mesh.run("run", *options, "echo $LOADED $SOURCED ${GONE-gone} $KEPT # {}", ":::", 1, 2, 3)
    assert done.stdout == 3 * "bwa yes gone it's kept\n"
    assert log.read_text() == "far\n"


def test_a_bag_that_waits_for_its_software_says_so_lends_its_core_and_can_be_cancelled(lab):
    bag = lab.mesh.submit("--require", "name=far", "--setup", "sleep 1000", "--once", "true")
    wait_until(lambda: "while their software is prepared: far (--setup)" in lab.mesh.run("explain", bag).stdout)
    assert lab.mesh.run("run", "--require", "name=far", "--once", "echo other").stdout == "other\n"
    lab.mesh.run("cancel", bag)
    wait_until(lambda: not any(peer["running"] for peer in lab.mesh.json("peers")))
