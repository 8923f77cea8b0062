"""Describes a process's exit code or fatal signal in words, for error messages."""

import signal

_NTSTATUS_CAUSES = {
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000017: "a lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an integer division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupted heap",
    0xC0000409: "abort() or a buffer overrun",
}
_SIGNAL_HINTS = {
    "SIGSEGV": "a bad address, or a stack overflow",
    "SIGKILL": "perhaps by the system, for lack of memory",
}


def describe_exit(code: int | None) -> str:
    if code is None:
        return "the worker closed its connection"
    if code in _NTSTATUS_CAUSES:
        return f"killed by {_NTSTATUS_CAUSES[code]} (0x{code:X})"
    if code >= 0:
        return f"the worker exited with status {code if code < 256 else hex(code)}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"killed by {name} ({_SIGNAL_HINTS.get(name) or signal.strsignal(-code)})"
