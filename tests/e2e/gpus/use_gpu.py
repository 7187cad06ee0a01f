"""use_gpu.py MIB busy|idle FILE: holds memory on its first card until FILE exists.

It prints the UUIDs of the cards that CUDA shows it, once the memory is held. It needs only the
driver's libcuda.so.1, or the stand-in.
"""

import ctypes
import sys
import time
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin()
{
    .reg .u64 now, end;
    .reg .pred early;
    mov.u64 end, %clock64;
    add.u64 end, end, 50000000;
again:
    mov.u64 now, %clock64;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}
"""

cuda = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if error := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with CUDA error {error}")


def device(ordinal: int) -> c_int:
    found = c_int()
    call("cuDeviceGet", byref(found), ordinal)
    return found


def uuid_of(card: c_int) -> str:
    raw = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", raw, card)
    return str(uuid.UUID(bytes=raw.raw))


def main(mib: int, is_busy: bool, end: Path) -> None:
    count, context, module, spin = c_int(), c_void_p(), c_void_p(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    call("cuDevicePrimaryCtxRetain", byref(context), device(0))
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(c_uint64()), c_size_t(mib << 20))
    call("cuModuleLoadData", byref(module), SPIN)
    call("cuModuleGetFunction", byref(spin), module, b"spin")
    print(",".join(uuid_of(device(ordinal)) for ordinal in range(count.value)), flush=True)
    while not end.exists():
        if is_busy:
            call("cuLaunchKernel", spin, 1, 1, 1, 1, 1, 1, 0, None, None, None)
            call("cuCtxSynchronize")
        else:
            time.sleep(0.05)


main(int(sys.argv[1]), sys.argv[2] == "busy", Path(sys.argv[3]))
