"""Files that appear at home while a bag's values are still being read."""

import subprocess

from support.isolation import require_namespaces, with_hidden


def test_a_file_that_is_made_while_values_are_read_reaches_its_task(mesh):
    require_namespaces()
    mesh.start(prefix=with_hidden(mesh.cwd, []))
    run = mesh.spawn("run", "cat l?test {}; ls | wc -l", stdin=subprocess.PIPE)
    for count, (directory, repeats) in enumerate((("first", 1), ("second", 20_000), ("third", 1)), 2):
        (mesh.cwd / directory).mkdir()
        (mesh.cwd / directory / "x").write_text(f"{directory * repeats}\n")
        (mesh.cwd / "latest").write_text(directory)
        print(f"{directory}/x", file=run.stdin, flush=True)
        assert run.stdout.readline() == f"{directory * (repeats + 1)}\n"
        assert run.stdout.readline() == f"{count}\n"
    run.communicate()
    assert run.returncode == 0
