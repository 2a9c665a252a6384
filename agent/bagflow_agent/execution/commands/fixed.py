"""A task with `--workdir PATH` sees its agent's files as they are, so nothing can be laid over them."""

import os

from bagflow_agent.execution.mirror.home import TaskView, Withheld
from bagflow_common.files.paths import shown
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import BagSpec, Task


def check_fixed_directory(spec: BagSpec, task: Task, view: TaskView) -> None:
    """Raises Withheld if the directory, or a path that the task names, may lack what an ancestor changed."""
    if not view.is_pending():
        return
    directory = spec.command.directory.path
    words = (mention.text for mention in PathWords(spec).with_environment(task.number, task.values))
    for path in (directory, *(os.path.normpath(os.path.join(directory, word)) for word in words)):
        if path != b"/" and view.is_pending(path):
            raise Withheld(
                f"an earlier step's changes to {shown(path)} are still in the mesh, and a task with --workdir cannot "
                "see them there; `bagflow wait` for that step in its directory, and then `bagflow retry` this bag"
            )
