from bagflow_agent.gangs.outcome import merge
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_FAILED, Result


def test_a_task_has_started_even_if_rank_0_was_stopped_first():
    failed = Result(rank=1, state=TASK_STATE_FAILED, exit_code=3, started_unix_s=100, seconds=0.01)
    result = merge(1, [Result(state=TASK_STATE_CANCELLED), failed], has_outputs=False)
    assert (result.exit_code, result.started_unix_s) == (3, 100)
