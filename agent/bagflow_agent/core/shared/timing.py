"""The protocol's intervals, in one place because each depends on the others."""

import math

NEVER = math.inf

# A keeper sends beacons this far apart, and holders answer each with a claim.
BEACON_S = 1.5
# A lease outlasts five lost claims in a row. Work still resumes within 15 s of a keeper's
# freezing: 5 s until its links count as dead, TAKEOVER_S, and a lease.
LEASE_S = 8.0
# A copy waits this long for its keeper, in which a Seek can cross the world and a beacon come back.
# The second copy waits twice as long, and so on.
TAKEOVER_S = 1.5
# A keeper waits this long for the client of an unsealed bag to be heard again.
CLIENT_LEASE_S = 30.0
# The first wait before a letter is sent again, and the most that doubling makes of it.
RESEND_S = 2.0
MAX_RESEND_S = 30.0
# A node that is woken this late was itself stopped, so the silence says nothing about other agents.
STALL_S = 1.0
# After a stall this long its neighbours may have dropped it, and a copy may have taken over its bags.
FROZEN_S = 2.5

# A bag's tasks count as short once some have ended, if neither those nor the running ones have taken this long.
LONG_TASK_S = 5.0
# A short task survives ten seconds of its agent's silence, and otherwise starts again within fifteen.
SHORT_PATIENCE_S = 12.5
# A long task survives half a minute of silence and the redial after it, plus a share of the time that it has run.
LONG_PATIENCE_S = 45.0
_SHARE_OF_AGE = 0.25
MAX_PATIENCE_S = 1800.0


def patience_s(age_s: float, ended_s: float) -> float:
    """How long to wait for a silent agent's running task. `ended_s` is what the bag's tasks have taken, or 0."""
    if ended_s > 0 and max(ended_s, age_s) < LONG_TASK_S:
        return SHORT_PATIENCE_S
    return min(MAX_PATIENCE_S, LONG_PATIENCE_S + _SHARE_OF_AGE * age_s)
