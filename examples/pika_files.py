#!/usr/bin/env python3
"""Uploads files with pika, runs a command beside them, and downloads what it leaves in out/.

FAIRQ_AMQP=amqp://USER:PASSWORD@HOST examples/pika_files.py COMMAND FILE...

It holds each tree in memory, and sends one blob at a time. docs/file-protocol.md says how to do better.
"""

import json
import sys
import uuid
from pathlib import Path

import pika
from pika_client import Fairq, Message

BLOB = 1 << 20
PATIENCE = 10


def ask_store(fairq: Fairq, request: Message, blob: bytes = b"") -> tuple[Message, bytes]:
    """A message is a line of JSON, and then a blob's bytes. Each request is safe to repeat."""
    call = uuid.uuid4().hex
    properties = pika.BasicProperties(reply_to=fairq.inbox, correlation_id=call, user_id=fairq.login)
    for _ in range(30):
        fairq.channel.basic_publish(fairq.exchange, "files", json.dumps(request).encode() + b"\n" + blob, properties)
        for _, answered, body in fairq.channel.consume(fairq.inbox, auto_ack=True, inactivity_timeout=PATIENCE):
            if answered is None or body is None:
                break
            if answered.correlation_id == call:
                line, _, rest = body.partition(b"\n")
                answer = json.loads(line)
                if answer["ok"]:
                    return answer, rest
                if answer["error"]["code"] not in ("busy", "unavailable"):
                    sys.exit(answer["error"]["message"])
    sys.exit("the file store doesn't answer")


def upload(fairq: Fairq, paths: list[Path]) -> str:
    def put(blob: bytes) -> str:
        return str(ask_store(fairq, {"op": "put"}, blob)[0]["digest"])

    files = [path.read_bytes() for path in paths]
    entries = [{"path": path.name, "size": len(file)} for path, file in zip(paths, files, strict=True)]
    pieces = [file[start : start + BLOB] for file in files for start in range(0, len(file), BLOB)]
    return put(json.dumps({"entries": entries, "blobs": [[put(piece), len(piece)] for piece in pieces]}).encode())


def download(fairq: Fairq, tree: str) -> None:
    def get(digests: list[str]) -> bytes:
        return b"".join(ask_store(fairq, {"op": "get", "digest": digest})[1] for digest in digests)

    manifest = json.loads(get([tree]))
    if "parts" in manifest:
        manifest = json.loads(get(manifest["parts"]))
    content, start = get([digest for digest, _ in manifest.get("blobs", [])]), 0
    for entry in manifest.get("entries", []):
        if "size" in entry:
            path = Path(entry["path"])
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                start += file.write(content[start : start + entry["size"]])
            print(path)


def main() -> int:
    fairq = Fairq()
    tree = upload(fairq, [Path(name) for name in sys.argv[2:]])
    job = next(fairq.send("submit", {"command": sys.argv[1], "files": tree, "collect": "out"}))["id"]
    ended = fairq.ask("wait", job=job)["job"]
    for task in fairq.ask("files", job=job)["files"]:
        download(fairq, task["digest"])
    fairq.connection.close()
    return 0 if ended["state"] == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(main())
