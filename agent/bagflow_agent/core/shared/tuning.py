"""The sizes and thresholds that trade messages and commits against memory and delay."""

from dataclasses import dataclass

from bagflow_proto.limits import BATCH_BYTES, KIB, MAX_BAGS, MIB


@dataclass(frozen=True, slots=True)
class Tuning:
    """What one node is given. No promise depends on the values, and the agents of a mesh need not agree on them.

    The fault simulator draws tiny ones, so that a small bag meets the limits that a large bag meets by default.
    """

    # A keeper fills its own queue up to this many tasks, or bytes of tasks. Work only flows to shorter
    # queues, so the number of released tasks grows with the mesh and not with the bag. At least 2 tasks.
    window_tasks: int = 8192
    window_bytes: int = 16 * MIB

    # Hand-overs, reports, entries and bulk frames are cut into pieces of about this size.
    batch_bytes: int = BATCH_BYTES
    # A larger message takes the bulk lane, so that it cannot hold up heartbeats on a slow link.
    max_control_bytes: int = 32 * KIB
    # A larger spec, such as one that lists thousands of inputs, crosses each link only in the first beacon.
    repeated_spec_bytes: int = 1 * KIB

    # Tasks shorter than this start in batches, since starting a run costs a tenth of it.
    tiny_task_s: float = 0.005
    # The most tasks that share one run, or one permit.
    max_batch_tasks: int = 1024

    # Results and claims wait at most this long to share a frame, since a frame costs as much as 45 results.
    linger_s: float = 0.1
    # A report costs the keeper milliseconds, however few results it has. So the results of tasks
    # that end faster than anyone can read them wait longer, though only on the agent that ran them.
    brief_task_s: float = 0.01
    brief_linger_s: float = 0.75
    # With this many batches of results unsettled, an agent starts no more of the bag's tasks.
    # A relay that has no route holds as many for other agents, who send again what it drops.
    retained_batches: int = 16

    # A commit costs a round with the copies and the client, so commits of results keep this far apart.
    commit_gap_s: float = 0.2
    # The gap applies only while the bag's end is further off than this, and more than
    # this many tasks are finished and as many unfinished. An ETA from fewer tasks is unreliable.
    far_from_end_s: float = 4.0
    far_from_end_tasks: int = 128

    # While an agent stores at most this many bags, each has a keeper or a standby all the time.
    # While it runs fewer, a new one starts without waiting for its turn.
    few_bags: int = 8

    # A keeper forgets a bag without a name this long after its results were delivered, and counts that age in steps.
    expiry_s: int = 7 * 24 * 3600
    ageing_step_s: int = 3600
    # A parent is missing once roll calls have gone unanswered for this long, and then its child's questions too.
    parent_patience_s: float = 50.0
    # A parent can be lost with all its copies while no link of its children's agents changes.
    roll_call_gap_s: float = 300.0
    # The catalogue of beacons has room for every bag and for as many tombstones.
    catalogue_size: int = 2 * MAX_BAGS
    # Beyond this many, a keeper forgets its oldest answers to requests for permits, once their tasks have finished.
    remembered_permits: int = 65_536


DEFAULT_TUNING = Tuning()
