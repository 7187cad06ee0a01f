"""A function that does what its input says, well or badly."""

import json
import os
import signal
import sys
import time

for line in sys.stdin:
    call = json.loads(line)
    order = call["input"] or {}
    answer = {"id": call["id"]}
    if order.get("ignore_term"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "print" in order:
        print(order["print"].replace("ID", str(call["id"])))
    for step in range(order.get("steps", 0)):
        print(json.dumps({**answer, "progress": step + 1}))
    ballast = b"x" * order.get("allocate", 0)
    while "until" in order and not os.path.exists(order["until"]):
        time.sleep(0.01)
    if "exit" in order:
        sys.exit(order["exit"])
    facts = {"pid": os.getpid(), "cards": os.environ["CUDA_VISIBLE_DEVICES"], "task": call["task"]}
    print(json.dumps({**answer, "result": "x" * order["bytes"] if "bytes" in order else facts}))
    if order.get("last"):
        print(json.dumps({**answer, "progress": "too late"}))
        break
