"""Which outputs a task's words name."""

import pytest

from bagflow_common.files.inherited.named import NamedOutputs
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Task


@pytest.mark.parametrize(
    ("path", "is_named"),
    [
        ("data/ref.fa", True),
        ("data/ref.fa.1.bt2", True),
        ("out/deep/table", True),
        ("data/ref.fasta", False),
        ("out/.token", False),
        ("secret", False),
        ("other", False),
    ],
)
def test_a_named_path_covers_visible_files_that_go_on_from_it(path, is_named):
    words = [b"index", b".", b"..", b"data/ref.fa", b"out", b"--exclude", b"secret"]
    named = NamedOutputs(PathWords(BagSpec(command=Command(words=words))), b"/home/work", Task(number=1))
    assert (b"/home/work/" + path.encode() in named) == is_named
