"""What an agent and its worker say to each other.

The agent sends a batch through their socket, and one byte through the ticket pipe for each call
after the first. The worker takes a ticket before it starts a call, so by emptying that pipe the
agent takes back exactly the calls that have not started, even while a call holds the GIL.

The worker writes to the reply pipe after every call, so that a crash loses no earlier result. The
agent waits not on that pipe but for a byte on the socket, and so wakes once a batch.

To import one of the user's modules, a worker sends its name through a datagram socket, along with
a new socket for the reply. So any thread, or a child that a call forked, may ask at any time.
A datagram without a socket says whether the call waits for other calls: see `lending`.
"""

import marshal

# Files in the worker's folder.
STDOUT = "stdout"
STDERR = "stderr"

# The first field of a reply. The three in the middle go on with a call's start (Unix time), its
# seconds, its error, and its value, standard output and standard error as BytesOrFile.
STARTED = 0  # with the monotonic time; sent only where there is a time-out
SUCCEEDED = 1
FAILED = 2
CANNOT_LOAD = 3  # another agent may be able to
BATCH_ENDED = 4
KEPT = 5  # like SUCCEEDED, with the name of a file that `values` describes
LACKS_VALUE = 6  # with the path of a parent's value, which is damaged or gone

# The bytes themselves, or the name of a file that holds them.
BytesOrFile = bytes | str

# The first message: the client's surroundings, and where a mirror shows the client's `/`.
# That is None without a mirror, and "" where each path is as on the client.
# Then comes whether the Executor has a name, so that the worker must note what calls use, and last its key.
FirstMessage = tuple[bytes, str | None, bool, bytes]

HEADER_BYTES = 4


def encode(message: tuple[object, ...]) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(HEADER_BYTES) + body
