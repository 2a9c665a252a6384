"""What the tests of `up`, `down` and `burst` share. They look at every process, so they need a PID namespace."""

import psutil

import bagflow
from support.harness import wait_until

# It never ends before the file `go` exists, and passes a signal off as a failure of its own.
HELD_TASK = "trap 'exit 1' TERM; until [ -e go ]; do sleep 0.3; done; echo {}"


def up(mesh, *arguments, **keywords):
    """Later commands go to the mesh that it prints."""
    done = mesh.run("up", *arguments, **keywords)
    mesh.env["BAGFLOW_CONNECT"] = done.stdout.strip()
    return done


def ask(mesh, question):
    """Much cheaper than a command, for what is asked repeatedly."""
    with bagflow.Client(mesh.address or mesh.env["BAGFLOW_CONNECT"], key_file=mesh.key_file) as client:
        return question(client)


def peers(mesh):
    return ask(mesh, lambda client: client.peers())


def wait_for_slots(mesh, *slots):
    wait_until(lambda: sorted(peer.slots for peer in peers(mesh)) == sorted(slots), f"agents with {slots} slots")


def wait_for_running(mesh, count):
    wait_until(lambda: sum(peer.running for peer in peers(mesh)) == count, f"{count} running tasks")


def processes(*words):
    """Those with these arguments in a row."""
    wanted = "\0".join(["", *words, ""])
    return [
        each for each in psutil.process_iter(["cmdline"]) if wanted in "\0".join([*(each.info["cmdline"] or ()), ""])
    ]


def agents():
    return processes("-m", "bagflow", "agent")
