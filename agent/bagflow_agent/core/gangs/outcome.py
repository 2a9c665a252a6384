"""Makes one task's result of its ranks' results."""

from collections.abc import Sequence

from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Change, File, Result


def merge(task: int, ranks: Sequence[Result], has_outputs: bool) -> Result:
    """`ranks` are in order. The task ends as the rank did that failed first, and the files of all are its own."""
    failed = [rank for rank in ranks if rank.state == TASK_STATE_FAILED]
    decisive = min(failed, key=lambda rank: rank.started_unix_s + rank.seconds, default=ranks[0])
    result = Result(task=task, state=TASK_STATE_FAILED if failed else TASK_STATE_SUCCEEDED, ranks=ranks)
    for field in ("exit_code", "signal"):
        if decisive.HasField(field):
            setattr(result, field, getattr(decisive, field))
    # Rank 0 may have been stopped before it started.
    if starts := [rank.started_unix_s for rank in ranks if rank.HasField("started_unix_s")]:
        result.started_unix_s = starts[0]
    if failed:
        result.rank, result.error = decisive.rank, f"rank {decisive.rank} on {decisive.agent}: {_cause(decisive)}"
    result.seconds = max(rank.seconds for rank in ranks)
    result.max_rss_bytes = max(rank.max_rss_bytes for rank in ranks)
    result.memory_bytes = max(rank.memory_bytes for rank in ranks)
    result.is_out_of_memory = decisive.is_out_of_memory
    result.private_directory = any(rank.private_directory for rank in ranks)
    # A failed task's outputs may be half written, and must not appear under their final names.
    if not (failed and has_outputs):
        result.files.extend(_files(ranks))
    result.changes.extend(_changes(ranks))
    # Each rank keeps its footprint, which may refer to what its own agent saw of the directory.
    for rank in result.ranks:
        rank.ClearField("files")
        rank.ClearField("changes")
    return result


def _cause(rank: Result) -> str:
    if rank.error:
        return rank.error
    return f"killed by signal {rank.signal}" if rank.HasField("signal") else f"exit status {rank.exit_code}"


def _files(ranks: Sequence[Result]) -> list[File]:
    """Where ranks wrote different files of one name, the lowest keeps the name."""
    files: dict[bytes, File] = {}
    for rank in ranks:
        for file in rank.files:
            path = file.path
            while path in files and _content(files[path]) != _content(file):
                path = b"rank-%d/%s" % (rank.rank, path)
            if path not in files:
                files[path] = File()
                files[path].CopyFrom(file)
                files[path].path = path
    return [files[path] for path in sorted(files)]


def _changes(ranks: Sequence[Result]) -> list[Change]:
    """What several ranks did alike counts once, unless they appended. The client settles what they did differently."""
    changes, done = [], set()
    for change in (change for rank in ranks for change in rank.changes):
        deed = change.after.path, change.moved_from, _content(change.after)
        if change.appended or deed not in done:
            changes.append(change)
        if not change.appended:
            done.add(deed)
    return changes


def _content(file: File) -> tuple[int, bytes, bytes]:
    return file.kind, file.blob.digest, file.inline
