#!/usr/bin/env python3
"""Runs a GPU job with pika, prints its output, and exits with its code.

FAIRQ_AMQP=amqp://USER:PASSWORD@HOST examples/pika_client.py [COMMAND]
"""

import base64
import json
import os
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import pika

Message = dict[str, Any]


class Fairq:
    def __init__(self) -> None:
        self.exchange = os.environ.get("FAIRQ_NAMESPACE", "fairq")
        url = pika.URLParameters(os.environ["FAIRQ_AMQP"])
        self.login = getattr(url.credentials, "username", None)
        self.connection = pika.BlockingConnection(url)
        self.channel = self.connection.channel()
        self.inbox = f"{self.exchange}.reply.{uuid.uuid4().hex}"
        self.channel.queue_declare(self.inbox, exclusive=True)

    def send(self, routing_key: str, message: Message) -> Iterator[Message]:
        """Publishes to "submit" or "request", and yields the answers."""
        call = uuid.uuid4().hex
        # The broker checks user_id, and a cluster that requires identity takes nothing without it.
        properties = pika.BasicProperties(reply_to=self.inbox, correlation_id=call, user_id=self.login, delivery_mode=2)
        self.channel.basic_publish(self.exchange, routing_key, json.dumps(message), properties)
        for _, answered, body in self.channel.consume(self.inbox, auto_ack=True):
            if answered and body and answered.correlation_id == call:
                answer = json.loads(body)
                if not answer["ok"]:
                    sys.exit(answer["error"]["message"])
                yield answer

    def ask(self, op: str, **arguments: object) -> Message:
        return next(self.send("request", {"op": op, **arguments}))

    def output(self, job: int, stream: str) -> Iterator[bytes]:
        offset = 0
        while (log := self.ask("logs", job=job, stream=stream, offset=offset))["base64"]:
            yield base64.b64decode(log["base64"])
            offset = log["next_offset"]


def main() -> int:
    command = sys.argv[1] if sys.argv[1:] else "echo $FAIRQ_WORKER has card $FAIRQ_GPU_UUIDS"
    fairq = Fairq()
    job = next(fairq.send("submit", {"command": command, "gpus": 1}))["id"]
    ended = fairq.ask("wait", job=job)["job"]
    sys.stdout.buffer.writelines(fairq.output(job, "stdout"))
    sys.stderr.buffer.writelines(fairq.output(job, "stderr"))
    fairq.connection.close()
    return 0 if ended["state"] == "succeeded" else ended["tasks"][0]["exit_code"] or 1


if __name__ == "__main__":
    sys.exit(main())
