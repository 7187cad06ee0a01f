#!/usr/bin/env python3
"""Folds the results of an endless `pi` job into a live estimate, and then cancels the job.

    FAIRQ_AMQP=amqp://USER:PASSWORD@HOST examples/live_pi.py [ERROR]

It stops at Ctrl-C, or when the standard error is below ERROR.
"""

import math
import sys

from pika_client import Fairq


def main() -> None:
    wanted = float(sys.argv[1]) if sys.argv[1:] else 0.0
    job = {"function": "pi", "input": {"samples": 200_000}, "array": "0-", "reply": "events"}
    answers = Fairq().send("submit", job)
    job_id = next(answers)["id"]
    samples = hits = 0
    try:
        for event in answers:
            if event["type"] == "job.finished":
                break
            if event["type"] == "task.finished" and event["state"] == "succeeded":
                samples += event["result"]["samples"]
                hits += event["result"]["hits"]
                inside = hits / samples
                error = 4 * math.sqrt(inside * (1 - inside) / samples)
                line = f"pi = {4 * inside:.6f} +/- {error:.6f} from {samples:,} samples"
                print(line, end="\r" if sys.stdout.isatty() else "\n", flush=True)
                if error < wanted:
                    break
    except KeyboardInterrupt:
        pass
    finally:
        # On a new connection, since Ctrl-C may have left the first in the middle of a frame.
        Fairq().ask("cancel", job=job_id)
        print()


if __name__ == "__main__":
    main()
