"""`bagflow run` on a standing mesh: values in, output and exit status out."""

import contextlib
import os
import pty
import re
import signal
import subprocess

import pytest

from support.announcement import after_announcement, first_message
from support.harness import is_running, wait_until

NASTY = ["$(touch x)", "a'b\"c", "`touch x`; touch x"]


@pytest.mark.parametrize("template", ['echo "{}"', "echo '{}'", "echo {}"])
def test_a_value_stays_text(shared, template):
    assert shared.run("run", "-k", template, ":::", *NASTY).stdout.splitlines() == NASTY
    assert not list(shared.cwd.iterdir())


def test_odd_file_names_reach_the_task(shared):
    names = [b"two words", b"line\nbreak", b"latin-\xe9"]
    for name in names:
        (shared.cwd / os.fsdecode(name)).write_bytes(b"<%s>" % name)
    printed = shared.run("run", "-k", "-0", "cat", input=b"\0".join(names), text=False).stdout
    assert printed == b"".join(b"<%s>" % name for name in names)


@pytest.mark.parametrize(
    "content",
    [
        b'name,rate\n"a,b",1\nc,2\n',
        b'\xef\xbb\xbf\r\nname;rate\r\n"a,b";1\r\n;\r\n\r\nc;2\r\n',
    ],
    ids=["clean", "as a spreadsheet saves it"],
)
def test_a_csv_gives_a_task_for_each_row(shared, content):
    (shared.cwd / "sweep.csv").write_bytes(content)
    assert shared.run("run", "-k", "--csv", "sweep.csv", "echo", "{rate}:{name}").stdout == "1:a,b\n2:c\n"


def test_a_title_above_the_header_is_left_out(shared):
    (shared.cwd / "sweep.csv").write_text("Sweep of rates\n\nname;rate\na;1\nc;2\n")
    assert shared.run("run", "-k", "--csv", "sweep.csv", "echo", "{name}").stdout == "a\nc\n"


def test_a_misspelt_column_is_refused_before_anything_runs(shared):
    (shared.cwd / "sweep.csv").write_text("name,rate\na,1\n")
    stderr = shared.run("run", "--csv", "sweep.csv", "touch", "ran", "{nmae}", status=2).stderr
    assert "{nmae}" in stderr
    assert "rate" in stderr
    assert not (shared.cwd / "ran").exists()


def test_an_overlong_value_fails_only_its_task(shared):
    ran = shared.run("run", "-k", "echo", input=f"one\n{'x' * 200_000}\nthree\n", status=1)
    assert ran.stdout == "one\nthree\n"
    assert re.search("task 2 failed: .*long", ran.stderr)
    assert len(ran.stderr) < 800
    assert "paused" not in ran.stderr


def test_a_script_that_cannot_start_gets_one_suggestion(shared):
    (shared.cwd / "job.sh").write_text("#!/bin/sh\necho $1\n")
    for program, suggestion in (("job.sh", "./job.sh"), ("./job.sh", "chmod +x")):
        told = shared.run("run", program, "{}", ":::", "1", "2", status=1).stderr
        # A slow run also warns of the paused agents, with their reason.
        assert re.sub("bagflow: warning: .*", "", told).count(suggestion) == 1


def test_lines_are_commands_when_there_is_no_command(shared):
    ran = shared.run("run", "-k", input="echo one | tr a-z A-Z\necho two >&2\n")
    assert (ran.stdout, after_announcement(ran.stderr)) == ("ONE\n", "two\n")


def test_no_values_is_no_failure(shared):
    assert "no values" in shared.run("run", "echo", input="").stderr


def test_keep_order_holds_back_later_tasks(shared):
    line = "if [ {} = 1 ]; then until [ -e 2 -a -e 3 ]; do sleep 0.05; done; sleep 0.3; fi; touch {}; echo {}"
    assert shared.run("run", "-k", line, ":::", "1", "2", "3").stdout == "1\n2\n3\n"


def test_large_outputs_are_whole_and_tagged_line_by_line(shared):
    ran = shared.run("run", "-k", "--tag", "seq {2}; printf end; echo {1} >&2", ":::", "a", "b", ":::", "300000")
    lines = [*range(1, 300_001), "end"]
    assert ran.stdout.splitlines() == [f"{tag} 300000\t{line}" for tag in "ab" for line in lines]
    assert after_announcement(ran.stderr) == "a 300000\ta\nb 300000\tb\n"


def test_results_come_while_input_is_still_open(shared):
    run = shared.spawn("run", "echo", "got", stdin=subprocess.PIPE)
    for value in "ab":
        print(value, file=run.stdin, flush=True)
        assert run.stdout.readline() == f"got {value}\n"
    stdout, stderr = run.communicate()
    assert (stdout, after_announcement(stderr)) == ("", "")
    assert run.returncode == 0


