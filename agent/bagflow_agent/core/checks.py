"""Refuses a malformed frame before any of it has an effect."""

import math
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from bagflow_agent.core.effects import MARKER_TOKEN
from bagflow_agent.core.gangs.checks import check_gang_message, check_query, check_ranks
from bagflow_agent.core.health.checks import check_health, check_norms
from bagflow_agent.core.log.state import ROUND_MARKS
from bagflow_agent.core.pipelines.checks import check_after, check_news, check_roll_call
from bagflow_agent.core.prediction.predictor import check_forecast
from bagflow_common.errors import require
from bagflow_common.needs import check_needs
from bagflow_common.parents import check_parents
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import MAX_TASKS_PER_BAG
from bagflow_proto.v1.bag_pb2 import BagSpec, Body, Entry, Task
from bagflow_proto.v1.peer_pb2 import Activity, Beacon, Frame, Letter

# Terms, rounds and generations grow by one at a time, and must be able to go on doing so.
MAX_COUNTER = 2**31


def check_frame(frame: Frame, my_id: int, peer: int) -> None:
    """Raises ValueError, naming the fault."""
    for beacon in frame.beacons:
        _check_beacon(beacon, peer)
    for handover in frame.handovers:
        _check_tasks(handover.tasks)
        _check_tasks(handover.followers)
    for report in frame.reports:
        unpack(report.claimed)
        unpack(report.reissued)
        for returned in report.returned:
            unpack(returned.tasks)
        for activity in report.activities:
            _check_activity(activity)
    for query in frame.room_queries:
        check_query(query, peer)
    for call in frame.roll_calls:
        check_roll_call(call, peer)
    for letter in frame.letters:
        _check_letter(letter, my_id, peer)


def check_spec(spec: BagSpec) -> None:
    durations_s = (spec.timeout_s, spec.estimate_s)
    require(all(0 <= seconds < math.inf for seconds in durations_s), "a duration is negative or not finite")
    flows = (spec.policy.flood, spec.policy.steady, spec.policy.endgame)
    weights = [weight for flow in flows for weight in (flow.queue, flow.speed, flow.load, flow.latency)]
    require(all(map(math.isfinite, weights)), "a flow weight is not finite")
    require(not (spec.at_most_once and spec.attempts > 1), "an at-most-once bag allows only one attempt")
    require(not (spec.at_most_once and spec.speculate), "an at-most-once bag allows no races")
    check_needs(spec)
    check_after(spec)
    if spec.HasField("ranks"):
        check_ranks(spec)


def _check_tasks(tasks: Iterable[Task]) -> None:
    for task in tasks:
        if (
            not 0 < task.number <= MAX_TASKS_PER_BAG
            or max(task.failures, task.suspicion, task.starts, task.races) >= MAX_COUNTER
        ):
            raise ValueError("a task's numbers are out of range")
        if task.after:
            check_parents(task)
            require(len(task.parent_values) == len(task.after), "a task lacks a value for each of its parents")


def _check_activity(activity: Activity) -> None:
    unpack(activity.running)
    unpack(activity.overdue)
    require(all(0 <= it < math.inf for it in (activity.oldest_s, activity.typical_s)), "a task's age is out of range")


def _check_beacon(beacon: Beacon, peer: int) -> None:
    require(0 <= beacon.home_s < math.inf and beacon.term < MAX_COUNTER, "a beacon's numbers are out of range")
    if not beacon.forgotten:
        path = [peer, *beacon.path]
        require(path[-1] == beacon.keeper and len(set(path)) == len(path), "a beacon's path is not to its keeper")
    if beacon.HasField("progress"):
        progress = beacon.progress
        is_its_own = progress.spec.id == beacon.bag or not progress.HasField("spec")
        require(is_its_own and not beacon.forgotten, "a beacon describes another bag")
        check_spec(progress.spec)
        check_forecast(progress.forecast)
        check_norms(progress.norms)
        for packed in (progress.settled, *(retry.tasks for retry in progress.retries)):
            unpack(packed)
        for packed in (progress.assurance.doubted, *(issue.tasks for issue in progress.issues)):
            unpack(packed)
        require(math.isfinite(progress.assurance.sent_s), "a beacon's time is not finite")


def _check_letter(letter: Letter, my_id: int, peer: int) -> None:
    path = list(letter.path)
    on_its_way = my_id in path[1:] and path[path.index(my_id) - 1] == peer and len(set(path)) == len(path)
    require(on_its_way, "a letter is off its path")
    if path[-1] != my_id:
        return
    if letter.HasField("gang_message"):
        check_gang_message(letter.gang_message, path[0], my_id)
        if letter.gang_message.HasField("delegation"):
            _check_tasks([letter.gang_message.delegation.task])
    if letter.HasField("step_mail"):
        check_news(each.news for each in letter.step_mail.news)
    _check_activity(letter.activity)
    check_health(letter)
    if letter.health.HasField("race_offer"):
        _check_tasks([letter.health.race_offer.task])
    for token in (letter.swap_request.old, letter.swap_request.new, letter.swap_reply.token):
        require(not token or MARKER_TOKEN.fullmatch(token) is not None, "a marker's token is malformed")
    for packed in (letter.permit_request.tasks, letter.permit_reply.tasks, letter.sync.unreleased):
        unpack(packed)
    terms = [letter.sync.term, *(stamp.term for stamp in letter.sync.stored.stamps)]
    require(max(terms) < MAX_COUNTER, "a term is out of range")
    for entry in letter.sync.entries:
        _check_entry(entry, letter.bag)


def _check_entry(entry: Entry, bag: str) -> None:
    head = entry.head
    counters = (head.stamp.term, head.round, head.retry.round, head.grantor.generation, head.delivered_age_s)
    require(max(counters) < MAX_COUNTER, "an entry's counters are out of range")
    require(max(head.total, head.horizon) <= MAX_TASKS_PER_BAG, "an entry has too many tasks")
    if head.HasField("spec") or head.stamp.number == 1:
        require(head.spec.id == bag, "a log does not start with its bag's description")
        check_spec(head.spec)
    for packed in (head.succeeded, head.dependent, head.voided, head.retry.tasks):
        unpack(packed)
    for kind in ROUND_MARKS:
        unpack(getattr(head, kind))
    check_news(head.parent_news)
    try:
        Body.FromString(entry.body)
    except DecodeError:
        raise ValueError("an entry's body cannot be decoded") from None
