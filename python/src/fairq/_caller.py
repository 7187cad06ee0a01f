"""Makes the job for a call, from the options of a function or an executor."""

import functools
import itertools
import json
import os
import secrets
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ._client import Client, written
from ._cluster import Cluster, cluster_at, may_exit_abruptly
from ._environment import Wishes
from ._errors import Json
from ._future import Future
from ._runner.start import OWN_FOLDER
from ._snapshot import Snapshot
from ._store import Store
from ._values import Packed

# The package gives these itself, or they mean nothing for one call.
NOT_FOR_CALLS = {
    *("command", "script", "args", "script_path", "function", "serve", "batch", "input", "keep", "expand", "reply"),
    *("array", "each", "nodes", "gang", "same", "near", "max_parallel", "max_failures", "cwd_optional"),
    *("collect", "inputs", "checkpoint", "checkpoint_every", "stdout", "stderr", "signal", "pty", "stdin", "ports"),
}
OWN_OPTIONS = {"client", "python", "requirements", "files", "cwd", "quiet"}
OF_THE_SNAPSHOT = ("python", "requirements", "files", "cwd", "image")
LONGEST_NAME = 60
MOST_REMEMBERED = 1000

_snapshots: weakref.WeakKeyDictionary[Store, dict[Wishes, Snapshot]] = weakref.WeakKeyDictionary()
# The options that a cluster has accepted before.
_accepted: weakref.WeakKeyDictionary[Cluster, set[str]] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


@functools.lru_cache(maxsize=1)
def _own_mark(_pid: int) -> str:
    """Starts the keys of one process. Asking the kernel for each would hand the interpreter to another thread."""
    return secrets.token_hex(14)


class Caller:
    def __init__(self, options: Mapping[str, Any]) -> None:
        if wrong := sorted(NOT_FOR_CALLS & options.keys()):
            raise TypeError(f"a call of a function can't have {wrong[0]}; Client().submit takes every job field")
        self.options = {name: value for name, value in options.items() if value is not None}
        self._client: Client | None = self.options.get("client")
        self._fields = {name: value for name, value in self.options.items() if name not in OWN_OPTIONS}
        self.is_quiet = bool(self.options.get("quiet"))
        self._signature = json.dumps({**self._fields, "key": None, "after": None, "name": None}, default=written)
        paths = {name: self.options.get(name) for name in ("python", "files", "cwd")}
        requirements = self.options.get("requirements")
        if requirements is not None:
            is_file = isinstance(requirements, (str, os.PathLike))
            requirements = os.path.abspath(requirements) if is_file else tuple(requirements)
        self._wishes = Wishes(
            python=paths["python"] and os.path.abspath(paths["python"]),
            requirements=requirements,
            is_in_image="image" in self._fields,
            folder=paths["files"] and os.path.abspath(paths["files"]),
            cwd=paths["cwd"] and os.path.abspath(paths["cwd"]),
            summary=" ".join(f"{name}={self.options[name]}" for name in OF_THE_SNAPSHOT if name in self.options),
            own_variables=frozenset(self._fields.get("env", ())),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.options,)

    def changed(self, options: Mapping[str, Any]) -> "Caller":
        return Caller({**self.options, **options})

    @property
    def cluster(self) -> Cluster:
        return cluster_at(self._client._endpoint if self._client else None)

    @property
    def store(self) -> Store:
        return self.cluster.store(self._user)

    def freeze(self) -> str:
        """Gives the digest of the code as it is now."""
        return self._snapshot.digest()

    def submit(
        self, code: str, name: str, call: Json, values: Sequence[Packed], process: str = "", **fields: Any
    ) -> Future[Any]:
        """`values` are all that `call` holds. Calls with another `process` don't share one with these."""
        job = self.job(code, name) | {"serve": self.command("serve", process), "input": call, "reply": "both"} | fields
        if trees := [value.tree.digest for value in values if value.tree]:
            job["keep"] = sorted(set(trees))
        if after := [job for value in values for job in value.after]:
            given = job.get("after", [])
            job["after"] = [*(given if isinstance(given, (list, tuple)) else [given]), *dict.fromkeys(after)]
        cluster = self.cluster
        future: Future[Any] = Future(cluster.endpoint, json.dumps(job, default=written).encode(), self.is_quiet)
        accepted = _accepted.setdefault(cluster, set())
        # Waiting for the first acceptance has a wrong option raise where it was given.
        if self._signature not in accepted or may_exit_abruptly():
            _ = future.id
            if len(accepted) < MOST_REMEMBERED:
                accepted.add(self._signature)
        self._snapshot.used_at = time.perf_counter()
        return future

    def job(self, code: str, name: str) -> Json:
        user = self._user or self.cluster.session.named_user
        own = {"name": name[:LONGEST_NAME], "key": f"{_own_mark(os.getpid())}{next(_numbers):x}", "files": code}
        return own | self._fields | ({"user": user} if user else {})

    @staticmethod
    def command(*words: str) -> list[str]:
        return ["sh", f"{OWN_FOLDER}/start", *filter(None, words)]

    @property
    def _user(self) -> str | None:
        return self._fields.get("user") or (self._client._user if self._client else None)

    @property
    def _snapshot(self) -> Snapshot:
        store = self.store
        own = _snapshots.setdefault(store, {})
        return own.get(self._wishes) or own.setdefault(self._wishes, Snapshot(store, self._wishes))