def test_bad_input_in_mid_stream_loses_no_earlier_task(shared):
    run = shared.spawn("run", "touch started; until [ -e go ]; do sleep 0.05; done; echo {}", stdin=subprocess.PIPE)
    print("a", file=run.stdin, flush=True)
    wait_until((shared.cwd / "started").exists)
    print("b\0c", file=run.stdin, flush=True)
    assert "line 2" in first_message(run)
    (shared.cwd / "go").touch()
    assert run.stdout.read() == "a\n"
    assert run.wait() == 2


def test_equal_failures_are_one_paragraph(shared):
    stderr = shared.run("run", "--range", "1-200", "[ {} = 7 ] && kill -9 $$; exit $(({} > 1))", status=1).stderr
    assert "198 tasks (2, 3, 4, 5, 6 and 193 more) failed: exit status 1" in stderr
    assert "task 7 failed: killed by signal SIGKILL" in stderr
    assert "1 of 200 tasks succeeded, 199 failed" in stderr
    assert len(after_announcement(stderr).splitlines()) <= 8


def test_attempts_environment_and_workdir(shared):
    (shared.cwd / "elsewhere").mkdir()
    ran = shared.run(
        *("run", "--attempts", 3, "--env", "SET=a=b", "--env", "PASSED", "--workdir", "elsewhere"),
        *("[ $BAGFLOW_ATTEMPT = 3 ] && echo {} $SET $PASSED $PWD", ":::", "x"),
        env={"PASSED": "here"},
    )
    assert ran.stdout == f"x a=b here {shared.cwd}/elsewhere\n"


def test_max_running_holds_across_the_mesh(shared):
    shared.run("run", "--max-running", 1, "--range", "1-8", "mkdir held && sleep 0.05 && rmdir held # {}")


def test_the_vector_policy_and_needs_reach_the_mesh(shared):
    options = ["--policy", "vector", "--flow", "queue=-1", "--cores", 2, "--memory", "1M", "--estimate", "1s"]
    assert shared.run("run", *options, "--priority", -1, "echo {} $OMP_NUM_THREADS", ":::", "a").stdout == "a 2\n"


def test_ctrl_c_cancels_the_bag_and_its_tasks(shared):
    run = shared.spawn("run", "--name", "interrupted", "echo $$ > pid.{}; sleep 600", ":::", "1")
    pid = int(wait_until(lambda: (shared.cwd / "pid.1").exists() and (shared.cwd / "pid.1").read_text()))
    run.send_signal(signal.SIGINT)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 130
    assert shared.json("status", "interrupted")[0]["state"] == "cancelled"
    wait_until(lambda: not is_running(pid))


def test_ctrl_c_works_while_nobody_reads_the_output(shared):
    run = shared.spawn("run", "--name", "unread", "[ {} = 1 ] && seq 100000 || sleep 600", ":::", "1", "2")
    assert run.stdout.readline() == "1\n"
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert shared.json("status", "unread")[0]["state"] == "cancelled"


def test_a_run_that_someone_cancels_ends_though_its_input_has_not(shared):
    run = shared.spawn("run", "--name", "endless", "echo", stdin=subprocess.PIPE)
    print("a", file=run.stdin, flush=True)
    assert run.stdout.readline() == "a\n"
    shared.run("cancel", "endless")
    assert run.wait() == 1
    assert "cancelled" in run.stderr.read()


def test_a_bag_that_fits_nowhere_warns_with_both_numbers(shared):
    run = shared.spawn("run", "--cores", 64, "echo", ":::", "wide")
    assert re.search(r"warning: .*\b64\b.*\b2\b", first_message(run))
    assert shared.run("run", "echo", ":::", "narrow").stdout == "narrow\n"
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130


def test_a_label_that_no_agent_has_is_named(shared):
    run = shared.spawn("run", "--require", "site=moon", "echo", ":::", "1")
    assert re.search("warning: no agent can run.*site=moon", first_message(run))
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130


def test_a_terminal_gets_a_bar_that_spares_the_output(shared):
    ours, theirs = pty.openpty()
    line = "sleep 0.{}; echo task {}"
    run = shared.spawn("run", "-k", line, ":::", "1", "5", stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert run.wait() == 0
    assert re.search(rb"\| [12]/2 \[", shown)
    assert [line.rpartition(b"\r\x1b[K")[2] for line in shown.split(b"\r\n")[1:]] == [b"task 1", b"task 5", b""]


def test_a_full_disk_under_standard_output_is_reported(shared):
    with open("/dev/full", "w") as full:
        stderr = shared.run("run", "echo", ":::", "1", stdout=full, status=1).stderr
    assert after_announcement(stderr) == "bagflow: No space left on device\n"


def test_several_words_that_need_a_shell_are_told_so(shared):
    exported = "BASH_FUNC_summarize%%=() { true; }"
    failed = shared.run("run", "--env", exported, "summarize", "{}", ":::", "a", status=1)
    assert "try: quote the whole command as one word" in failed.stderr
