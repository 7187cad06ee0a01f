"""Times round trips of one echo job from pika. Usage: NAMESPACE COUNT"""

import json
import os
import sys

import pika
from trips import print_round_trips


def main(namespace: str, count: int) -> None:
    with pika.BlockingConnection(pika.URLParameters(os.environ["BENCH_AMQP"])) as connection:
        channel = connection.channel()
        inbox = "amq.rabbitmq.reply-to"
        answers = channel.consume(inbox, auto_ack=True, inactivity_timeout=60)
        properties = pika.BasicProperties(reply_to=inbox, delivery_mode=2)

        def echo(number: int) -> object:
            job = {"function": "echo", "input": number, "reply": "finished"}
            channel.basic_publish(namespace, "submit", json.dumps(job), properties)
            _, _, body = next(answers)
            return body and json.loads(body)["job"]["tasks"][0]["result"]

        print_round_trips(echo, count)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
