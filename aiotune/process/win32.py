"""ctypes bindings of the Windows API: Job Objects, events, memory, priorities and file locks."""

import ctypes
import os
import sys
from collections.abc import Iterator
from ctypes import c_size_t, wintypes
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT

assert sys.platform == "win32"

SYNCHRONIZE = 0x100000
JOB_OBJECT_QUERY = 0x4
INFINITE = 0xFFFFFFFF
DIE_ON_UNHANDLED_EXCEPTION, KILL_ON_JOB_CLOSE = 0x400, 0x2000
NO_ERROR_DIALOGS = 0x8003
LOCKFILE_FAIL_IMMEDIATELY, LOCKFILE_EXCLUSIVE_LOCK = 0x1, 0x2
ERROR_LOCK_VIOLATION = 33

_TERMINATE_AND_QUERY = 0x1 | 0x10 | 0x400 | SYNCHRONIZE
_EVENT_MODIFY_STATE = 0x2
_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9
_MAX_LISTED = 4096

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _name, (_returns, *_takes) in {
    "AssignProcessToJobObject": (BOOL, HANDLE, HANDLE),
    "CloseHandle": (BOOL, HANDLE),
    "CreateEventW": (HANDLE, LPVOID, BOOL, BOOL, LPCWSTR),
    "CreateJobObjectW": (HANDLE, LPVOID, LPCWSTR),
    "GetCurrentProcess": (HANDLE,),
    "IsProcessInJob": (BOOL, HANDLE, HANDLE, LPVOID),
    "K32GetProcessMemoryInfo": (BOOL, HANDLE, LPVOID, DWORD),
    "LockFileEx": (BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID),
    "OpenEventW": (HANDLE, DWORD, BOOL, LPCWSTR),
    "OpenJobObjectW": (HANDLE, DWORD, BOOL, LPCWSTR),
    "OpenProcess": (HANDLE, DWORD, BOOL, DWORD),
    "QueryInformationJobObject": (BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID),
    "SetErrorMode": (UINT, UINT),
    "SetEvent": (BOOL, HANDLE),
    "SetInformationJobObject": (BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD),
    "SetPriorityClass": (BOOL, HANDLE, DWORD),
    "SetProcessAffinityMask": (BOOL, HANDLE, c_size_t),
    "TerminateProcess": (BOOL, HANDLE, UINT),
    "UnlockFile": (BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD),
    "WaitForMultipleObjects": (DWORD, DWORD, LPVOID, BOOL, DWORD),
    "WaitForSingleObject": (DWORD, HANDLE, DWORD),
}.items():
    _function = getattr(kernel32, _name)
    _function.restype, _function.argtypes = _returns, _takes


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", wintypes.LARGE_INTEGER * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", ctypes.c_uint64 * 6), ("memory", c_size_t * 4))


class _Pids(ctypes.Structure):
    _fields_ = (("assigned", DWORD), ("listed", DWORD), ("pids", c_size_t * _MAX_LISTED))


class MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("header", DWORD * 2),
        ("PeakWorkingSetSize", c_size_t),
        ("WorkingSetSize", c_size_t),
        ("others", c_size_t * 6),
    )


def checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def stop_event_name(supervisor: int) -> str:
    """Windows has no SIGTERM, so a supervisor and its worker wait for this event instead."""
    return f"aiotune-stop-{supervisor}"


def ask_to_stop(supervisor: int) -> bool:
    """False if the supervisor has yet to make its event, and so has no worker."""
    if event := kernel32.OpenEventW(_EVENT_MODIFY_STATE, False, stop_event_name(supervisor)):
        kernel32.SetEvent(event)
        kernel32.CloseHandle(event)
    return bool(event)


def limit_job(job: int, flags: int) -> None:
    limits = _Limits(_BasicLimits(flags=flags))
    size = ctypes.sizeof(limits)
    checked(kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size))


def pids_in(job: int) -> list[int]:
    found = _Pids()
    size = ctypes.sizeof(found)
    kernel32.QueryInformationJobObject(job, _PROCESS_ID_LIST, ctypes.byref(found), size, None)
    return list(found.pids[: found.listed])


def open_others(job: int) -> Iterator[int]:
    """Yield a handle on a job's other processes. Ids are reused, so each is checked once open."""
    for pid in set(pids_in(job)) - {os.getpid()}:
        if handle := kernel32.OpenProcess(_TERMINATE_AND_QUERY, False, pid):
            inside = BOOL()
            try:
                if kernel32.IsProcessInJob(handle, job, ctypes.byref(inside)) and inside:
                    yield handle
            finally:
                kernel32.CloseHandle(handle)


def memory_of(process: int) -> MemoryStatus:
    found = MemoryStatus()
    kernel32.K32GetProcessMemoryInfo(process, ctypes.byref(found), ctypes.sizeof(found))
    return found
