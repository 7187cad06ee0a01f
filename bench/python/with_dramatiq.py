# mypy: disable-error-code="import-not-found"
"""Dramatiq's actor, and its client. Usage: load|check echo COUNT"""

import os
import sys

import dramatiq
import work
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

backend = RedisBackend(url=os.environ["BENCH_REDIS"])
broker = RabbitmqBroker(url=os.environ["BENCH_AMQP"])
broker.add_middleware(Results(backend=backend, store_results=True))
dramatiq.set_broker(broker)
actors = {"echo": dramatiq.actor(work.echo, queue_name=os.environ["BENCH_QUEUE"])}


def main(step: str, task: str, count: int) -> None:
    messages = [actors[task].message(number).copy(message_id=str(number)) for number in range(count)]
    if step == "load":
        for message in messages:
            broker.enqueue(message)
        broker.close()
    else:
        work.check(map(backend.get_result, messages), count)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
