"""How much sooner `burst` finishes with a second pool while Slurm's queue is blocked for a minute.

160 tasks of `sleep 1`, one standing slot, and a Slurm and a Ray pool of two agents of two slots each. Both pools
declare a start-up of 10 s, since Ray's default is for a node that has to boot, and this one is running. Each run has
its own servers in private namespaces, so it needs root, Slurm and Ray. The two runs mostly sleep, and go side by side.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time

from measuring import fresh_mesh, wait_until

# isort: split
from support.deploy_servers import start_ray, start_slurm
from support.isolation import GIB, isolated_command, mount_tmpfs

BLOCKED_S = 60
IDLE_S = 10
START_UP_S = 10
RAY_CORES = 8  # twice the pool's limit, so that Ray does not enforce it
POOL = '[[pool]]\nprovider = "{0}"\nlimit = 2\nslots = 2\nstart-up = {1}\nidle-exit = {2}\nlabel = "pool={0}"\n'


def measure(providers):
    import bagflow

    mount_tmpfs("/srv", "512m")
    tempfile.tempdir = "/srv"  # it goes with the namespace
    with fresh_mesh() as mesh:
        free_cores = start_ray(mesh, RAY_CORES) if "ray" in providers else lambda: RAY_CORES
        slurm = start_slurm(mesh)
        slurm("scontrol", "update", "partition=main", "state=down")
        pools = "".join(POOL.format(provider, START_UP_S, IDLE_S) for provider in providers)
        (mesh.cwd / "pools.toml").write_text(pools)
        mesh.start("--listen", "0.0.0.0:0")
        address = mesh.address.replace("0.0.0.0", "127.0.0.1")
        mesh.spawn("burst", "pools.toml", "--connect", address, stderr=None)
        with bagflow.Client(address, key_file=mesh.key_file) as client:
            sizes, ray_agents = [], set()

            def ray_slots():
                """By the mesh's count or by Ray's, whichever is more."""
                joined = [peer for peer in client.peers() if peer.labels.get("pool") == "ray"]
                ray_agents.update(peer.name for peer in joined)
                sizes.append(max(sum(peer.slots for peer in joined), int(RAY_CORES - free_cores())))
                return sizes[-1]

            began = time.time()
            unblock = threading.Timer(BLOCKED_S, slurm, ["scontrol", "update", "partition=main", "state=up"])
            unblock.start()
            bag = client.submit("sleep 1; : {}", range(160))
            while client.status()[0].pending:
                ray_slots()
                time.sleep(0.5)
            results = list(bag.results())
            ended = max(result.started + result.seconds for result in results)
            wait_until(lambda: not ray_slots())
            # The pool is idle from its own last task, which may end before the bag does.
            ray_ends = [result.started + result.seconds for result in results if result.agent in ray_agents]
            empty_s = time.time() - max(ray_ends, default=ended)
            unblock.cancel()
        standing = mesh.agents[0].name
        helped_s = min(result.started for result in results if result.agent != standing) - began
        assert [result.state for result in results] == ["succeeded"] * 160
        figures = {"seconds": ended - began, "helped_s": helped_s, "ray_slots": max(sizes), "empty_s": empty_s}
        print(json.dumps(figures), flush=True)
        os._exit(0)  # the servers end with the namespace


def main():
    commands = [[sys.executable, __file__, *providers] for providers in (["slurm"], ["slurm", "ray"])]
    env = os.environ | {"BAGFLOW_TEST_ISOLATED": "1"}
    runs = [
        subprocess.Popen(isolated_command(argv, network=True, memory_bytes=16 * GIB), env=env, stdout=subprocess.PIPE)
        for argv in commands
    ]
    outputs = [run.communicate()[0] for run in runs]
    if any(run.returncode for run in runs):
        sys.exit("a run failed, as shown above")
    alone, both = map(json.loads, outputs)
    sooner = 1 - both["seconds"] / alone["seconds"]
    print(f"Slurm alone {alone['seconds']:.1f} s; with Ray {both['seconds']:.1f} s, {sooner:.0%} sooner")
    print(f"a pool ran its first task after {alone['helped_s']:.1f} s; with Ray after {both['helped_s']:.1f} s")
    print(f"Ray's pool had at most {both['ray_slots']} of 4 slots, and was empty after {both['empty_s']:.1f} s idle")
    print(f"start-up {START_UP_S} s, idle time {IDLE_S} s; load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    measure(sys.argv[1:]) if sys.argv[1:] else main()
