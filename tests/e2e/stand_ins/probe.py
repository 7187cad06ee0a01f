"""Prints all that a process gets from its parent, and all that a script knows about itself."""

import ctypes
import locale
import os
import pathlib
import resource
import signal
import stat
import sys
import tempfile
import time

import neighbour

with open("/proc/self/status") as status:
    masks = [line.split() for line in status if line.startswith(("SigBlk", "SigIgn", "Umask"))]
# The C library keeps signals 32 and 33 for itself, and whatever runs the tests may leave high descriptors open.
masks = [(name, int(mask, 16) & 0x7FFFFFFF) for name, mask in masks]
descriptors = [number for number in range(10) if os.path.exists(f"/proc/self/fd/{number}")]
with tempfile.NamedTemporaryFile() as temporary, open(temporary.name + ".new", "w") as new:
    mode = stat.filemode(os.fstat(new.fileno()).st_mode)
    os.remove(new.name)
facts = {
    "argv": sys.argv[1:],
    "path": [os.path.abspath(path) for path in (sys.argv[0], __file__, sys.path[0], neighbour.__file__)],
    "globals": (__name__, __doc__, sorted(name for name in globals() if name.startswith("_") and name[1] != "_")),
    "directory": (os.getcwd(), os.environ["PWD"]),
    "masks": masks,
    "interrupt": signal.getsignal(signal.SIGINT).__name__,
    "new file": mode,
    "descriptors": descriptors,
    "priority": (os.nice(0), os.sched_getscheduler(0), pathlib.Path("/proc/self/oom_score_adj").read_text()),
    "stack": resource.getrlimit(resource.RLIMIT_STACK),
    "room": [resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_CPU)],
    "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024,
    "locale": (locale.setlocale(locale.LC_ALL, ""), time.strftime("%Z")),
    "variables": [os.environ.get(name) for name in ("PATH", "CONDA_SHLVL", "CONDA_EXE", "OF_THE_WORKER")],
    "personality": ctypes.CDLL(None).personality(0xFFFFFFFF),
}
for name, fact in facts.items():
    print(f"{name}: {fact}")
