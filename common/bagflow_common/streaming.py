"""What the client and the agents of a streamed `--pipe` bag agree on."""

from bagflow_proto.limits import BATCH_BYTES

# Such a bag may never end, so its ledgers hold a block or an output only if that is about as small as a result.
MAX_STREAMED_INLINE_BYTES = 512
PIECE_BYTES = BATCH_BYTES


def count_pieces(size_bytes: int) -> int:
    return -(-size_bytes // PIECE_BYTES)
