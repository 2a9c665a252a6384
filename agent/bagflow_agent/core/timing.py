"""The protocol's intervals, in one place because each depends on the others."""

import math

NEVER = math.inf

# Holders answer each beacon with a claim.
BEACON_S = 1.5
# Five claims in a row may be lost. With a frozen keeper's 5 s of silence and the first copy's wait
# below, work still resumes within 15 s.
LEASE_S = 8.0
# Long enough for a Seek to cross the world and a beacon to come back. Each rank waits once more.
TAKEOVER_S = 1.5
# The first wait before a letter is sent again. It doubles up to the second.
RESEND_S = 2.0
MAX_RESEND_S = 30.0
# A node that is woken this late was itself stopped, so the silence says nothing about the others.
STALL_S = 1.0
# After a stall this long its neighbours may have dropped it, and a copy may have taken over its bags.
FROZEN_S = 2.5
