"""For Schemathesis."""

from typing import Any

import schemathesis


@schemathesis.hook
def before_call(_context: Any, case: Any, _kwargs: Any) -> None:
    """The cluster has no worker, so a call that waits for its job's end would never return."""
    for job in case.body if isinstance(case.body, list) else [case.body]:
        if isinstance(job, dict) and job.get("reply") == "finished":
            job["reply"] = "accepted"
