"""Serves the C calls of csrc/ascendcl.h."""

import ctypes
import traceback
from ctypes import c_int, c_size_t, c_void_p

_RT_INTERNAL_ERROR = 507899


@ctypes.CFUNCTYPE(c_int, c_size_t, c_size_t, c_size_t, c_size_t, c_int)
def _memcpy(*arguments: int) -> int:
    from acl import rt

    try:
        return rt._blocking_copy(*arguments)
    except Exception:
        # ctypes would report success.
        traceback.print_exc()
        return _RT_INTERNAL_ERROR


def install() -> None:
    c_void_p.in_dll(ctypes.CDLL("libascendcl.so"), "standin_memcpy").value = ctypes.cast(_memcpy, c_void_p).value
