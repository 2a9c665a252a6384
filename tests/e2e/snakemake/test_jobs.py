"""What a job gets on an agent that has neither Snakemake nor the user's files, and what happens if it ends badly."""

import csv
import re
import signal

from support.harness import PATIENCE_S, free_port, is_running, wait_until


def test_a_job_gets_its_needs_and_its_benchmark_file_comes_back(user):
    folder = user.new_folder("""
        rule measured:
            output: "got.txt"
            benchmark: "measured.tsv"
            threads: 16
            resources: mem="30MB", gpu=1, runtime="2m"
            shell: "echo $BAGFLOW_AGENT {threads} $CUDA_VISIBLE_DEVICES > {output}; sleep 0.2"
    """)
    user.run(folder, *user.on("far"))
    agent, threads, gpu = (folder / "got.txt").read_text().split()
    assert (agent, threads, gpu) == ("far", "2", "7")
    (row,) = csv.DictReader((folder / "measured.tsv").read_text().splitlines(), delimiter="\t")
    assert float(row["s"]) >= 0.2


def test_failed_jobs_leave_their_logs_and_messages_but_no_outputs(user):
    folder = user.new_folder("""
        rule all:
            input: "shell.txt", "run.txt", "forgotten.txt", "killed.txt", "grouped.txt", "good.txt"
        rule in_shell:
            output: "shell.txt"
            log: "shell.log"
            shell: "echo half > {output}; echo no such genome > {log}; echo also $((6 * 7)) >&2; exit 3"
        rule in_python:
            output: "run.txt"
            run: raise ValueError("a bad " + "sample")
        rule forgets:
            output: "forgotten.txt"
            shell: "true"
        rule killed:
            output: "killed.txt"
            shell: "echo half > {output}; kill -KILL $PPID"
        rule grouped:
            output: "grouped.txt"
            log: "grouped.log"
            group: "alone"
            shell: "echo half > {output}; echo from the group > {log}; false"
        rule good:
            output: touch("good.txt")
    """)
    (folder / "shell.log").write_text("from an earlier run\n")
    done = user.run(folder, *user.on("far"), "--keep-going", "--show-failed-logs", "--latency-wait", "0", status=1)
    assert (folder / "shell.log").read_text() == "no such genome\n"
    assert (folder / "grouped.log").read_text() == "from the group\n"
    assert [path.name for path in folder.glob("*.txt")] == ["good.txt"]
    for text in ("also 42", "a bad sample", "MissingOutputException", "status 1 on agent far", "signal (Killed)"):
        assert text in done.stderr
    assert done.stderr.count("Exiting because") == done.stderr.count("At least one job") == 1
    assert not list(folder.glob("bagflow-*"))


def test_only_a_conflict_over_a_declared_file_fails_a_job(user):
    folder = user.new_folder("""
        rule all:
            input: "undeclared.txt", "declared.txt"
        rule writes:
            output: "{kind}.txt"
            shell:
                "echo job | tee {output} > {wildcards.kind}.plot; echo started {wildcards.kind} >&2;"
                "until test -e {config[gate]}; do sleep 0.05; done"
    """)
    gate = user.mesh.root / "tmpdir" / "gate"
    process = user.spawn(folder, *user.on("far"), "--keep-going", "--config", f"gate={gate}")
    wait_until(lambda: len(re.findall(r"^started ", user.stderr(folder), re.M)) == 2, "the jobs' starts")
    for name in ("undeclared.plot", "declared.txt"):
        (folder / name).write_text("meanwhile\n")
    gate.touch()
    assert process.wait(PATIENCE_S) == 1
    assert [path.name for path in folder.glob("*.txt")] == ["undeclared.txt"]
    kept = sorted(path.name for path in folder.glob("bagflow-*/*"))
    assert kept == ["declared.txt", "undeclared.plot"]
    assert "undeclared.plot of task" in user.stderr(folder)


WAITING = """
    rule waits:
        output: "done.txt"
        shell: "echo $BAGFLOW_AGENT > {output}; echo pid=$$ >&2; sleep 600"
"""


def started_pid(user, folder):
    return int(wait_until(lambda: re.search(r"pid=(\d+)\n", user.stderr(folder)), "the job's start")[1])


def test_ctrl_c_stops_the_jobs_and_leaves_no_output_or_lock(user):
    folder = user.new_folder(WAITING)
    process = user.spawn(folder, *user.on("far"))
    pid = started_pid(user, folder)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_S) != 0
    wait_until(lambda: not is_running(pid), "the job's end")
    assert "Traceback" not in user.stderr(folder)
    assert not (folder / "done.txt").exists()
    assert not list(folder.glob(".snakemake/locks/*"))


def test_a_job_runs_again_elsewhere_when_its_agent_dies(user):
    doomed = user.start_agent("doomed", "--label", "name=far")
    folder = user.new_folder("""
        rule all:
            input: expand("{number}.txt", number=range(3))
        rule waits:
            output: "{number}.txt"
            shell:
                "echo $BAGFLOW_AGENT > {output}; echo started on $BAGFLOW_AGENT >&2;"
                "until test -e {config[gate]}; do sleep 0.05; done"
    """)
    gate = user.mesh.root / "tmpdir" / "killed"
    process = user.spawn(folder, *user.on("far"), "--config", f"gate={gate}")
    wait_until(lambda: "started on doomed" in user.stderr(folder), "the third job's start")
    doomed.kill()
    gate.touch()
    assert process.wait(PATIENCE_S) == 0
    assert [path.read_text() for path in folder.glob("*.txt")] == ["far\n"] * 3


def test_a_mesh_that_does_not_answer_is_named(user):
    folder = user.new_folder(WAITING)
    address = f"127.0.0.1:{free_port()}"
    done = user.run(folder, "--executor", "bagflow", "--jobs", "1", "--bagflow-connect", address, status=1)
    assert address in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(folder.glob(".snakemake/incomplete/*"))


def test_a_job_that_needs_more_memory_than_any_agent_has_waits_with_a_warning(user):
    folder = user.new_folder(WAITING)
    process = user.spawn(folder, *user.on("far"), "--set-resources", "waits:mem_mb=50000000")
    wait_until(lambda: "\nbagflow: the calls are waiting" in user.stderr(folder), "the warning")
    assert "a task needs 47683715 MiB" in user.stderr(folder)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_S) != 0
