# mypy: disable-error-code="import-not-found"
"""Celery's app, and its client. Usage: load|check|trips echo|true COUNT"""

import os
import sys

import work
from celery import Celery
from trips import print_round_trips

AMQP, QUEUE = os.environ["BENCH_AMQP"], os.environ["BENCH_QUEUE"]

app = Celery(broker=AMQP, backend=os.environ["BENCH_REDIS"])
app.conf.update(
    task_default_queue=QUEUE,
    task_acks_late=True,
    worker_prefetch_multiplier=64,
    worker_enable_remote_control=False,
)
tasks = {function.__name__: app.task(function, name=function.__name__) for function in (work.echo, work.true)}


def main(step: str, task: str, count: int) -> None:
    if step == "load":
        # Without a backend it subscribes to no results, which would slow the worker's Redis.
        sender = Celery(broker=AMQP, set_as_current=False)
        with sender.producer_or_acquire() as producer:
            for number in range(count):
                sender.send_task(task, (number,), task_id=str(number), queue=QUEUE, producer=producer)
            producer.connection.close()
    elif step == "check":
        stored = app.backend.mget([app.backend.get_key_for_task(str(number)) for number in range(count)])
        work.check((app.backend.decode_result(record)["result"] for record in stored), count)
    else:
        print_round_trips(lambda number: tasks[task].delay(number).get(timeout=120), count)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
