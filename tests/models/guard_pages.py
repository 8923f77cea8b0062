"""Makes memory inaccessible, so that a kernel which strays into it crashes."""

import ctypes
import sys

_NO_ACCESS_ON_WINDOWS = 1


def forbid(start: ctypes.c_void_p, size: int) -> None:
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_ulong())
        protect = ctypes.windll.kernel32.VirtualProtect
        assert protect(start, ctypes.c_size_t(size), _NO_ACCESS_ON_WINDOWS, before)
    else:
        assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(size), 0) == 0
