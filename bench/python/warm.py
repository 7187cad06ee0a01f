"""The warm function of the benchmark. It answers with its input."""

import json
import sys

for line in sys.stdin:
    call = json.loads(line)
    sys.stdout.write(json.dumps({"id": call["id"], "result": call["input"]}) + "\n")
    sys.stdout.flush()
