"""What a job gets on an agent that has neither Snakemake nor the user's files, and what happens if it ends badly."""

import csv
import re
import signal

from support.harness import PATIENCE_S, free_port, is_running, wait_until


def test_a_job_gets_its_needs_and_directory_and_its_benchmark_file_comes_back(user):
    folder = user.new_folder("""
        workdir: "overridden"
        rule measured:
            output: "linked/got.txt"
            benchmark: "measured.tsv"
            threads: 16
            resources: mem="30MB", gpu=1, runtime="2m"
            shell: "echo $BAGFLOW_AGENT {threads} $CUDA_VISIBLE_DEVICES > {output}; sleep 0.2"
    """)
    work, scratch = user.new_folder(), user.new_folder()
    (work / "linked").symlink_to(scratch)
    user.run(folder, *user.on("far"), "--directory", work)
    agent, threads, gpu = (scratch / "got.txt").read_text().split()
    assert (agent, threads, gpu) == ("far", "2", "7")
    (row,) = csv.DictReader((work / "measured.tsv").read_text().splitlines(), delimiter="\t")
    assert float(row["s"]) >= 0.2


def test_failed_jobs_leave_their_logs_and_messages_but_no_outputs(user):
    folder = user.new_folder("""
        rule all:
            input: "shell.txt", "run.txt", "forgotten.txt", "killed.txt", "grouped.txt", "good.txt"
        rule in_shell:
            output: "shell.txt"
            log: "shell.log"
            shell: "echo half > {output}; echo no such genome > {log}; echo also $((6 * 7)) >&2; exit 3"
        logger.warning("said at " + "the top")
        rule in_python:
            output: "run.txt"
            run:
                logger.warning("few " + "reads")
                raise ValueError("a bad " + "sample")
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
    assert done.stderr.count("few reads") == done.stderr.count("said at the top") == 1
    assert done.stderr.count("Exiting because") == done.stderr.count("At least one job") == 1
    assert not list(folder.glob("bagflow-*"))


def test_a_job_overwrites_its_files_and_only_a_conflict_in_its_directory_fails_it(user):
    folder = user.new_folder("""
        WAIT = "; echo started {rule} >&2; until test -e {config[gate]}; do sleep 0.05; done"
        rule all:
            input: "declared.txt", "tree"
        rule file:
            output: "declared.txt"
            shell: "echo job | tee {output} > undeclared.plot" + WAIT
        rule tree:
            output: directory("tree")
            shell: "mkdir tree; echo job > tree/leaf" + WAIT
    """)
    gate = user.mesh.root / "tmpdir" / "gate"
    process = user.spawn(folder, *user.on("far"), "--keep-going", "--config", f"gate={gate}")
    wait_until(lambda: len(re.findall(r"^started ", user.stderr(folder), re.M)) == 2, "the jobs' starts")
    (folder / "tree").mkdir()
    for name in ("undeclared.plot", "declared.txt", "tree/leaf"):
        (folder / name).write_text("meanwhile\n")
    gate.touch()
    assert process.wait(PATIENCE_S) == 1
    assert (folder / "declared.txt").read_text() == "job\n"
    assert (folder / "undeclared.plot").read_text() == "meanwhile\n"
    assert sorted(path.name for path in folder.glob("bagflow-*/*")) == ["tree", "undeclared.plot"]
    assert "undeclared.plot has changed meanwhile" in user.stderr(folder)
    assert not (folder / "tree").exists()


WAITING = """
    rule waits:
        output: "done.txt"
        shell: "echo $BAGFLOW_AGENT > {output}; echo pid=$$ >&2; sleep 600"
    rule huge:
        output: "huge.txt"
        resources: mem_mb=50_000_000
        shell: "touch {output}"
"""


def started_pid(user, folder):
    return int(wait_until(lambda: re.search(r"pid=(\d+)\n", user.stderr(folder)), "the job's start")[1])


def test_a_job_that_fits_no_agent_waits_with_a_warning_and_ctrl_c_leaves_no_job_output_or_lock(user):
    folder = user.new_folder(WAITING)
    process = user.spawn(folder, *user.on("far"), "waits", "huge")
    pid = started_pid(user, folder)
    wait_until(lambda: "\nbagflow: the calls are waiting" in user.stderr(folder), "the warning")
    assert "a task needs 47683715 MiB" in user.stderr(folder)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE_S) != 0
    wait_until(lambda: not is_running(pid), "the job's end")
    assert "Traceback" not in user.stderr(folder)
    assert not (folder / "done.txt").exists()
    assert not list(folder.glob(".snakemake/locks/*"))


def test_a_job_runs_again_elsewhere_when_its_agent_dies(user):
    # It shares the user's disk, so it needs no copy of Snakemake, and leaves a half-made output behind.
    doomed = user.mesh.start("--label", "name=far", name="doomed")
    folder = user.new_folder("""
        rule all:
            input: expand("{number}.txt", number=range(3))
        rule waits:
            output: "{number}.txt"
            shell:
                "echo $BAGFLOW_AGENT >> {output}; echo started on $BAGFLOW_AGENT >&2;"
                "until test -e {config[gate]}; do sleep 0.05; done"
    """)
    gate = user.mesh.root / "tmpdir" / "killed"
    process = user.spawn(folder, *user.on("far"), "--config", f"gate={gate}")
    wait_until(lambda: "started on doomed" in user.stderr(folder), "the third job's start")
    doomed.kill()
    gate.touch()
    assert process.wait(PATIENCE_S) == 0
    assert [path.read_text() for path in folder.glob("*.txt")] == ["far\n"] * 3
    assert not list(folder.glob("bagflow-*"))


def test_a_mesh_that_does_not_answer_is_named(user):
    folder = user.new_folder(WAITING)
    address = f"127.0.0.1:{free_port()}"
    done = user.run(folder, "--executor", "bagflow", "--jobs", "1", "--bagflow-connect", address, status=1)
    assert address in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(folder.glob(".snakemake/incomplete/*"))
