"""Random file operations give the same output and the same tree on a mesh as in bash."""

import os
import random
import shutil
import stat
import subprocess

import pytest

SEEDS = range(int(os.environ.get("BAGFLOW_TEST_FILE_SEEDS", "2")))
TASKS, STEPS = 12, 14
NAMES = [
    "a",
    "b",
    "c",
    ".h",
    "big",
    "d",
    "d/a",
    "d/b",
    "d/e",
    "d/e/a",
    "f",
    "f/a",
    "l",
    "ld",
    "ld/a",
    "n",
    "d/n",
    "n/a",
]
OLD_NS = 1_600_000_000 * 10**9
OPERATIONS = [
    "cksum < {p}",
    "cat {p} {q} | wc -c",
    "echo {n} > {p}",
    "echo {n} >> {p}",
    "echo {n} >> {p}; cksum {p}",
    "seq {n}0000 > {p}",
    "printf {n} | dd of={p} bs=1 seek=3 conv=notrunc status=none",
    "truncate -s {n} {p}",
    "sed -i s/1/{n}/ {p}",
    "gzip -n {p}",
    "touch {p}",
    "touch -h -d @1500000{n} {p}",
    "chmod 7{m}0 {p}",
    "mv {p} {q}",
    "mv -T {p} {q}",
    "mv {p} swap && mv {q} {p} && mv swap {q}",
    "cp -p {p} {q}",
    "cp -a {p} copy{n}",
    "ln {p} link{n}",
    "ln -s {q} {p}",
    "ln -sfn {q} {p}",
    "rm {p}",
    "rm -r {p}",
    "rmdir {p}",
    "mkdir {p}",
    "mkdir -p {p}/x/y",
    "ls -A {p}",
    "echo {p}* {p}/*",
    "test -e {p}",
    "readlink {p}",
    "find {p} -type f -printf '%p %s %m\\n' | sort",
    "(cd {p} && ls && cat ../a | cksum)",
    "tar c {p} | tar t | sort",
]


def plant(root):
    for name in ("d/e", "f"):
        (root / name).mkdir(parents=True)
    for number, name in enumerate(["a", "b", ".h", "d/a", "d/b", "d/e/a"]):
        (root / name).write_text(f"{name} 1\n" * number)
    (root / "big").write_text("".join(f"{number}\n" for number in range(20_000)))
    (root / "l").symlink_to("d/a")
    (root / "ld").symlink_to("d/e")
    for number, path in enumerate(sorted(root.rglob("*"))):
        os.utime(path, ns=(OLD_NS, OLD_NS + number), follow_symlinks=False)


def script(generator):
    def step():
        p, q = generator.sample(NAMES, 2)
        return generator.choice(OPERATIONS).format(p=p, q=q, n=generator.randint(1, 9), m=generator.choice("045"))

    return "".join(f"{step()}; echo $?\n" for _ in range(STEPS))


def picture(root):
    """Times count where they were kept or set; the others are those of the run."""
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
        mtime_ns = status.st_mtime_ns if status.st_mtime_ns < 1.1 * OLD_NS and content is not None else None
        found[str(path.relative_to(root))] = stat.filemode(status.st_mode), content, mtime_ns
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operations_do_what_they_do_in_bash(anywhere, tmp_path, seed):
    generator = random.Random(seed)
    here, reference = anywhere.cwd, tmp_path / "reference"
    tasks = [f"t{number}" for number in range(TASKS)]
    for task in tasks:
        plant(here / task)
        (here / f"{task}.sh").write_text(script(generator))
    shutil.copytree(here, reference, symlinks=True)
    line = "cd {} && bash ../{}.sh 2>/dev/null"
    anywhere.run("run", "--name", here.parent.name, line, ":::", *tasks)
    for task in tasks:
        steps = (here / f"{task}.sh").read_text()
        expected = subprocess.run(["bash", "-c", line.format(task, task)], cwd=reference, capture_output=True)
        assert picture(here / task) == picture(reference / task), steps
        (reference / f"{task}.out").write_bytes(expected.stdout)
    printed = anywhere.run("output", here.parent.name).stdout
    assert printed == "".join((reference / f"{task}.out").read_text() for task in tasks)
