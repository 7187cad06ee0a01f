"""The command line's operations, for Python."""

import datetime
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _endpoint
from ._cluster import Cluster, cluster_at, default_endpoint
from ._errors import Json
from ._folders import upload_folder
from ._future import Future
from ._job import Job, pages, request
from ._outcome import check_owner
from ._session import SUBMIT

# A command gets these of the submitter's variables, so that it finds the same programs.
PASSED_ON = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "LD_LIBRARY_PATH")


def written(value: object) -> object:
    """Writes as JSON what Python would naturally give for a job's field."""
    if isinstance(value, (Job, Future)):
        return value.id
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.datetime):
        return value.astimezone().isoformat()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a job's field can't hold a {type(value).__name__}")


def submit_jobs(cluster: Cluster, jobs: list[Json]) -> list[int]:
    jobs = [{name: value for name, value in job.items() if value is not None} for job in jobs]
    body = json.dumps(jobs[0] if len(jobs) == 1 else jobs, default=written).encode()
    answer, _ = cluster.session.run(cluster.session.ask(SUBMIT, body))
    for warning in answer.get("warnings", []):
        cluster.session.warn(warning)
    ids: list[int] = answer.get("ids") or [answer["id"]]
    return ids


class Client:
    """Finds the cluster as the CLI does. Dictionaries have the fields that the reference lists."""

    def __init__(self, amqp: str | None = None, namespace: str | None = None, user: str | None = None) -> None:
        self._endpoint = _endpoint.find(amqp, namespace) if amqp or namespace else default_endpoint()
        self._user = user

    def __reduce__(self) -> tuple[Any, ...]:
        """In a task it acts as the job's user, so no password travels with it."""
        return Client, ()

    def submit(self, **fields: Any) -> Job:
        """Submits a job. `files` may be a folder, which is uploaded."""
        return self.submit_all([fields])[0]

    def submit_all(self, jobs: Iterable[Mapping[str, Any]]) -> list[Job]:
        """Submits a list of jobs, which is accepted whole or not at all."""
        keyed = [{**job, "key": job.get("key") or secrets.token_hex(16), "reply": None} for job in self._complete(jobs)]
        return [Job(self._endpoint, id, self._user) for id in submit_jobs(self._cluster, keyed)]

    def dry_run(self, **fields: Any) -> Json:
        """Says what would become of a job."""
        why: Json = self.request("dry_run", jobs=self._complete([fields]))["jobs"][0]
        return why

    def job(self, job: int | str) -> Job:
        """Finds a job by its id, or by its key."""
        named = {"job": job} if isinstance(job, int) else {"key": job}
        return Job(self._endpoint, self._as_user("status", **named)["job"]["id"], self._user)

    def attach(self, job: int | str) -> Future[Any]:
        """Gives the future of a call that any process of this user has submitted."""
        status = self.job(int(job) if isinstance(job, str) and job.isdecimal() else job).status()
        check_owner(status, self._user or self._cluster.session.user)
        return Future(self._endpoint, status["id"])

    def jobs(self, **filters: Any) -> Iterator[Json]:
        """Yields jobs, newest first. The filters are `user`, `state`, `queue`, `name`, `ids` and `search`."""
        return pages(self._cluster, "jobs", filters)

    def rejected(self) -> Iterator[Json]:
        return pages(self._cluster, "rejected", {})

    def summary(self) -> Json:
        return self.request("summary")

    def workers(self) -> list[Json]:
        return list(pages(self._cluster, "workers", {}))

    def users(self) -> list[Json]:
        return list(pages(self._cluster, "users", {}))

    def queues(self) -> list[Json]:
        return list(self.request("queues")["queues"])

    def channels(self) -> list[Json]:
        return list(self.request("channels")["channels"])

    def usage(
        self, start: datetime.date | str | None = None, end: datetime.date | str | None = None, by: str = "user"
    ) -> list[Json]:
        days = {name: str(day) for name, day in (("from", start), ("to", end)) if day}
        return list(self.request("usage", by=by, **days)["usage"])

    def events(self, after: int) -> Iterator[Json]:
        """Yields the cluster's events after this `seq`, up to the present."""
        while events := self.request("events", after=after)["events"]:
            yield from events
            after = events[-1]["seq"]

    def drain(self, worker: str | None = None, **arguments: Any) -> None:
        """Drains a worker, or pauses the `queue`."""
        self.request("drain", worker=worker, **arguments)

    def resume(self, worker: str | None = None, **arguments: Any) -> None:
        self.request("resume", worker=worker, **arguments)

    def reservations(self) -> list[Json]:
        return list(pages(self._cluster, "reservations", {}))

    def add_reservation(self, name: str, users: Iterable[str], start: object = None, **arguments: Any) -> Json:
        """The further arguments are `duration` or `until`, `gpus`, `gpu_model` and `hosts`."""
        arguments |= {"name": name, "users": [users] if isinstance(users, str) else list(users), "from": start}
        reservation: Json = self.request("add_reservation", **arguments)["reservation"]
        return reservation

    def remove_reservation(self, name: str) -> None:
        self.request("remove_reservation", name=name)

    def remove_worker(self, worker: str) -> None:
        self.request("remove_worker", worker=worker)

    def set_resource(self, name: str, total: int, worker: str | None = None) -> None:
        self.request("set_resource", name=name, total=total, worker=worker)

    def config(self) -> Json:
        config: Json = self.request("config")["config"]
        return config

    def apply_config(self, text: str, dry_run: bool = False) -> None:
        self.request("apply_config", text=text, dry_run=dry_run)

    def schedules(self, user: str | None = None) -> list[Json]:
        return list(pages(self._cluster, "schedules", {"user": user}))

    def add_schedule(self, name: str, cron: str, *jobs: Mapping[str, Any], **arguments: Any) -> None:
        """The further arguments are `timezone` and `overlap`."""
        self._as_user("add_schedule", name=name, cron=cron, jobs=self._complete(jobs), **arguments)

    def pause_schedule(self, name: str) -> None:
        self._as_user("pause_schedule", name=name)

    def resume_schedule(self, name: str) -> None:
        self._as_user("resume_schedule", name=name)

    def run_schedule(self, name: str) -> None:
        self._as_user("run_schedule", name=name)

    def remove_schedule(self, name: str) -> None:
        self._as_user("remove_schedule", name=name)

    def secrets(self) -> list[Json]:
        return list(self._as_user("secrets")["secrets"])

    def set_secret(self, name: str, value: str) -> None:
        # The broker would write a plain request to its disk.
        self._cluster.store(self._user).start({"op": "set_secret", "name": name, "value": value}).result()

    def remove_secret(self, name: str) -> None:
        self._as_user("remove_secret", name=name)

    def store(self) -> Json:
        """Says how much of the file store this user has, and may have."""
        return self._as_user("store")

    def request(self, op: str, /, **arguments: Any) -> Json:
        """Sends any request of the reference, and gives its answer."""
        return request(self._cluster, op, json.loads(json.dumps(arguments, default=written)))

    @property
    def _cluster(self) -> Cluster:
        return cluster_at(self._endpoint)

    def _as_user(self, op: str, /, **arguments: Any) -> Json:
        return self.request(op, user=self._user or self._cluster.session.named_user, **arguments)

    def _complete(self, jobs: Iterable[Mapping[str, Any]]) -> list[Json]:
        """Fills in what the CLI takes from its shell, and uploads each folder once."""
        completed, trees = [], dict[tuple[str, str | None], str]()
        for fields in jobs:
            job = {"user": self._user or self._cluster.session.named_user, **fields}
            job = {name: value for name, value in job.items() if value is not None}
            if "files" in job and not re.fullmatch("[0-9a-f]{64}", folder := os.fspath(job["files"])):
                if (key := (folder, job.get("user"))) not in trees:
                    trees[key] = upload_folder(self._cluster.store(job.get("user")), folder)
                job["files"] = trees[key]
            if not job.keys() & {"function", "files", "inputs", "cwd"}:
                job |= {"cwd": os.getcwd(), "cwd_optional": True}
            if "function" not in job and not any("image" in task for task in [job, *job.get("gang", [])]):
                job["env"] = {name: os.environ[name] for name in PASSED_ON if name in os.environ} | job.get("env", {})
            if isinstance(indices := job.get("array"), range):
                job["array"] = f"{indices[0]}-{indices[-1]}:{indices.step}" if indices else ""
            completed.append(job)
        return completed


def attach(job: int | str) -> Future[Any]:
    """Gives the future of a call by its `id`, from any process of the same user, for as long as the job is retained."""
    return Client().attach(job)
