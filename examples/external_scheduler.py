#!/usr/bin/env python3
"""Schedules an external queue: the shortest time limit first, on the workers with most free cores.

FAIRQ_AMQP=amqp://ADMIN:PASSWORD@HOST examples/external_scheduler.py QUEUE

It keeps nothing of its own, so after any error it is simply started again.
"""

import json
import math
import os
import sys
import time
import uuid
from typing import Any

import pika

Message = dict[str, Any]
PATIENCE_SECONDS = 30


class Refused(Exception):
    pass


class Cluster:
    """The workers and unfinished jobs, from a snapshot and the events after it."""

    def __init__(self) -> None:
        self.exchange = os.environ.get("FAIRQ_NAMESPACE", "fairq")
        url = pika.URLParameters(os.environ["FAIRQ_AMQP"])
        self.login = getattr(url.credentials, "username", None)
        self.channel = pika.BlockingConnection(url).channel()
        self.inbox = f"{self.exchange}.reply.{uuid.uuid4().hex}"
        self.channel.queue_declare(self.inbox, exclusive=True)

        page = self.ask("snapshot")
        self.seq: int = page["seq"]
        self.workers: dict[str, Message] = {worker["name"]: worker for worker in page["workers"]}
        self.jobs: dict[int, Message] = {job["id"]: job for job in page["jobs"]}
        while "next" in page:
            page = self.ask("snapshot", cursor=page["next"])
            self.workers |= {worker["name"]: worker for worker in page.get("workers", [])}
            self.jobs |= {job["id"]: job for job in page["jobs"]}

    def ask(self, op: str, **arguments: object) -> Message:
        call = uuid.uuid4().hex
        properties = pika.BasicProperties(reply_to=self.inbox, correlation_id=call, user_id=self.login)
        self.channel.basic_publish(self.exchange, "request", json.dumps({"op": op, **arguments}), properties)
        for _, answered, body in self.channel.consume(self.inbox, auto_ack=True, inactivity_timeout=PATIENCE_SECONDS):
            if not answered or not body:
                break
            if answered.correlation_id == call:
                answer: Message = json.loads(body)
                if not answer["ok"]:
                    raise Refused(answer["error"]["message"])
                return answer
        raise TimeoutError(f"no answer to {op}")

    def catch_up(self) -> None:
        page: Message = {"next": None}
        while "next" in page:
            page = self.ask("events", after=self.seq)
            for event in page["events"]:
                self.apply(event)
            self.seq = page["seq"]

    def apply(self, event: Message) -> None:
        match event["type"]:
            case "job.submitted" | "job.retried":
                self.jobs[event["job"]] = event
            case "job.updated":
                self.jobs.get(event["job"], {}).update(event)
            case "job.finished":
                self.jobs.pop(event["job"], None)
            case "worker.joined" | "worker.updated" | "worker.lost":
                self.workers[event["worker"]] = event
            case "worker.removed":
                self.workers.pop(event["worker"], None)
            case "allocation.booked" | "allocation.released":
                self.workers.get(event["worker"], {})["cpus_allocated"] = event["cpus_allocated"]


def free_cores(worker: Message) -> float:
    return float(worker["cpus"] - worker["cpus_allocated"])


def place(cluster: Cluster, job: Message) -> None:
    """Tries a task on each worker at once, which a gang needs, and then one worker at a time."""
    ready = [worker for worker in cluster.workers.values() if worker["state"] == "ready"]
    names = [w["name"] for w in sorted(ready, key=free_cores, reverse=True) if free_cores(w) >= job["cpus"]]
    tasks = job["counts"]["pending"]
    for workers in ([names[:tasks]] if 1 < tasks <= len(names) else []) + [[name] for name in names]:
        try:
            # The cluster checks cards, resources and all else that this program leaves out.
            cluster.ask("place", job=job["id"], workers=workers)
        except Refused:
            continue
        print(f"job {job['id']} starts on {', '.join(workers)}", flush=True)
        return


def main(queue: str) -> None:
    cluster = Cluster()
    while True:
        cluster.catch_up()
        waiting = [job for job in cluster.jobs.values() if job["queue"] == queue and job["counts"]["pending"]]
        for job in sorted(waiting, key=lambda job: (job["time_limit"] or math.inf, job["id"])):
            place(cluster, job)
        time.sleep(0.2)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
