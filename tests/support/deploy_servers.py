"""A real sshd, Slurm and Ray. Only for private network and PID namespaces, with which they end."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from support.harness import wait_until
from support.isolation import mount_tmpfs, require

NEAR, FAR = "10.9.8.1", "10.9.8.2"
SYSTEM_PYTHON = "/usr/bin/python3"
_PRINT_ABI = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"
_RAY_CLUSTER = """
import json, sys, ray, ray.cluster_utils, ray.experimental.internal_kv
cluster = ray.cluster_utils.Cluster()
for line in sys.stdin:
    if line.startswith("python="):
        store, place = ray.experimental.internal_kv, {"namespace": b"cluster"}
        metadata = json.loads(store._internal_kv_get(b"CLUSTER_METADATA", **place))
        metadata["python_version"], line = line.strip().removeprefix("python="), ""
        store._internal_kv_put(b"CLUSTER_METADATA", json.dumps(metadata), **place)
    for cores in line.split():
        cluster.add_node(num_cpus=int(cores), include_dashboard=False, object_store_memory=80_000_000)
    ray.is_initialized() or ray.init(cluster.address, logging_level="error")
    print("free", ray.available_resources().get("CPU", 0), flush=True)
"""


def _require(*programs):
    require(os.environ.get("USER", "root") == "root" and os.geteuid() == 0, "these servers need root")
    for program in programs:
        require(shutil.which(program), f"{program} is not installed")
    assert {name for _, name in socket.if_nameindex()} <= {"lo", "near", "far", "sit0", "tunl0"}, "not isolated"


def _run(mesh, *argv):
    done = subprocess.run(list(map(str, argv)), env=mesh.env, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout


def shell(mesh, script):
    return _run(mesh, "sh", "-ec", script)


def _serve(mesh, *argv):
    with (mesh.root / f"{Path(argv[0]).name}.log").open("a") as log:
        subprocess.Popen(list(map(str, argv)), env=mesh.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def link_far(mesh):
    """Makes the network namespace `far`. /run must be private."""
    shell(mesh, "ip netns add far; ip link add near type veth peer name far netns far; ip -n far link set lo up")
    shell(mesh, f"ip address add {NEAR}/30 dev near; ip -n far address add {FAR}/30 dev far")
    shell(mesh, "ip link set near up; ip -n far link set far up")


def start_sshd(mesh):
    """In a network of its own at FAR, for a user who is not root and whose pip has no index. Returns that user's home.

    The host `broken` refuses connections, `inner` is behind a jump host, and most other names lead straight there.
    The jump host of `past-stranger` has an unknown key, and that of `past-keyless` wants a password.
    """
    _require("sshd", "ssh", SYSTEM_PYTHON)
    abi = [_run(mesh, python, "-c", _PRINT_ABI) for python in (sys.executable, SYSTEM_PYTHON)]
    require(abi[0] == abi[1], f"{SYSTEM_PYTHON} cannot load this Python's libraries")
    root, home = mesh.root, Path("/run/guest")
    mount_tmpfs("/run", "1g")
    Path("/run/sshd").mkdir()
    home.mkdir()
    os.chown(home, 54321, 54321)
    (root / "passwd").write_text(f"{Path('/etc/passwd').read_text()}guest:*:54321:54321::{home}:/bin/sh\n")
    shell(mesh, f"mount --bind {root}/passwd /etc/passwd")
    link_far(mesh)
    _run(mesh, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / "id")
    shutil.copy(root / "id.pub", "/run/authorized")
    options = ["AuthorizedKeysFile=/run/authorized", "StrictModes=no", "PidFile=none", "SetEnv=PIP_NO_INDEX=1"]
    options += ["Port=22", "Port=2222"]
    sshd = [shutil.which("sshd"), "-De", "-f", "/dev/null", "-h", root / "id", *(f"-o{each}" for each in options)]
    _serve(mesh, "ip", "netns", "exec", "far", *sshd)
    (root / "ssh_config").write_text(
        "Host stranger\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking ask\n"
        "Host past-stranger\nProxyJump stranger\n"
        "Host keyless\nPubkeyAuthentication no\nHost past-keyless\nProxyJump keyless\n"
        "Host ::1\nHostName ::1\nProxyJump gate\n"
        "Host broken\nPort 23\nHost inner\nHostName 127.0.0.1\nProxyJump gate\n"
        f"Host *\nHostName {FAR}\nUser guest\nIdentityFile {root}/id\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {root}/known\nStrictHostKeyChecking accept-new\n"
    )
    (wrapper := root / "bin" / "ssh").parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/ssh_config "$@"\n')
    wrapper.chmod(0o755)
    mesh.env["PATH"] = f"{wrapper.parent}:{mesh.env['PATH']}"
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):  # or the tests' whole environment would follow each command
        mesh.env.pop(variable, None)
    wait_until(lambda: "listening" in (root / "ip.log").read_text(), "sshd")
    return home


def start_slurm(mesh, far_name=None):
    """Two nodes of two cores and two mock GPUs: n1 is this host, and n2 has a network of its own.

    With a `far_name` for its host, n2 passes for another machine. The partition `urgent` pre-empts.
    Returns what runs Slurm's commands.
    """
    _require("slurmctld", "slurmd", "sbatch", "munged")
    root = mesh.root
    mount_tmpfs("/run")
    link_far(mesh)
    (root / "hosts").write_text(f"127.0.0.1 localhost\n{NEAR} n1 {socket.gethostname()}\n{FAR} n2\n")
    shell(mesh, f"mount --bind {root}/hosts /etc/hosts")
    (root / "munge.key").write_bytes(os.urandom(64))
    (root / "munge.key").chmod(0o600)
    files = (f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed"))
    _serve(mesh, "munged", "-F", "-f", f"--socket={root}/munge", *files)
    (root / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost=localhost({NEAR})\nSlurmUser=root\nAuthInfo=socket={root}/munge\n"
        f"StateSaveLocation={root}/slurm\nSlurmctldPidFile={root}/ctld.pid\nSlurmdSpoolDir={root}/%n\n"
        f"SlurmdPidFile={root}/%n.pid\nProctrackType=proctrack/linuxproc\nSlurmdParameters=config_overrides\n"
        "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nMpiDefault=none\nMailProg=/bin/true\n"
        "SchedulerParameters=sched_interval=1,batch_sched_delay=0\n"
        "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nGresTypes=gpu\n"
        "NodeName=n[1-2] CPUs=2 Gres=gpu:2\n"
        "PartitionName=main Nodes=ALL Default=YES\nPartitionName=urgent Nodes=ALL PriorityTier=2\n"
    )
    (root / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    mesh.env["SLURM_CONF"] = str(root / "slurm.conf")
    wait_until((root / "munge").exists, "munge")
    _serve(mesh, "slurmctld", "-D")
    _serve(mesh, "slurmd", "-D", "-N", "n1")
    far = f"hostname {far_name or socket.gethostname()}; exec slurmd -D -N n2"
    _serve(mesh, "nsenter", "--net=/run/netns/far", "unshare", "--uts", "sh", "-c", far)
    wait_until(lambda: _run(mesh, "sinfo", "-ho", "%D %t").strip() == "2 idle", "Slurm's nodes")
    return lambda *argv: _run(mesh, *argv)


def start_ray(mesh, *cores):
    """A node for each number of cores. Start it before Slurm, while there is only loopback.

    Returns a function that adds nodes with the cores given, as an autoscaler would, and says how many cores are free.
    Given `python=3.9.1` instead, it makes the cluster claim that version.
    """
    _require()
    require(importlib.util.find_spec("ray"), "ray is not installed")
    (Path(mesh.env["HOME"]) / "ray_bootstrap_config.yaml").touch()  # or it asks the network which cloud this is
    mount_tmpfs("/mnt", "512m")  # its sockets need a short path
    mesh.env = {name: value for name, value in mesh.env.items() if not name.startswith("RAY_")}
    mesh.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": "/mnt"}
    mesh.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    mesh.env["RAY_enable_worker_prestart"] = "0"  # each would cost a second
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    cluster = subprocess.Popen([sys.executable, "-P", "-c", _RAY_CLUSTER], env=mesh.env, **pipes)

    def free_cores(*added):
        print(*added, file=cluster.stdin, flush=True)
        return float(next(line for line in cluster.stdout if line.startswith("free ")).split()[1])

    free_cores(*cores)
    return free_cores
