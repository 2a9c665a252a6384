"""Ranks that meet at BAGFLOW_LEADER and add up their parts of the sum of the squares up to N.

bagflow run --local 2 -j 2 --ranks 4 python3 examples/allreduce.py {} ::: 1000 2000
"""

import contextlib
import os
import socket
import sys
import time

PATIENCE_S = 60


def connect(leader: tuple[str, int]) -> socket.socket:
    """Rank 0 starts at about the same time, so it may not listen yet."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(leader)
        time.sleep(0.02)
    raise TimeoutError("rank 0 does not listen")


def all_reduce(part: int, rank: int, ranks: int, leader: tuple[str, int]) -> int:
    """Every rank gives its part and gets the sum of all."""
    if rank:
        with connect(leader) as link:
            link.sendall(b"%d\n" % part)
            return int(link.makefile().readline())
    with socket.create_server(leader, family=socket.AF_INET6 if ":" in leader[0] else socket.AF_INET) as server:
        links = [server.accept()[0] for _ in range(ranks - 1)]
    total = part + sum(int(link.makefile().readline()) for link in links)
    for link in links:
        with link:
            link.sendall(b"%d\n" % total)
    return total


def main() -> None:
    last = int(sys.argv[1])
    rank, ranks = int(os.environ["BAGFLOW_RANK"]), int(os.environ["BAGFLOW_RANKS"])
    host, _, port = os.environ["BAGFLOW_LEADER"].rpartition(":")
    part = sum(number * number for number in range(rank, last + 1, ranks))
    print(f"rank {rank} of {ranks}: {all_reduce(part, rank, ranks, (host.strip('[]'), int(port)))}")


if __name__ == "__main__":
    main()
