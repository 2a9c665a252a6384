"""Scripts that are killed, run again, run twice at once and forgotten."""

import signal
import stat
from pathlib import Path

import pytest

KILLED_AT_90 = """
    import signal
    from dataclasses import dataclass

    @dataclass(frozen=True)
    class Draw:
        stamp: str

    def draw():
        return Draw(stamp())

    def square(n):
        return n * n, stamp()

    with bagflow.Executor(name=NAME) as pool:
        count = 90 if sys.argv[1:] else 100
        draws = [pool.submit(draw) for _ in range(count)]
        assert all(type(future.result()) is Draw for future in draws)
        results = {f"draw {n}": future.result().stamp for n, future in enumerate(draws)}
        if sys.argv[1:]:
            squares = [pool.submit(square, n).result() for n in range(count)]
        else:
            squares = pool.map(square, range(count), chunksize=7)
        show(results | {f"square {n}": each for n, each in enumerate(squares)})
        if sys.argv[1:]:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("where", ["mesh", "distant_mesh"])
def test_a_script_that_is_killed_at_nine_tenths_runs_the_last_tenth(where, study_on, request):
    study = study_on(request.getfixturevalue(where))
    study.write_script(KILLED_AT_90)
    assert len(study.run("kill", status=-signal.SIGKILL)) == 180
    assert study.run() == {f"{kind} {n}" for kind in ("draw", "square") for n in range(90, 100)}
    assert study.stderr == f"bagflow: {study.name}: reused 180 earlier results, and sent 20 to run\n"
    assert len({value for key, value in study.results.items() if key.startswith("draw")}) == 100
    if where == "distant_mesh":
        assert [bag["succeeded"] for bag in study.mesh.json("status") if bag["name"] == study.name] == [20]
    else:
        study.mesh.run("forget", study.name)
        assert not list(Path(study.env["XDG_STATE_HOME"]).rglob("calls.sqlite"))


def test_output_is_shown_again_failures_run_again_and_secrets_stay_off_the_disk(study):
    study.write_script("""
        import logging
        logging.basicConfig(level=logging.INFO, format="logged %(message)s")

        def talk(password):
            print("printed", len(password + os.environ["TOKEN"]))
            logging.info("a record")
            return stamp()

        def fail():
            raise ValueError(stamp())

        def large():
            print("x" * 100_000)
            return stamp() + "y" * 1_000_000

        def closure():
            text = stamp()
            return lambda: text

        def delegate():
            return stamp(), os.system("./srun")

        with bagflow.Executor(name=NAME, max_workers=1) as pool:
            show({
                "talk": pool.submit(talk, "argument" + "-secret").result(),
                "fail": str(pool.submit(fail).exception()),
                "large": pool.submit(large).result()[:20],
                "closure": pool.submit(closure).result()(),
                "delegate": pool.submit(delegate).result(),
            })
    """)
    study.write("srun", "#!/bin/sh\n")
    (study.directory / "srun").chmod(0o755)
    study.run(TOKEN="variable-secret")
    assert "calls of delegate are not saved, since the files that they used could not be recorded" in study.stderr
    assert study.run(TOKEN="variable-secret") == {"fail", "delegate"}
    assert study.stdout.startswith(f"printed 30\n{'x' * 100_000}\n")
    assert study.stderr.startswith("logged a record\n")

    saved = list(Path(study.env["XDG_STATE_HOME"], "bagflow", "calls").rglob("*"))
    for path in saved:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"-secret" not in path.read_bytes()
    for path in saved:
        if path.parent.name == "values":
            path.write_bytes(path.read_bytes()[:-1])
    assert {"fail", "large", "talk"} <= study.run(TOKEN="another")
    assert "calls of talk run again, since $TOKEN changed" in study.stderr


def test_a_name_serves_one_executor_at_a_time_and_no_running_bag_of_commands(study):
    study.write_script("""
        with bagflow.Executor(name=NAME) as pool:
            try:
                bagflow.Executor(name=NAME)
            except bagflow.InputError as error:
                print(pool.submit(str, error).result(), flush=True)
            sys.stdin.read()
    """)
    first = study.spawn()
    assert "is in use by another Executor of this process" in first.stdout.readline()
    study.run(status=1)
    assert f"is in use by an Executor in process {first.pid} on" in study.stderr
    assert "is in use by an Executor" in study.mesh.run("forget", study.name, status=2).stderr
    assert "an Executor" in study.mesh.run("run", "--name", study.name, "--once", "true", status=2).stderr
    first.communicate()

    study.mesh.submit("--name", study.name, "--once", "sleep", "600")
    try:
        study.run(status=1)
        assert f"a bag of commands named '{study.name}' is running" in study.stderr
    finally:
        study.mesh.run("forget", study.name)
