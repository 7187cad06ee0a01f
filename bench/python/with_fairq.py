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
        answers: list[bytes] = []
        channel.basic_consume(inbox, lambda *delivery: answers.append(delivery[-1]), auto_ack=True)
        properties = pika.BasicProperties(reply_to=inbox, delivery_mode=2)

        def echo(number: int) -> object:
            job = {"function": "echo", "input": number, "reply": "finished"}
            channel.basic_publish(namespace, "submit", json.dumps(job), properties)
            connection.process_data_events(time_limit=60)
            return json.loads(answers.pop())["job"]["tasks"][0]["result"]

        print_round_trips(echo, count)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
