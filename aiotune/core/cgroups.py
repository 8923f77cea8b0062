"""The limits that Linux's control groups, of either version, put on this process."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_OWN_GROUPS, _MOUNTS = Path("/proc/self/cgroup"), Path("/proc/self/mountinfo")
_USUAL_MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """The CPUs' worth of time that the strictest group allows, or infinity."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # No limit is "max" in version 2, and -1 in version 1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    quotas.append(quota / period)
    return min(quotas)


def memory_limit() -> float:
    """The bytes that the strictest group allows, or infinity."""
    limits = [math.inf]
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


@functools.cache
def _folders(controller: str) -> set[Path]:
    """The folders of this process's groups and of their ancestors, whose limits hold too."""
    mounts = [("/", _USUAL_MOUNT, ""), ("/", _USUAL_MOUNT / controller, controller)]
    mounts += _mounts(controller)
    groups: dict[str, PurePosixPath] = {}  # By controller, which is "" for version 2.
    for line in _lines(_OWN_GROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    folders = set()
    for root, mount, key in mounts:
        group = groups.get(key, PurePosixPath(root))
        # A container's mount may show only its own part of the hierarchy.
        inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        folders |= {mount / path for path in (inside, *inside.parents) if ".." not in path.parts}
    return folders


def _mounts(controller: str) -> Iterator[tuple[str, Path, str]]:
    """The group at the root of each mount, where it is mounted, and its key among the groups."""
    for line in _lines(_MOUNTS):
        if found := re.fullmatch(r"(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)", line):
            root, mount, version_2, options = map(_unescape, found.groups())
            if version_2 or controller in options.split(","):
                yield root, Path(mount), "" if version_2 else controller


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
