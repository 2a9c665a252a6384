"""What a task sees on agents that share nothing with the user."""

import os
import shutil
import subprocess
import sys

import pytest


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def printed(mesh, *words, **keywords):
    return mesh.run("run", "-k", *words, **keywords).stdout.split()


@pytest.fixture
def texts():
    return lambda folder: [write(folder / f"{count}.txt", "x\n" * count) for count in (10, 20, 30, 40)]


def test_values_are_there(anywhere, texts):
    names = [path.name for path in texts(anywhere.cwd)]
    assert printed(anywhere, "cat {} | wc -l", ":::", *names) == ["10", "20", "30", "40"]


@pytest.mark.parametrize("folder", [".", "../data"])
def test_absolute_paths_are_there(far, texts, folder):
    paths = [path.resolve() for path in texts(far.cwd / folder)]
    assert printed(far, "cat {} | wc -l", ":::", *paths) == ["10", "20", "30", "40"]


def test_what_no_word_names_is_there(anywhere):
    write(anywhere.cwd / "a.py", "import helper, sys\nprint(helper.twice(sys.argv[1]) + open('conf/k').read())\n")
    write(anywhere.cwd / "helper.py", "def twice(text):\n    return 2 * text\n")
    write(anywhere.cwd / "conf/k", "k")
    assert printed(anywhere, sys.executable, "a.py", "{}", ":::", *"abc") == ["aak", "bbk", "cck"]
    assert not list(anywhere.cwd.rglob("__pycache__"))


def test_scripts_hidden_files_links_and_neighbours_are_there(anywhere):
    here = anywhere.cwd
    write(here / "s.sh", '#!./shell\necho "$X$1$(cat .hidden link ../other/.too ../other/o*)"\n', 0o755)
    shutil.copy("/bin/sh", here / "shell")
    write(here / ".hidden", "h")
    write(here.parent / "other/.too", "t")
    (here / "link").symlink_to(write(here.parent / "other/one", "o"))
    assert printed(anywhere, "X=1 nice ./s.sh {}", ":::", *"abc") == ["1ahoto", "1bhoto", "1choto"]


def test_a_script_finds_its_own_absolute_paths_and_the_users_home(far):
    home = far.cwd.parent
    write(home / "notes/n", "n")
    write(far.cwd / "s.sh", f'echo "$PWD" "$(pwd -P)" "$(cat {write(home / "ref/r", "r")} ~/notes/n)"\n')
    seen = printed(far, "sh s.sh # {}", ":::", *"ab", env={"HOME": str(home)})
    assert seen == 2 * [str(far.cwd), str(far.cwd), "rn"]


def test_a_file_that_is_only_looked_at_has_its_size_and_takes_its_room(anywhere):
    write(anywhere.cwd / "d/big", "x" * 400_000)
    line = "stat -c %s d/*; du -k d/* | cut -f1 # {}"
    assert printed(anywhere, line, ":::", "a") == ["400000", "392"]


def test_a_task_sees_nothing_of_the_one_before(bare):
    write(bare.cwd / "d/a", "a")
    line = "find . | sort | xargs; cat d/a; echo; echo {} >> d/a; mv d e; mkdir new; chmod 0 new; exit 1"
    bag = bare.submit("--max-running", "1", line, ":::", *"12")
    bare.run("wait", bag, status=1, cwd=bare.root)
    assert bare.run("output", bag, status=None).stdout.split("\n")[:4] == 2 * [". ./d ./d/a", "a"]


def test_a_read_only_tree_can_be_read(anywhere):
    write(anywhere.cwd / "d/e/f", "f", 0o444)
    for folder in ("d/e", "d"):
        (anywhere.cwd / folder).chmod(0o555)
    assert printed(anywhere, "cat d/*/*; stat -c %a d d/e d/e/f # {}", ":::", *"abc") == 3 * ["f555", "555", "444"]


def test_temporary_files_stay_on_the_agent(anywhere):
    line = "t=$(mktemp -p /tmp); echo {} > $t; d=$(mktemp -dp /tmp); cp $t $d/x; mv $d/x out.{}; echo $t $d"
    left = printed(anywhere, line, ":::", *"ab")
    assert sorted(os.listdir(anywhere.cwd)) == ["out.a", "out.b"]
    assert (anywhere.cwd / "out.b").read_text() == "b\n"
    subprocess.run(["rm", "-rf", *left], check=True)


def test_hidden_files_in_the_users_home_are_there_but_credentials_stay(far):
    home = far.cwd.parent
    for name in (".myrc", ".config/tool/settings", ".cache/sets/one", ".ssh/key"):
        write(home / name, f"{os.path.basename(name)}\n")
    (far.cwd / "data").symlink_to(home / ".cache/sets")
    (far.cwd / "keys").symlink_to(home / ".ssh")
    write(far.cwd / "s.sh", "cat ~/.myrc ~/.config/tool/* data/* ~/.ssh/key; echo x >> ~/.myrc; mkdir ~/.tool")
    write(far.cwd / "keys.sh", "cat keys/* | wc -l")
    env = {"HOME": str(home)}
    assert printed(far, "sh s.sh # {}", ":::", *"ab", env=env) == 2 * [".myrc", "settings", "one"]
    assert ((home / ".myrc").read_text(), (home / ".tool").exists()) == (".myrc\n", False)
    assert f"the link {far.cwd}/keys leads" in far.run("run", "--once", "sh", "keys.sh", env=env, status=1).stderr
    assert printed(far, "cat ~/.ssh/key; echo {} > ~/.result{}", ":::", "1", env=env) == ["key"]
    assert (home / ".result1").read_text() == "1\n"


def test_git_finds_its_repository_clean(anywhere):
    git = ["git", "-C", anywhere.cwd, "-c", "user.name=user", "-c", "user.email=user@example.org"]
    os.utime(write(anywhere.cwd / "a", "a"), (1000, 1000))
    for step in (["init", "-q"], ["add", "a"], ["commit", "-qm", "first"], ["tag", "v1"]):
        subprocess.run([*git, *step], check=True)
    line = "git diff-index --quiet HEAD && git describe --tags --dirty # {}"
    assert printed(anywhere, line, ":::", *"abc") == 3 * ["v1"]
    assert sorted(os.listdir(anywhere.cwd)) == [".git", "a"]
