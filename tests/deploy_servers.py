"""A real sshd, Slurm and Ray. Only for private network and PID namespaces, with which they end."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from harness import wait_until
from isolation import mount_tmpfs, require


def _require(*programs):
    require(os.environ.get("USER", "root") == "root" and os.geteuid() == 0, "these servers need root")
    for program in programs:
        require(shutil.which(program), f"{program} is not installed")
    assert {name for _, name in socket.if_nameindex()} <= {"lo", "near", "far", "sit0", "tunl0"}, "not isolated"


def _run(mesh, *argv):
    done = subprocess.run(list(map(str, argv)), env=mesh.env, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    return done.stdout


def _serve(mesh, *argv):
    with (mesh.root / f"{Path(argv[0]).name}.log").open("a") as log:
        subprocess.Popen(list(map(str, argv)), env=mesh.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def start_sshd(mesh):
    """Any host name but `broken` leads to it. Logins get a home of their own, and a pip without an index."""
    _require("sshd", "ssh")
    root, home = mesh.root, mesh.root / "far-home"
    home.mkdir()
    mount_tmpfs("/run")
    Path("/run/sshd").mkdir()
    _run(mesh, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / "id")
    options = ["ListenAddress=127.0.0.1:2222", f"AuthorizedKeysFile={root}/id.pub", "StrictModes=no", "PidFile=none"]
    options += ["UsePAM=yes", f"SetEnv=HOME={home} PIP_NO_INDEX=1"]
    _serve(mesh, shutil.which("sshd"), "-De", "-f", "/dev/null", "-h", root / "id", *(f"-o{o}" for o in options))
    (root / "ssh_config").write_text(
        f"Host broken\nPort 2223\nHost *\nHostName 127.0.0.1\nPort 2222\nIdentityFile {root}/id\nIdentitiesOnly yes\n"
        f"UserKnownHostsFile {root}/known\nStrictHostKeyChecking accept-new\n"
    )
    (wrapper := root / "bin" / "ssh").parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {root}/ssh_config "$@"\n')
    wrapper.chmod(0o755)
    mesh.env["PATH"] = f"{wrapper.parent}:{mesh.env['PATH']}"
    wait_until(lambda: "listening" in (root / "sshd.log").read_text(), "sshd")
    return home


def start_slurm(mesh):
    """Two nodes of two cores. Returns a function that runs one of Slurm's commands."""
    _require("slurmctld", "slurmd", "sbatch", "munged")
    root = mesh.root
    # Slurm resolves no name until there is an address beside loopback. This link leads nowhere.
    _run(mesh, "sh", "-ec", "ip link add near type veth peer name far; ip address add 10.9.9.1/32 dev near")
    _run(mesh, "sh", "-ec", "ip link set far up; ip link set near up")
    (root / "munge.key").write_bytes(os.urandom(64))
    (root / "munge.key").chmod(0o600)
    files = (f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed"))
    _serve(mesh, "munged", "-F", "-f", f"--socket={root}/munge", *files)
    (root / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost=localhost\nSlurmUser=root\nAuthInfo=socket={root}/munge\n"
        f"StateSaveLocation={root}/slurm\nSlurmctldPidFile={root}/ctld.pid\nSlurmdSpoolDir={root}/%n\n"
        f"SlurmdPidFile={root}/%n.pid\nProctrackType=proctrack/linuxproc\nSlurmdParameters=config_overrides\n"
        "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nMpiDefault=none\nMailProg=/bin/true\n"
        "SchedulerParameters=sched_interval=1,batch_sched_delay=0\n"
        "NodeName=n[1-2] NodeHostname=localhost Port=[17001-17002] CPUs=2\nPartitionName=main Nodes=ALL Default=YES\n"
    )
    mesh.env["SLURM_CONF"] = str(root / "slurm.conf")
    wait_until((root / "munge").exists, "munge")
    _serve(mesh, "slurmctld", "-D")
    for node in ("n1", "n2"):
        _serve(mesh, "slurmd", "-D", "-N", node)
    wait_until(lambda: _run(mesh, "sinfo", "-ho", "%D %t").strip() == "2 idle", "Slurm's nodes")
    return lambda *argv: _run(mesh, *argv)


def start_ray(mesh, cores):
    """One node. Start it before Slurm, while there is only loopback. Returns its address."""
    _require()
    require(importlib.util.find_spec("ray"), "ray is not installed")
    (Path(mesh.env["HOME"]) / "ray_bootstrap_config.yaml").touch()  # or it asks the network which cloud this is
    mount_tmpfs("/mnt", "512m")  # its sockets need a short path
    mesh.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": "/mnt"}
    ray = Path(sys.executable).with_name("ray")
    _run(mesh, ray, "get-auth-token", "--generate")  # into the mesh's own home
    options = ["--node-ip-address=127.0.0.1", "--port=6379", f"--num-cpus={cores}", "--include-dashboard=false"]
    _run(mesh, ray, "start", "--head", "--object-store-memory=80000000", *options)
    return "127.0.0.1:6379"
