"""What a home shows of its disk, and what it keeps to itself."""

import errno
import hashlib
import os
import tempfile
from pathlib import Path

import pytest

from bagflow_common.files import disk
from bagflow_common.files.disk import HomeDisk
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, File, Task
from bagflow_proto.v1.home_pb2 import DirectoryListing, HomeQuestion


def spec_of(directory, *words):
    home = Directory(path=os.fsencode(directory), user_home=os.path.dirname(os.fsencode(directory)))
    command = Command(words=map(os.fsencode, words), columns=["1"], directory=home)
    return BagSpec(command=command, env=[b"REF=/data/ref"])


@pytest.fixture
def user(tmp_path):
    for name in ("work/.env", "work/a", "notes", ".ssh/id", ".aws/hg/ref.fa", "project/.env", ".aws/other"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def ask(user, value="a", **question):
    question = {key: os.fsencode(text) for key, text in question.items()}
    task = Task(number=1, values=[os.fsencode(value)])
    return HomeDisk(spec_of(user / "work", "cat", "{}")).answer(HomeQuestion(task=task, **question)).answer


def names(answer):
    return {entry.path.decode() for entry in DirectoryListing.FromString(answer.listing.inline).entries}


@pytest.mark.parametrize(
    ("words", "read", "written"),
    [
        (["bwa", "--ref=r.fa", "{.}.bai"], {"bwa", "--ref=r.fa", "r.fa", "a b.bai", "a b.bam"}, set()),
        (["wc<{}|sort >{.}.n 2>> 'l o g'"], {"wc", "a b.bam", "sort", "2"}, {"a b.n", "l o g"}),
        (['x "$PWD/in/{}" ${REF}.fa \\$PWD'], {"x", "/home/u/w/in/a b.bam", "/data/ref.fa", "$PWD", "a b.bam"}, set()),
        (["sort t >t; echo 1 >{}"], {"sort", "t", "echo", "1"}, {"a b.bam"}),
        (["cat ~/x ~/.netrc {}"], {"cat", "/home/u/x", "/home/u/.netrc", "a b.bam"}, set()),
    ],
)
def test_words_name_paths_as_the_shell_would_read_them(words, read, written):
    mentions = PathWords(spec_of("/home/u/w", *words)).with_environment(1, [b"a b.bam"])
    assert {it.text.decode() for it in mentions if not it.is_only_written} == read | {"/data/ref"}
    assert {it.text.decode() for it in mentions if it.is_only_written} == written


def test_all_is_served_in_the_directory_and_no_credentials_of_the_user(user):
    assert names(ask(user, directory=user / "work")) == {".env", "a"}
    assert ask(user, file=user / "work/.env").file.inline == b"work/.env"
    assert names(ask(user, directory=user)) == {"work", "notes", "project"}
    assert names(ask(user, directory=user, name=".ssh")) == {"work", "notes", "project"}
    (user / ".myrc").write_text("settings")
    assert ask(user, file=user / ".myrc").file.inline == b"settings"
    assert "hidden or system path" in ask(user, file="/home/other/.myrc").refusal.message
    assert ask(user, file=user / "project/.env").file.inline == b"project/.env"
    assert ask(user, "/proc/self/environ", file=f"/proc/{os.getpid()}/environ").HasField("refusal")
    assert not names(ask(user, directory="/")) & {"etc", "proc", "usr"}
    for question in ({"file": user / ".ssh/id"}, {"directory": user / ".ssh"}, {"file": "/etc/passwd"}):
        assert "hidden or system path" in ask(user, **question).refusal.message


def test_a_named_secret_is_served_and_its_neighbours_are_not(user):
    assert names(ask(user, "../.aws/hg", directory=user)) == {"work", "notes", "project", ".aws"}
    assert names(ask(user, "../.aws/hg", directory=user / ".aws")) == {"hg"}
    assert names(ask(user, "../.aws/hg", directory=user / ".aws/hg")) == {"ref.fa"}
    assert ask(user, "../.aws/hg", file=user / ".aws/hg/ref.fa").file.inline == b".aws/hg/ref.fa"
    assert ask(user, "../.aws/hg", file=user / ".aws/other").HasField("refusal")


@pytest.mark.parametrize("value", ["/", "..", "a"])
def test_no_parent_link_or_dots_lead_to_a_secret(user, value):
    (user / "work/link").symlink_to(user / ".ssh")
    for path in (".ssh/id", "work/link/id", "work/../.ssh/id"):
        assert ask(user, value, file=f"{user}/{path}").HasField("refusal")
    assert ask(user, value, directory=user, name="notes/../.ssh").HasField("refusal")


def test_in_a_system_directory_a_named_file_brings_its_index_and_a_pattern_its_directory(user):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        for name in ("r.fa", "r.fa.fai", "r.dict", "rest"):
            Path(shm, name).touch()
        assert names(ask(user, f"{shm}/r.fa", directory=shm)) == {"r.fa", "r.fa.fai", "r.dict"}
        assert ask(user, f"{shm}/r.fa", file=f"{shm}/rest").HasField("refusal")
        assert "rest" in names(ask(user, f"{shm}/*.fa", directory=shm))


def test_a_huge_directory_is_listed_only_for_the_name_asked_for(user, monkeypatch):
    monkeypatch.setattr(disk, "WHOLE_LISTING_ENTRIES", 1)
    for name, found in (("a", {"a"}), ("absent", set())):
        answer = ask(user, directory=user / "work", name=name)
        assert names(answer) == found
        assert not DirectoryListing.FromString(answer.listing.inline).is_whole
    assert names(ask(user, directory=user / "work")) == {".env", "a"}


def test_errors_carry_their_number_and_a_pipe_is_not_opened(user):
    os.mkfifo(user / "work/pipe")
    assert ask(user, file=user / "work/absent").refusal.errno == errno.ENOENT
    assert ask(user, directory=user / "work/a").refusal.errno == errno.ENOTDIR
    assert "work/pipe" in ask(user, file=user / "work/pipe").refusal.message


def test_a_file_that_changes_while_it_is_read_is_read_again(user, monkeypatch):
    path, contents, file_digest = user / "work/big", [b"2" * 50_000], hashlib.file_digest
    path.write_bytes(b"1" * 40_000)

    def digest_and_rewrite(*arguments):
        digest = file_digest(*arguments)
        if contents:
            path.write_bytes(contents.pop())
        return digest

    monkeypatch.setattr(hashlib, "file_digest", digest_and_rewrite)
    file = ask(user, file=path).file
    assert (file.kind, file.size_bytes, file.mtime_ns) == (File.KIND_REGULAR, 50_000, path.stat().st_mtime_ns)
    assert file.digest == file.blob.digest == hashlib.sha256(b"2" * 50_000).digest()
