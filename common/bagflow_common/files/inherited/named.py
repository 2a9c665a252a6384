"""Which hidden or ignored outputs of a task may go to the mesh for later steps, since its words name them."""

import os

from bagflow_common.files.inherited.overlay import absolute
from bagflow_common.files.paths import is_within
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import Task


class NamedOutputs:
    """The paths that a task names, and visible ones that go on from there, such as ref.fa.bwt and out/table."""

    def __init__(self, words: PathWords, directory: bytes, task: Task) -> None:
        mentions = words.of_task(task.number, task.values)
        paths = (absolute(directory, mention.text) for mention in mentions if not mention.may_be_excluded)
        self._paths = {path for path in paths if not is_within(directory, path)}

    def __contains__(self, path: bytes) -> bool:
        while path not in self._paths:
            folder, name = os.path.split(path)
            if not name or name.startswith(b"."):
                return False
            stem = name.rpartition(b".")[0]
            while stem and os.path.join(folder, stem) not in self._paths:
                stem = stem.rpartition(b".")[0]
            if stem:
                return True
            path = folder
        return True
