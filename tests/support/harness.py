"""Real agents on loopback, and the `bagflow` command, in a home directory of their own."""

import contextlib
import json
import os
import random
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from bagflow_common.security.keys import write_new_key

BAGFLOW = [sys.executable, "-P", "-m", "bagflow"]
# Only a failing test waits this long, so it can allow for a heavily loaded machine.
PATIENCE_S = 90


def wait_until(condition, what=None, timeout_s=PATIENCE_S):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(pause_s)
        pause_s = min(0.25, pause_s * 1.5)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """It is below Linux's ephemeral ports, so no other connection takes it before its server has started."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Agent:
    """One `bagflow agent` process, and its later incarnations."""

    def __init__(self, mesh, name, arguments, env, prefix):
        self.name = name
        self.state_dir = mesh.root / f"{name}.state"
        self.log_path = mesh.root / f"{name}.log"
        self.address = None
        self._mesh, self._arguments, self._env, self._prefix = mesh, arguments, env, prefix
        self._launch()

    def _launch(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._prefix, *BAGFLOW, "agent", *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._mesh.root,
                env=self._mesh.env | self._env,
            )
        self.pid = self.process.pid

    def wait_until_serving(self):
        if "--no-listen" in self._arguments:
            return self
        assert select.select([self.process.stdout], [], [], PATIENCE_S)[0], f"{self.name} did not start"
        line = self.process.stdout.readline().decode()
        assert line.startswith("listening on "), f"{self.name} did not start:\n{line}{self.log()}"
        self.address = line.split()[-1]
        return self

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log(), f"{text!r} in the log of {self.name}")

    @property
    def is_alive(self):
        return self.process.poll() is None

    def wait(self):
        """Returns its exit status."""
        return self.process.wait(PATIENCE_S)

    def kill(self):
        self.process.kill()
        self.wait()

    def stop(self):
        """Asks it to leave, and returns its exit status."""
        self.process.terminate()
        return self.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def restart(self):
        """Kills it if it still runs, and starts it with the same state directory and port."""
        self.kill()
        self.process.stdout.close()
        if self.address:
            self._arguments = [*self._arguments, "--listen", self.address]
        self._launch()
        return self.wait_until_serving()


class Mesh:
    """Starts with no agents. Commands run in `cwd`, and connect to the oldest agent that is alive."""

    def __init__(self, root: Path):
        self.root = root
        self.cwd = root / "cwd"
        self.agents = []
        self._commands = []
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("BAGFLOW_", "SLURM_"))}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling anew would triple the cost of every command
        for variable in ("HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
            directory = root / variable.lower()
            directory.mkdir(parents=True)
            self.env[variable] = str(directory)
        self.cwd.mkdir()
        self.key_file = root / "xdg_config_home" / "bagflow" / "mesh.key"
        self.key = write_new_key(self.key_file)

    @property
    def address(self):
        return next((agent.address for agent in self.agents if agent.address and agent.is_alive), None)

    def launch(self, *options, name=None, slots=1, join=True, env=None, prefix=()):
        """Starts an agent without waiting. `join` is an agent, True for the mesh, or False for nobody.

        `options` come last, so they override the defaults. `prefix` is a command to run it under.
        """
        name = name or f"a{len(self.agents) + 1}"
        options = [str(option) for option in options]
        arguments = ["--name", name, "--state-dir", str(self.root / f"{name}.state")]
        if slots is not None:
            arguments += ["--slots", str(slots)]
        if "--no-listen" not in options:
            arguments += ["--listen", "127.0.0.1:0"]
        if seed := (self.address if join is True else join and join.address):
            arguments += ["--join", seed]
        self.agents.append(Agent(self, name, arguments + options, env or {}, list(prefix)))
        return self.agents[-1]

    def start(self, *options, **keywords):
        """Like `launch`, but returns once the agent serves and, if it joins, has a neighbour."""
        return self.start_many(1, *options, **keywords)[0]

    def start_many(self, count, *options, **keywords):
        if count > 1 and self.address is None:
            return [self.start(*options, **keywords), *self.start_many(count - 1, *options, **keywords)]
        agents = [self.launch(*options, **keywords) for _ in range(count)]
        for agent in agents:
            agent.wait_until_serving()
            if "--join" in agent.process.args:
                agent.wait_for_log("joined the mesh")
        return agents

    def spawn(self, *arguments, via=None, env=None, prefix=(), **keywords):
        """Starts `bagflow ARGUMENTS` and returns its Popen, with pipes of text. `via` is the agent to connect to."""
        address = via.address if via else self.address
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*prefix, *BAGFLOW, *(word if isinstance(word, bytes) else str(word) for word in arguments)],
            env=self.env | ({"BAGFLOW_CONNECT": address} if address else {}) | (env or {}),
            **({"cwd": self.cwd, "text": True} | pipes | keywords),
        )
        self._commands.append(process)
        return process

    def run(self, *arguments, status=0, input=None, **keywords):
        """Runs `bagflow ARGUMENTS`, and checks its exit status unless that is None. Pass text=False for bytes."""
        if input is not None:
            keywords["stdin"] = subprocess.PIPE
        process = self.spawn(*arguments, **keywords)
        stdout, stderr = process.communicate(input, timeout=2 * PATIENCE_S)
        assert status in (None, process.returncode), f"{arguments} ended with {process.returncode}:\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, command, *arguments, **keywords):
        """The rows of a looking command."""
        return [json.loads(line) for line in self.run(command, "--json", *arguments, **keywords).stdout.splitlines()]

    def submit(self, *arguments, **keywords):
        """Returns the bag's id."""
        return self.run("submit", *arguments, **keywords).stdout.strip()

    def wait_for_peers(self, count, **keywords):
        wait_until(lambda: len(self.json("peers", **keywords)) == count, f"a mesh of {count}")

    def agent(self, name):
        return next(agent for agent in self.agents if agent.name == name)

    def close(self):
        for process in [*self._commands, *(agent.process for agent in self.agents)]:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass
