"""Turns arguments and results into JSON and back. Large ones go through the file store."""

import base64
import io
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._cluster import Cluster
from ._errors import EnvironmentFailed, Json, Refused
from ._pickling import Pickler, Sink
from ._runner.start import version
from ._store import Store, Tree, Upload

INLINE_BYTES = 64 << 10
ATOMS = {int, float, str, bytes, bool, type(None)}
PLAIN_TEXT = 1000
PLAIN_FIELDS = 100


class Placeholder:
    """An argument that stands for a value which is yet to come."""

    def _stand_in(self, after: list[int]) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Says how a worker gets the value, and adds the job to wait for."""
        raise NotImplementedError

    def result(self) -> Any:
        raise NotImplementedError


@dataclass
class Packed:
    """A pickle in base64, or the digest of a tree that holds it."""

    form: str | Json
    tree: Tree | None = None
    # The jobs whose results it needs.
    after: tuple[int, ...] = ()


class _Spill:
    """Holds a pickle in memory, until it proves too large for that."""

    def __init__(self, most: int, overflow: Callable[[], Sink]) -> None:
        self.held = bytearray()
        self.sink: Sink | None = None
        self._most, self._overflow = most, overflow

    def write(self, data: Any) -> int:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        if self.sink is None and len(self.held) + view.nbytes <= self._most:
            self.held += view
            return view.nbytes
        if self.sink is None:
            self.sink = self._overflow()
            self.sink.write(self.held)
        return self.sink.write(view)


class _Pickler(Pickler):
    """With `after`, placeholders are left for the worker to resolve. Without it they are resolved here."""

    def __init__(self, file: Sink, after: list[int] | None) -> None:
        super().__init__(file)
        self._after = after

    def reducer_override(self, value: object) -> object:
        if not isinstance(value, Placeholder):
            return super().reducer_override(value)
        return (_same, (value.result(),)) if self._after is None else value._stand_in(self._after)


def _same(value: object) -> object:
    return value


def pack(value: object, store: Store, most: int = INLINE_BYTES) -> Packed:
    upload, after = Upload(store), list[int]()
    spill = _Spill(most, lambda: upload)
    _Pickler(spill, after).dump(value)
    if spill.sink is None:
        return Packed(base64.b64encode(spill.held).decode(), None, tuple(after))
    upload.add({"path": "value.pickle"})
    tree = upload.finish()
    return Packed({"tree": tree.digest}, tree, tuple(after))


def pack_arguments(args: tuple[object, ...], kwargs: dict[str, object], store: Store) -> Packed:
    if not kwargs and ATOMS.issuperset(map(type, args)) and len(small := pickle.dumps((args, {}), 5)) <= INLINE_BYTES:
        return Packed(base64.b64encode(small).decode())
    return pack((args, kwargs), store)


def unpack(form: str | Json, store: Callable[[], Store]) -> Any:
    if isinstance(form, str):
        return pickle.loads(base64.b64decode(form))
    return pickle.load(store().content(store().manifest(form["tree"])))


def to_bytes(value: object) -> bytes:
    """For a direct call."""
    buffer = io.BytesIO()
    _Pickler(buffer, None).dump(value)
    return buffer.getvalue()


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is str:
        return len(value) <= PLAIN_TEXT and bool(value.isprintable())
    return (
        value is None
        or kind is bool
        or (kind is int and abs(value) < 2**53)
        or (kind is float and math.isfinite(value))
    )


def write_result(value: Any, most: int, overflow: Callable[[], Sink]) -> Json | None:
    """Gives none if the value has gone to the overflow. Plain values stay readable for the CLI and the dashboard."""
    is_row = type(value) is dict and len(value) <= PLAIN_FIELDS and set(map(type, value)) <= {str}
    if _is_plain(value) or (is_row and all(map(_is_plain, [*value, *value.values()])) and len(repr(value)) < most // 8):
        return {"value": value}
    spill = _Spill(most, overflow)
    Pickler(spill).dump(value)
    return None if spill.sink else {"pickle": base64.b64encode(spill.held).decode()}


def read_result(form: Json, cluster: Cluster, job: Json) -> Any:
    check_version(job)
    if "pickle" in form:
        return pickle.loads(base64.b64decode(form["pickle"]))
    store = cluster.store(job["user"])
    for tree in cluster.request("files", job=job["id"])["files"]:
        manifest = store.manifest(tree["digest"])
        content = store.content(manifest)
        for entry in manifest.get("entries", []):
            if entry["path"] == form["file"]:
                return pickle.load(content)
            for start in range(0, entry.get("size", 0), INLINE_BYTES):
                content.read(min(INLINE_BYTES, entry["size"] - start))
    raise Refused(f"the result of job {job['id']} has been removed from the file store", "not_found")


def check_version(job: Json) -> None:
    """A pickle of another version may hold code that crashes this one."""
    if (theirs := job["tasks"][0]["result"]["python"]) != version():
        message = f"the result of job {job['id']} is from {theirs}, and this is {version()}; read it with {theirs}"
        raise EnvironmentFailed(message, "environment")
