from bagflow_agent.core.gangs.outcome import merge
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_FAILED, Change, File, Footprint, Result


def test_a_task_has_started_even_if_rank_0_was_stopped_first():
    failed = Result(rank=1, state=TASK_STATE_FAILED, exit_code=3, started_unix_s=100, seconds=0.01)
    result = merge(1, [Result(state=TASK_STATE_CANCELLED), failed], has_outputs=False)
    assert (result.exit_code, result.started_unix_s) == (3, 100)


def test_small_files_of_one_name_are_all_kept_whole():
    files = [File(path=b"out", kind=File.KIND_REGULAR, inline=text, mtime_ns=7) for text in (b"a", b"b", b"a")]
    result = merge(1, [Result(rank=rank, files=[file]) for rank, file in enumerate(files)], has_outputs=True)
    assert [(it.path, it.inline, it.mtime_ns) for it in result.files] == [(b"out", b"a", 7), (b"rank-1/out", b"b", 7)]


def test_a_change_that_ranks_share_counts_once_but_each_append_counts():
    folder = Change(after=File(path=b"out", kind=File.KIND_DIRECTORY))
    line = Change(after=File(path=b"log", kind=File.KIND_REGULAR, inline=b"hi\n"), appended=True)
    footprint = Footprint(read=[File(path=b"in", size_bytes=3)])
    result = merge(1, [Result(rank=rank, changes=[folder, line], footprint=footprint) for rank in (0, 1)], False)
    assert list(result.changes) == [folder, line, line]
    assert [(list(rank.changes), rank.footprint) for rank in result.ranks] == 2 * [([], footprint)]
