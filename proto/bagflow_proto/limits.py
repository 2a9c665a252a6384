"""Limits that clients and agents both enforce."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

MAX_MESSAGE_BYTES = 64 * MIB
MAX_SPEC_BYTES = 2 * MIB
MAX_TASK_BYTES = 4 * MIB
MAX_TASKS_PER_BAG = 100_000_000
MAX_RANKS = 4096
MAX_BAGS = 10_000
MAX_FORGOTTEN_AT_ONCE = 256
MAX_FOUND_TASKS = 1024  # on one page of a search
MAX_SEARCH_BYTES = 1 * KIB
LISTED_COMMAND_BYTES = 1 * KIB  # of each bag's, so that a list of them all stays small
MAX_OUTPUT_BYTES = 64 * GIB

# Larger output goes through the content store.
MAX_INLINE_BYTES = 64 * KIB
# A blob costs a search, a transfer and a flush on each of three agents, so small files travel in the messages.
INLINE_FILE_BYTES = 32 * KIB
INLINE_BYTES_PER_TASK = 64 * KIB
# Senders end a batch once it has passed this size.
BATCH_BYTES = 1 * MIB
# A temporary agent has one of this. It stands for every resource, of which it has enough for one task at a time.
ANY_RESOURCE = "*"
