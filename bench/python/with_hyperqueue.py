# mypy: disable-error-code="import-not-found, import-untyped"
"""Runs /bin/true on a HyperQueue server and worker in this process, and prints tasks a second. Usage: COUNT"""

import os
import sys
import tempfile
import time

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

SLOTS = 4
WARM_UP = 50
PATIENCE = 300


def rate(cluster: LocalCluster, count: int, mark: str) -> float:
    """Its own wait looks once a second, so a last task says when the others have started."""
    client, job = cluster.client(), Job()
    for _ in range(count):
        job.program(["/bin/true"], stdout=None, stderr=None, priority=1)
    job.program(["touch", mark], stdout=None, stderr=None)
    began, submitted = time.perf_counter(), client.submit(job)
    while not os.path.exists(mark) and time.perf_counter() < began + PATIENCE:
        time.sleep(0.01)
    took = time.perf_counter() - began
    # It raises if a task has failed.
    client.wait_for_jobs([submitted])
    return count / took


def main(count: int) -> None:
    # The server describes itself on stdout.
    figures = os.dup(1)
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=SLOTS)) as cluster:
        rate(cluster, WARM_UP, f"{folder}/warm")
        os.write(figures, f"{rate(cluster, count, f'{folder}/done')}\n".encode())


if __name__ == "__main__":
    main(int(sys.argv[1]))
