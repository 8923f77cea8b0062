"""A script that calls a kernel on arrays which each end before a guard zone of their own.

It reads its job from stdin, and exits with 0 unless the call faults. It runs for every case of
every candidate, so it imports nothing that is slow to load, and nothing of aiotune's.
"""

import ctypes
import marshal
import mmap
import os
import sys

_FAULTS = 10, 11  # SIGBUS on macOS, and SIGSEGV.
_GUARD_SIZE = 1 << 20  # Bytes. They are never touched, so they take no memory.
_NO_ACCESS = 1 if sys.platform == "win32" else 0


def _place(data: bytes, alignment: int, is_guarded: bool) -> tuple[mmap.mmap, int]:
    """Returns the memory, and the last aligned address at which `data` fits before the zone."""
    end = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    start = (end - len(data)) // alignment * alignment
    memory = mmap.mmap(-1, end + _GUARD_SIZE)
    memory[start : start + len(data)] = data
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    zone = ctypes.c_void_p(base + end), ctypes.c_size_t(_GUARD_SIZE), _NO_ACCESS
    if is_guarded and sys.platform == "win32":
        ctypes.windll.kernel32.VirtualProtect(*zone, ctypes.byref(ctypes.c_ulong()))
    elif is_guarded:
        ctypes.CDLL(None).mprotect(*zone)
    return memory, base + start


def main() -> None:
    library, folders, arguments = marshal.load(sys.stdin.buffer)
    if sys.platform == "win32":
        for folder in filter(os.path.isdir, map(os.path.abspath, folders)):
            os.add_dll_directory(folder)
    else:  # Exiting leaves no core file and no crash report.
        libc = ctypes.CDLL(None)
        for number in _FAULTS:
            libc.signal(number, libc._exit)
    entry = ctypes.CDLL(library).aiotune_call
    placed = [_place(*argument) for argument in arguments]
    addresses = (ctypes.c_void_p * len(placed))(*(address for _, address in placed))
    entry(addresses, ctypes.c_long(1))
    os._exit(0)


if __name__ == "__main__":
    main()
