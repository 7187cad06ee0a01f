"""Jobs that fit the JSON Schema must pass the parser. Usage: job_schema.py API_URL PASSWORD"""

import re
import sys
from typing import Any

import jsonschema
import requests
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

API, PASSWORD = sys.argv[1:]
# What a schema can't say: the size of an amount that is a string, bytes rather than characters, the order of
# indices, whether a date or a queue exists, NUL, and what a gang's members make together.
BEYOND_THE_SCHEMA = re.compile(
    "more than zero|limit|backwards|step|overlap|is not a time|NUL|names no program|is empty|with a space"
    r"|\\0|^gang|^(array|after) |there is no queue|(e-\d+|\d{10}.*), which is not a duration"
)

session = requests.Session()
session.auth, session.trust_env = ("fairq", PASSWORD), False
schema = session.get(f"{API}/job.schema.json").json()
jsonschema.Draft202012Validator.check_schema(schema)
validator = jsonschema.Draft202012Validator(schema)
definitions = schema["$defs"]
fields = {**definitions["TaskSpec"]["properties"], **definitions["JobSpec"]["properties"]}
del fields["$schema"]
counts = {"accepted by both": 0, "refused by both": 0, "refused for a limit": 0}


def refusal(job: Any) -> str | None:
    error = session.post(f"{API}/dry-run", json={"jobs": job}).json().get("error")
    return error["message"] if error and error["code"] == "invalid_job" else None


def search(jobs: st.SearchStrategy[Any], examples: int, check: Any) -> None:
    options = settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    options(given(jobs)(check))()


def agree(job: dict[str, Any]) -> None:
    """Of the fields' examples, the schema and the parser take the same combinations."""
    cause = refusal(job)
    # The schema knows neither what members make together, nor which jobs exist.
    if cause and cause.startswith(("gang[", "after names ")):
        return
    assert validator.is_valid(job) == (cause is None), (job, cause)
    counts["refused by both" if cause else "accepted by both"] += 1


def passes(job: dict[str, Any]) -> None:
    if validator.is_valid(job):
        cause = refusal(job)
        assert cause is None or BEYOND_THE_SCHEMA.search(cause), (job, cause)
        counts["refused for a limit" if cause else "accepted by both"] += 1


examples = [(name, value) for name, field in fields.items() for value in field["examples"]] + [("gpus", 0), ("gpu", 1)]
for first in examples:
    for second in examples:
        for program in [[], [("command", "true")]]:
            agree(dict([*program, first, second]))
simple = {key: value for key, value in definitions.items() if key not in ("JobSpec", "Member", "TaskSpec")}
# The generator can't join two patterns, so it takes the outer one, and `passes` checks both.
simple["Name"] = {"type": "string", "pattern": simple["Name"]["pattern"]}
for name, field in fields.items():
    if name != "gang":
        program = {} if name in ("script", "function") else {"command": "true"}
        values = from_schema({**field, "$defs": simple})
        search(values.map(lambda value, name=name, program=program: {**program, name: value}), 60, passes)
print(counts)
