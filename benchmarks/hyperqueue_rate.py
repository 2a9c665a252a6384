"""Prints the seconds that HyperQueue takes for so many `true` tasks on so many cores, with output kept.

Its start-up is not counted. Its own wait polls once a second, so the end is taken from the output files instead:
HyperQueue creates them as a task starts.
"""

import os
import sys
import time

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def seconds_for(client, tasks, folder):
    job = Job()
    for task in range(tasks):
        job.program(["true", str(task)], stdout=f"{folder}/{task}.out", stderr=f"{folder}/{task}.err")
    os.mkdir(folder)
    started_unix_s = time.time()
    client.wait_for_jobs([client.submit(job)])
    return max(entry.stat().st_mtime for entry in os.scandir(folder)) - started_unix_s


if __name__ == "__main__":
    tasks, cores = map(int, sys.argv[1:])
    with LocalCluster(worker_config=WorkerConfig(cores=cores)) as cluster:
        seconds_for(cluster.client(), 10, os.path.abspath("warm-up"))
        print(seconds_for(cluster.client(), tasks, os.path.abspath("output")))
